"""The two commands, run in this process."""

import io
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest.mock import patch

from trialweave import commands as analyst
from trialweave_site import commands as steward

PLAN = """\
title = "Synthetic"
[treatment]
column = "arm"
treated = 1
control = 0
[outcome]
column = "y"
type = "continuous"
[covariates]
age = { type = "number", center = 60, scale = 10 }
sex = { type = "category", levels = ["F", "M"] }
[analyses.by_age]
method = "two-stage"
moderators = ["age", "sex"]
"""


class Ran(NamedTuple):
    status: int
    out: str
    err: str


def _run(main, arguments):
    out, err, status = io.StringIO(), io.StringIO(), 0
    with patch.object(sys, "argv", ["command", *map(str, arguments)]):
        try:
            with redirect_stdout(out), redirect_stderr(err):
                main()
        except SystemExit as stop:
            status = stop.code
    return Ran(status, out.getvalue(), err.getvalue())


def trialweave(*arguments):
    return _run(analyst.main, arguments)


def trialweave_site(*arguments):
    return _run(steward.main, arguments)
