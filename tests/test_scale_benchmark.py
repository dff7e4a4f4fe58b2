"""The benchmark command must measure, resume, and hide nothing."""

import json
import sys

import pytest

import scale
from scaling import inputs
from scaling.cells import ANALYSES, LARGE, LONG, SMALL, TENTHS, Cell
from scaling.processes import measure
from scaling.targets import checks
from trialweave_protocol.plan import Plan


@pytest.mark.parametrize("job", ANALYSES)
def test_every_job_has_a_valid_plan(job):
    assert list(Plan.model_validate(inputs.plan_of(job, SMALL)).analyses) == ["only"]


def test_a_cell_is_recorded_once(tmp_path, capsys):
    wanted = ["two-stage 4x450x5 command", "two-stage 4x450x5 metafor"]
    for _ in range(2):
        scale.main([str(tmp_path), "--rscript", "no-such-program", "--only", *wanted])
    lines = map(json.loads, (tmp_path / "figures.jsonl").read_text().splitlines())
    [ours] = [line for line in lines if line["cell"] == wanted[0]]
    assert (ours["status"], ours["rounds"]) == ("ok", 1)
    assert ours["bytes"] > 1000
    assert "metafor absent" in capsys.readouterr().out


def test_memory_is_that_of_all_processes_and_a_limit_is_reported(tmp_path):
    holder = "import time; held = b'x' * 60_000_000; time.sleep(100)"
    start = f"subprocess.Popen([sys.executable, '-c', {holder!r}])"
    command = [sys.executable, "-c", f"import subprocess, sys; {start}; {start}.wait()"]
    assert measure(command, tmp_path, 60, 1.2e8, {})["status"] == "over 0.12 GB"
    assert measure(command, tmp_path, 0.2, 1e12, {})["status"] == "over 0.2 s"


def test_a_large_run_is_judged_beside_the_earlier_version_and_its_data():
    def verdicts(wall, memory):
        cell, ours = Cell("defaults", LARGE[1]), {"status": "ok", "wall": wall, "memory": memory}
        timed = {cell: ours, cell._replace(route="0.1.0"): ours | {"wall": 100}}
        return [check.met for check in checks(timed) if "100 covariates" in check.target]

    assert verdicts(33, 2.1e9) == [True, False]
    assert verdicts(34, 1.9e9) == [False, True]


def test_a_slow_or_unfinished_cell_misses_its_target():
    def verdicts(whole):
        tenth = {"status": "ok", "wall": 2, "cpu": 2, "memory": 1e9}
        timed = {Cell("defaults", TENTHS[LONG]): tenth, Cell("defaults", LONG): tenth | whole}
        return [check.met for check in checks(timed) if "rows" in check.target]

    # The million's time and memory, and then their growth.
    assert verdicts({"wall": 23}) == [True] * 4
    assert verdicts({"wall": 25, "memory": 3e9}) == [True, False, False, True]
    assert verdicts({"status": "over 20 s"}) == [False] * 4
