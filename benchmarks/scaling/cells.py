"""What is timed, and in which order.

A cell is a job, on data of one shape, by one route: the command, the Python API, the same two of
version 0.1.0, or a peer.
"""

from itertools import product
from typing import NamedTuple, get_args

from trialweave_protocol.operations.learn import Learner
from trialweave_protocol.plan.cate import Aggregation
from trialweave_protocol.plan.fusion import Estimator

PROFILES = 1_000_000


class Shape(NamedTuple):
    sites: int
    rows: int  # at each
    covariates: int = 5

    def __str__(self):
        return f"{self.sites}x{self.rows}x{self.covariates}"


class Cell(NamedTuple):
    job: str
    shape: Shape | None = None
    route: str = "command"

    def __str__(self):
        return f"{self.job} {self.shape or '-'} {self.route}"


SMALL, USUAL, MANY, LONG = Shape(4, 450), Shape(10, 500), Shape(100, 1000), Shape(5, 200_000)
NARROW = [USUAL, SMALL, MANY, LONG]
WIDE = [shape._replace(covariates=100) for shape in NARROW]
TENTHS = {MANY: Shape(10, 1000), LONG: Shape(5, 20_000)}
LARGE = WIDE[2:]
# Pairs of shapes, of which the second has ten times as many.
TENFOLD = {
    "rows": [(TENTHS[LONG], LONG), (Shape(5, 20_000, 100), WIDE[3])],
    "sites": [(TENTHS[MANY], MANY), (Shape(10, 1000, 100), WIDE[2])],
    "covariates": [(Shape(5, 20_000, 10), Shape(5, 20_000, 100))],
}
EARLIER = {"command": "0.1.0", "api": "0.1.0-api"}  # the routes of that version

BINARY = {"outcome": {"column": "event", "type": "binary", "event": 1, "no_event": 0}}
SURVIVAL = {
    "outcome": {"column": "time", "type": "survival", "status": "died", "event": 1, "no_event": 0}
}
_TRANSPORT = {"method": "transport", "target": "target"}
_FUSION = {"method": "fusion", "observational": "observational"}

METHODS = {
    "two-stage": {"method": "two-stage"},
    "one-stage": {"method": "one-stage"},
    "cate": {"method": "cate"},
    "transport": _TRANSPORT,
    "fusion": _FUSION,
}
AGGREGATIONS = {
    f"cate/{name}": {"method": "cate", "aggregation": name}
    for name in get_args(Aggregation)
    if name != "hierarchical"
}
_VISITS = {"first": "y_first", "second": "y_second", "last": "y_last"}
# These read the further columns of `inputs.with_more`.
FURTHER = {
    "network": {"method": "network"},
    "subgroups": {"method": "subgroups", "moderators": ["x0", "x1", "x3"]},
    "rule": {"method": "rule", "outcome": {"column": "y", "type": "continuous", "better": "lower"}},
    "cate/survival": METHODS["cate"] | SURVIVAL | {"horizon": 1},
    **{
        f"two-stage/{name}": METHODS["two-stage"] | options
        for name, options in {
            "repeated": {"outcome": {"type": "repeated", "columns": _VISITS}},
            "imputed": {
                "outcome": {"column": "y_last", "type": "continuous"},
                **dict.fromkeys(("missing_outcomes", "missing_covariates"), "impute"),
            },
            "curves": SURVIVAL | {"times": [0.5, 1, 2, 3]},
            "ordinal": {"outcome": {"column": "grade", "type": "ordinal", "levels": [*range(5)]}},
            "count": {"outcome": {"column": "episodes", "type": "count", "exposure": "time"}},
        }.items()
    },
}
VARIANTS = {
    **{
        f"{method}/{name}": METHODS[method] | outcome
        for method in ("two-stage", "one-stage")
        for name, outcome in (("binary", BINARY), ("survival", SURVIVAL))
    },
    "cate/binary": METHODS["cate"] | BINARY,
    "transport/binary": _TRANSPORT | BINARY,
    "transport/survival": _TRANSPORT | SURVIVAL | {"horizon": 1},
    "transport/parametric": _TRANSPORT | {"nuisance": "parametric"},
    "transport/logistic": _TRANSPORT | {"weights": "logistic"},
    "transport/flexible": _TRANSPORT | {"weights": "flexible"},
    **{
        f"fusion/{name}": _FUSION | {"estimator": name}
        for name in get_args(Estimator)
        if name != "auto"
    },
    # With no pooling, the time is that of each site's learner and its distillation.
    **{
        f"cate/none/{name}": {"method": "cate", "aggregation": "none", "learner": name}
        for name in get_args(Learner)
        if name != "auto"
    },
}
ANALYSES = {
    **METHODS,
    **AGGREGATIONS,
    **VARIANTS,
    **FURTHER,
    "transport/registry": _TRANSPORT | {"target": "registry"},
    "fusion/registry": _FUSION | {"observational": "claims"},
    "aggregate": {"method": "aggregate", "table": "published.csv", "moderators": ["year"]},
}
LEARNERS = [f"learner/{name}" for name in get_args(Learner)]
READERS = [f"read/{suffix}" for suffix in ("csv", "parquet", "xlsx", "dta", "sav", "xpt")]
PREDICTIONS = [
    f"predict/{job}" for job in ("cate", "two-stage", "one-stage", "fusion", *AGGREGATIONS)
]

