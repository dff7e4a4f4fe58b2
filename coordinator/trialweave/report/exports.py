"""The report's figures and tables as files of their own."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trialweave.results import Results

REPORT = "report.html"


def write_all(results: "Results", folder: Path) -> None:
    results.report(folder / REPORT)
