"""A file past a limit is refused before it can fill the memory or the processor."""

import subprocess
import sys
import zipfile

import openpyxl
import pyarrow as pa
import pytest
from pyarrow import parquet

from trialweave_tables.files import MOST_BYTES, MOST_CELLS, MOST_COLUMNS, MOST_ROWS
from trialweave_tables.workbooks import MOST_UNPACKED_BYTES

# Reading any of these files in full would take several times the cap.
CAPPED = """
import resource, sys
from trialweave_protocol.errors import InputError
from trialweave_tables import read_table
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
resource.setrlimit(resource.RLIMIT_DATA, (1_500_000_000,) * 2)
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
for path in sys.argv[1:]:
    try:
        read_table(path)
    except InputError as error:
        print(error)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
"""


def rewrite_sheet(path, change):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, change(content) if "worksheets" in name else content)


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
def test_each_limit_under_a_cap_on_memory_and_time(tmp_path):
    with (tmp_path / "bytes.csv").open("wb") as stream:
        stream.truncate(MOST_BYTES + 1)
    (tmp_path / "rows.csv").write_text("x\n" + "1\n" * (MOST_ROWS + 1))
    (tmp_path / "columns.csv").write_text(("x," * MOST_COLUMNS + "x\n") * 100)
    (tmp_path / "cells.csv").write_text(("x," * 999 + "x\n") * 99 + "1\n" * (MOST_CELLS // 1000))
    (tmp_path / "line.csv").write_text("x,y\n" + "1," * 10_000_000)
    with parquet.ParquetWriter(tmp_path / "rows.parquet", pa.schema({"x": pa.null()})) as writer:
        writer.write(pa.table({"x": pa.nulls(MOST_ROWS + 1)}))

    book = openpyxl.Workbook()
    book.active["A1"] = book.active["XFD1000000"] = 1
    for name in ("corner", "undeclared"):
        book.save(tmp_path / f"{name}.xlsx")
    rewrite_sheet(tmp_path / "undeclared.xlsx", lambda xml: xml.replace(b"dimension", b"other"))
    with zipfile.ZipFile(tmp_path / "unpacked.xlsx", "w") as archive:
        archive.writestr("xl/sharedStrings.xml", b"")
        archive.filelist[0].file_size = MOST_UNPACKED_BYTES + 1

    limits = {
        "bytes.csv": "2,000 MB",
        "rows.csv": "20,000,000 rows",
        "columns.csv": "20,000 columns",
        "cells.csv": "500,000,000 cells",
        "line.csv": "5 MB",
        "rows.parquet": "20,000,000 rows",
        "corner.xlsx": "100,000,000 cells",
        "undeclared.xlsx": "100,000,000 cells",
        "unpacked.xlsx": "1,000 MB",
    }
    command = [sys.executable, "-c", CAPPED, *limits]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    *messages, kilobytes = ran.stdout.splitlines()
    for message, (name, limit) in zip(messages, limits.items(), strict=True):
        assert message.startswith(name)
        assert f"limit of {limit}" in message
    assert int(kilobytes) < 200_000
