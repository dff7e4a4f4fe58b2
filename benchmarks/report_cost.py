"""CPU seconds that a finished run's report, figures and tables take to write, imports included.

python benchmarks/report_cost.py DIR
"""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from trialweave.report.exports import REPORT, write_all
from trialweave.results import Results

if __name__ == "__main__":
    results = Results.load(sys.argv[1])
    with TemporaryDirectory() as name:
        folder, start = Path(name), time.process_time()
        write_all(results, folder)
        seconds, size = time.process_time() - start, (folder / REPORT).stat().st_size
        figures, tables = (len(list(folder.glob(f"*/*.{kind}"))) for kind in ("pdf", "csv"))
    print(f"{seconds:.2f} s, {figures} figures, {tables} tables, a page of {size / 1000:.0f} kB")
