"""The report, and its figures and tables as files of their own."""

import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from trialweave.report.contents import Contents
from trialweave.report.figures.sheet import house_style
from trialweave.report.page import render_plates
from trialweave.report.plates import Plates
from trialweave.spreadsheets import write_csv, write_rows
from trialweave.stored_results import REPORT, StoredResults

# The files that the last run wrote. Only they are ever removed, as the folders may be the user's.
_WRITTEN = ".exports"
_FOLDERS = ("figures", "tables")


def write_all(results: StoredResults, folder: Path) -> None:
    plates = Plates(Contents(results))
    with house_style():
        (folder / REPORT).write_text(render_plates(plates), encoding="utf-8")
        files, record = dict(_files(plates)), folder / _WRITTEN
    earlier = set(record.read_text(encoding="utf-8").split()) if record.exists() else set()
    for name in _FOLDERS:
        (folder / name).mkdir(exist_ok=True)
        for path in (folder / name).iterdir():
            if f"{name}/{path.name}" in earlier - files.keys():
                path.unlink()
    record.write_text("\n".join(files) + "\n", encoding="utf-8")
    for name, content in files.items():
        (folder / name).write_bytes(content)


def _files(plates: Plates) -> Iterator[tuple[str, bytes]]:
    results = plates.contents.results
    for name, figure in plates.figures.items():
        yield f"figures/{name}.svg", figure.svg()
        yield f"figures/{name}.pdf", figure.pdf()
    for plate in plates.by_label.values():
        yield f"tables/{plate.name}.csv", _csv(write_rows, plate.rows())
    for tidy in results.estimates, results.trials, results.baseline, results.releases:
        if len(frame := tidy()):
            yield f"tables/tidy-{tidy.__name__}.csv", _csv(write_csv, frame)


def _csv(write: Callable[[Any, TextIO], None], content: object) -> bytes:
    text = io.StringIO()
    write(content, text)
    # Without the byte-order mark, Excel garbles every letter beyond ASCII.
    return text.getvalue().encode("utf-8-sig")
