"""The report, and its figures and tables as files of their own."""

import io
import re
import unicodedata
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

if TYPE_CHECKING:
    from trialweave.report.contents import Contents, Exhibit
    from trialweave.results import Results

REPORT = "report.html"
# The files that the last run wrote. Only they are ever removed, as the folders may be the user's.
_WRITTEN = ".exports"
_FOLDERS = ("figures", "tables")
_LONGEST_NAME = 70
# The drawing goes in as data, so no label is ever read as Typst's markup.
_PAGE = b"""#set document(title: sys.inputs.title, date: none)
#set page(width: auto, height: auto, margin: 0pt)
#image(bytes(sys.inputs.svg), format: "svg")"""


def write_all(results: "Results", folder: Path) -> None:
    from trialweave.report.contents import Contents
    from trialweave.report.page import render_contents

    contents = Contents(results)
    (folder / REPORT).write_text(render_contents(contents), encoding="utf-8")
    files, record = dict(_files(contents)), folder / _WRITTEN
    earlier = set(record.read_text(encoding="utf-8").split()) if record.exists() else set()
    for name in _FOLDERS:
        (folder / name).mkdir(exist_ok=True)
        for path in (folder / name).iterdir():
            if f"{name}/{path.name}" in earlier - files.keys():
                path.unlink()
    record.write_text("\n".join(files) + "\n", encoding="utf-8")
    for name, content in files.items():
        (folder / name).write_bytes(content)


def _files(contents: "Contents") -> Iterator[tuple[str, bytes]]:
    import typst

    from trialweave.report.tables import Table
    from trialweave_tables import write_csv, write_rows

    compiler, results = typst.Compiler(), contents.results
    for exhibit in contents.exhibits:
        name, table = _file_name(exhibit), exhibit.part.content
        if not isinstance(table, Table):
            title, account = exhibit.part.title, contents.accounts.get(exhibit.analysis)
            subtitle = account.byline if account else ""
            svg = table.wide.standalone(title, subtitle, exhibit.part.caution)
            pdf = compiler.compile(_PAGE, sys_inputs={"svg": svg, "title": title})
            assert isinstance(pdf, bytes)
            yield f"figures/{name}.svg", svg.encode()
            yield f"figures/{name}.pdf", pdf
            table = table.table()
        yield f"tables/{name}.csv", _csv(write_rows, table.unrounded())
    for tidy in results.estimates, results.trials, results.baseline, results.releases:
        if len(frame := tidy()):
            yield f"tables/tidy-{tidy.__name__}.csv", _csv(write_csv, frame)


def _file_name(exhibit: "Exhibit") -> str:
    """Its number keeps it apart from the others, whatever is lost of the labels."""
    words = f"{exhibit.kind} {exhibit.number:02} {exhibit.analysis[:20]} {exhibit.part.title}"
    plain = unicodedata.normalize("NFKD", words).encode("ascii", "ignore").decode().lower()
    return "-".join(re.findall("[a-z0-9]+", plain.replace("'", "")[:_LONGEST_NAME]))


def _csv(write: Callable[[Any, TextIO], None], content: object) -> bytes:
    text = io.StringIO()
    write(content, text)
    # Without the byte-order mark, Excel garbles every letter beyond ASCII.
    return text.getvalue().encode("utf-8-sig")
