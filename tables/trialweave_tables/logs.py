"""A service's log: one JSON object to a line, on standard error, with no patient's value."""

import json
import logging
import traceback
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


def _without_text(value: object) -> object:
    return type(value).__name__ if isinstance(value, BaseException) else value
