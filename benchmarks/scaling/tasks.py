"""What runs in a cell's own process, in the cell's folder: writing its input, or calling the API.

python -m scaling.tasks prepare|call JOB SHAPE ROUTE
"""

import json
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import psutil

import trialweave
from scaling import inputs
from scaling.cells import EARLIER, FURTHER, PROFILES, Shape, source_of

_NEW_ROWS = 1000


def prepare(job, shape, route):
    kind, _, name = job.partition("/")
    if route == "EconML":
        rows = inputs.pooled(shape)
        np.savez("../pooled.npz", x=inputs.matrix(rows, shape), arm=rows.arm, y=rows.y)
    elif route not in (*EARLIER, *EARLIER.values()):
        inputs.write(Path("../pooled.csv"), partial(inputs.pooled, shape))
        inputs.write(Path("published.csv"), partial(inputs.table, "published", shape))
    elif kind == "read":
        inputs.write(Path(f"../pooled.{name}"), partial(inputs.pooled, shape))
    elif kind in ("predict", "report") or route in ("command", EARLIER["command"]):
        inputs.write_job(source_of(job), shape, Path.cwd())
    elif job == "aggregate":
        inputs.write(Path("published.csv"), partial(inputs.table, "published", shape))
    if kind == "predict":
        inputs.write(Path("../profiles.csv"), partial(inputs.profiles, PROFILES, shape))


def api_call(job, shape):
    """The call to time. What a user would already hold in memory is made beforehand."""
    kind, _, name = job.partition("/")
    if kind == "predict":
        results = trialweave.Results.load("out")
        return partial(results.predict, inputs.profiles(PROFILES, shape))
    if kind == "report":
        return partial(trialweave.Results.load("out").save, "out")
    if kind == "read":
        return partial(read, Path(f"../pooled.{name}"), inputs.covariate_types(shape.covariates))
    if kind == "learner":
        rows = inputs.pooled(shape)
        features = inputs.matrix(rows, shape)
        learn(name, features[:100], rows[:100])  # loads the libraries, as the peers' timings do
        return partial(learn, name, features, rows)
    names = inputs.site_names(job, shape)
    sites = {name: inputs.table(name, shape, job in FURTHER) for name in names}
    return partial(trialweave.run, inputs.plan_of(job, shape), local=sites or None)


def read(path, covariates):
    from trialweave_protocol.variables import Covariate
    from trialweave_tables import read_table
    from trialweave_tables.coding import covariate_matrix

    wanted = {name: Covariate.model_validate(kind) for name, kind in covariates.items()}
    covariate_matrix(read_table(path, list(wanted)), wanted)


def learn(name, features, rows):
    learners = trialweave.learners
    if name.startswith("bart"):
        learner = learners.BartLearner(name[-1])
    elif name == "causal-forest":
        learner = learners.CausalForest(2000)
    else:
        learner = getattr(learners, f"{name.upper() if len(name) < 3 else name.title()}Learner")()
    learner.fit(features, rows.arm, rows.y, probability=0.5)
    learner.predict(features[:_NEW_ROWS], return_std=len(name) > 2)


def call(job, shape, route):
    work, process = api_call(job, shape), psutil.Process()
    wall, cpu = time.perf_counter(), sum(process.cpu_times()[:4])
    outcome = work()
    figures = {"wall": time.perf_counter() - wall, "cpu": sum(process.cpu_times()[:4]) - cpu}
    if isinstance(outcome, trialweave.Results):
        for failure in outcome.failed.values():
            sys.exit(failure.error)
        figures["rounds"] = outcome.rounds
    print(json.dumps(figures))


if __name__ == "__main__":
    task, job, shape, route = sys.argv[1:]
    {"prepare": prepare, "call": call}[task](job, Shape(*map(int, shape.split("x"))), route)