PEERS = {
    "two-stage": ["metafor"],
    "two-stage/binary": ["metafor"],
    "aggregate": ["metafor"],
    "one-stage": ["lme4"],
    "one-stage/binary": ["lme4"],
    "cate": ["grf", "dbarts", "EconML"],
    "learner/causal-forest": ["grf", "EconML"],
    "learner/bart-s": ["dbarts"],
    **{f"learner/{name}": ["EconML"] for name in ("s", "t", "x", "r", "dr")},
}


def analyses_of(job):
    """A plan's analyses, by name."""
    if job == "defaults":
        return {name: METHODS[name] for name in ("two-stage", "cate", "transport")}
    return {"only": ANALYSES[job]}


def source_of(job):
    """The job whose plan this one runs, or whose results it reads."""
    return {"report": "defaults", "first-use": "cate/tan-forest"}.get(
        job, job.removeprefix("predict/")
    )


def ordered_cells():
    """Every cell, with the targets first and then the most informative for their cost."""
    command, api, both = ["command"], ["api"], ["command", "api"]
    tenfold = [shape for whole, tenth in TENTHS.items() for shape in (tenth, whole)]
    few, pairs = [USUAL, SMALL], [s for each in TENFOLD.values() for pair in each for s in pair]
    beside = [route for pair in EARLIER.items() for route in pair]
    blocks = [
        (["help"], [None], command),
        (["demo", "ist"], [None], beside[:2]),
        (["cate"], [USUAL], beside),
        (["defaults"], LARGE, beside),
        (["defaults"], pairs, command),
        (["defaults"], [*few, *tenfold], command),
        (FURTHER, [USUAL, *tenfold, *TENFOLD["covariates"][0]], api),
        (PREDICTIONS, [USUAL], command),
        ([*METHODS, "aggregate", "report"], few, both),
        (["transport/registry"], [Shape(1, 600)], command),
        (["fusion/registry"], [Shape(1, 300)], command),
        (["first-use"], [USUAL], command),
        (METHODS, [*tenfold, WIDE[0]], command),
        ([*METHODS, "aggregate"], [USUAL], None),
        (READERS, [TENTHS[LONG]], api),
        (LEARNERS, [SMALL], api),
        (LEARNERS, [SMALL], None),
        ([*AGGREGATIONS, *VARIANTS], [USUAL], command),
        (["report"], [MANY], command),
        (["defaults"], tenfold, api),
        (AGGREGATIONS, [WIDE[0], TENTHS[MANY], MANY], command),
        (["two-stage", "one-stage"], [MANY, LONG], None),
    ]
    runs = ["defaults", *METHODS, "aggregate", "report", *AGGREGATIONS, *VARIANTS, *FURTHER]
    for shape in sorted([*NARROW, *WIDE, *TENTHS.values()], key=_cost):
        blocks += [
            ([*runs, *PREDICTIONS], [shape], both),
            ([*READERS, *LEARNERS], [shape], api),
            (PEERS, [shape], None),
        ]
    cells = (
        Cell(job, shape, route)
        for jobs, shapes, routes in blocks
        for shape, job in product(shapes, jobs)
        for route in routes or PEERS.get(job, ())
    )
    return list(dict.fromkeys(cells))


def _cost(shape):
    return shape.sites * (shape.rows + 5000) * shape.covariates
