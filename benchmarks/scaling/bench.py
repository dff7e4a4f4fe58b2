"""Timing one cell: its input, its command and its figures."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from scaling.cells import EARLIER, source_of
from scaling.processes import measure

_HERE = Path(__file__).resolve().parent
_OURS = *EARLIER, *EARLIER.values()
_COMMANDS = "command", EARLIER["command"]
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
_TRAFFIC = """SELECT (SELECT total(length(statement)) FROM answers) + total(length(request))
    FROM (SELECT DISTINCT site, label, digest FROM steps) JOIN requests USING (digest)"""


@dataclass(frozen=True)
class Bench:
    work: Path
    seconds: float
    memory: float
    ist: Path | None = None
    rscript: str | None = None
    econml: str | None = None  # a Python that has it
    earlier: Path | None = None  # a checkout of 0.1.0, installed in its .venv

    def absent(self, cell):
        """What the cell needs that is not here."""
        if cell.route in EARLIER.values() and not self.earlier:
            return "version 0.1.0"
        if cell.job == "ist":
            return None if self.ist and self.ist.is_dir() else "the IST data"
        if cell.route in _OURS:
            return None
        probe = [self.rscript, "-e", f"library({cell.route})"]
        if cell.route == "EconML":
            probe = [self.econml, "-c", "import econml"]
        found = probe[0] and shutil.which(probe[0])
        works = found and not subprocess.run(probe, capture_output=True).returncode
        return None if works else cell.route

    def time(self, cell):
        if lacking := self.absent(cell):
            return {"status": "absent", "error": f"{lacking} was not found"}
        folder = self.work / str(cell.shape or "fixed") / source_of(cell.job).replace("/", "-")
        folder.mkdir(parents=True, exist_ok=True)
        for what, command in self._preparations(cell, folder):
            before = self._measure(command, folder)
            if before["status"] != "ok":
                return {
                    "status": "failed",
                    "error": f"{what}: {before.get('error', before['status'])}",
                }
        environment = {}
        if cell.job.startswith("learner") or cell.route not in _OURS:
            environment = _ONE_THREAD
        elif cell.route in EARLIER.values():
            environment = {"PYTHONPATH": str(_HERE.parent)}
        elif cell.job == "first-use":
            shutil.rmtree(folder / "kernels", ignore_errors=True)
            environment = {"NUMBA_CACHE_DIR": str(folder / "kernels")}
        command = self._command(cell, folder)
        figures = self._measure(command, folder, environment)
        if figures["status"] == "ok" and cell.route not in _COMMANDS:
            figures |= json.loads((folder / "stdout").read_text().splitlines()[-1])
        elif figures["status"] == "ok" and cell.route == "command" and command[1] == "run":
            figures |= _exchanged(folder / "out")
        (folder / "stdout").unlink()
        return figures

    def _measure(self, command, folder, environment=None):
        environment = {"PYTHONPATH": os.pathsep.join(sys.path), **(environment or {})}
        return measure(command, folder, self.seconds, self.memory, environment)

    def _preparations(self, cell, folder):
        if cell.shape:
            yield "writing its input", _task(sys.executable, "prepare", cell)
        reads_results = cell.job.startswith(("predict", "report"))
        if reads_results and not (folder / "out" / "results.json").exists():
            yield "the run before it", _run(Path(sys.executable), folder, "sites")

    def _command(self, cell, folder):
        python, checkout = Path(sys.executable), _HERE.parents[1]
        if cell.route in EARLIER.values():
            python, checkout = self.earlier / ".venv" / "bin" / "python", self.earlier
        program = python.with_name("trialweave")
        if cell.route in ("api", EARLIER["api"]):
            return _task(python, "call", cell)
        if cell.route == "EconML":
            return [self.econml, _HERE / "econml_peer.py", cell.job]
        if cell.route not in _COMMANDS:
            return [self.rscript, _HERE / "peers.R", cell.job, cell.route]
        match cell.job.partition("/")[0]:
            case "help":
                return [program, "--help"]
            case "demo":
                shutil.rmtree(folder / "out", ignore_errors=True)
                return [program, "demo", "--out", "out"]
            case "predict":
                return [program, "predict", "out", "../profiles.csv"]
            case "report":
                return [program, "report", "out"]
            case "ist":
                return _run(python, folder, self.ist.resolve(), checkout / "examples" / "ist.toml")
        return _run(python, folder, None if cell.job == "aggregate" else "sites")


def _task(python, name, cell):
    return [python, "-m", "scaling.tasks", name, *str(cell).split()]


def _run(python, folder, sites, plan="plan.toml"):
    # An earlier run's folder would be resumed.
    shutil.rmtree(folder / "out", ignore_errors=True)
    local = ["--local", sites] if sites else []
    return [python.with_name("trialweave"), "run", plan, "--out", "out", *local]


def _exchanged(out):
    with closing(sqlite3.connect(out / "journal" / "journal.sqlite")) as journal:
        [traffic] = journal.execute(_TRAFFIC).fetchone()
    return {"rounds": json.loads((out / "results.json").read_bytes())["rounds"], "bytes": traffic}
