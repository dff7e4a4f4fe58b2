"""A service's log: one JSON object to a line, on standard error, with no patient's value."""

import json
import logging
import traceback
import warnings
from datetime import UTC, datetime
from pathlib import Path


class JsonLines(logging.Formatter):
    """An exception's text can quote a value, so only its type and its place are written."""

    def format(self, record: logging.LogRecord) -> str:
        fields = dict(record.args) if isinstance(record.args, dict) else {}
        arguments = fields or tuple(map(_without_text, record.args or ()))
        message = str(_without_text(record.msg))
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "source": record.name,
            "message": message % arguments if arguments else message,
            **fields,
        }
        if record.exc_info and (error := record.exc_info[1]):
            frames = traceback.extract_tb(error.__traceback__)
            line["error"] = _without_text(error)
            line["at"] = [f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames]
        return json.dumps(line, default=str)


def log_as_json() -> None:
    """Call it once Flower is imported, since Flower brings a handler of its own."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonLines())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("flwr").handlers.clear()
    logging.getLogger("flwr").setLevel(logging.ERROR)
    for package in ("trialweave", "trialweave_site"):
        logging.getLogger(package).setLevel(logging.INFO)
    warnings.showwarning = _log_warning  # type: ignore[assignment]


def _log_warning(_text: object, category: type[Warning], file: str, line: int, *_: object) -> None:
    """Like an exception, a library's warning can quote a value."""
    fields = {"warning": category.__name__, "at": f"{Path(file).name}:{line}"}
    logging.getLogger("py.warnings").warning("%(warning)s at %(at)s.", fields)


def _without_text(value: object) -> object:
    return type(value).__name__ if isinstance(value, BaseException) else value
