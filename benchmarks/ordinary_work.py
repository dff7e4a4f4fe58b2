"""How far `standard` moves meta-analyses of real trials from `open`.

    python benchmarks/ordinary_work.py DATA [SEEDS [CASE,...]]

DATA holds a folder for each study. Over the seeds, this prints each estimate's root mean square gap
in standard errors beside its promised limit, and that of its standard error as a share. A miss is
bold. As in meta_coverage.py, keys, masks and ledgers are left out for speed.
"""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from meta_coverage import analyse
from trialweave.running import read_plan
from trialweave_protocol.errors import Refusal
from trialweave_site.cohort.dataset import Dataset

METHODS = {
    "two-stage": {"method": "two-stage"},
    "one-stage": {"method": "one-stage"},
    "common": {"method": "two-stage", "pooling": "common"},
}
SE_LIMIT = 0.1


class Case(NamedTuple):
    files: str
    treatment: tuple[str, Any, Any]  # the column, and the treated and control arms' values
    outcome: dict[str, Any]
    moderator: tuple[str, Any] | None = None  # with its levels, or a number's centre
    trial: str | None = None  # the column that splits one file into trials
    rows: str | None = None  # a query that keeps one row for each person


def number(column):
    return {"column": column, "type": "continuous"}


def binary(column, event=1, no_event=0, **more):
    return {"column": column, "type": "binary", "event": event, "no_event": no_event, **more}


def survival(column, status):
    return binary(column) | {"type": "survival", "status": status}


_ASPIRIN, _CHEMOTHERAPY = ("RXASP", "Y", "N"), ("TREAT", 1, 0)
_SMALL_CLASS, _INDOMETHACIN = ("stark", "small", "regular"), ("rx", "1_indomethacin", "0_placebo")
CASES = {
    "ist": Case("ist/*", _ASPIRIN, binary("OCCODE", [1, 2], [3, 4], missing=[0, 9]), ("AGE", 70)),
    "ist-survival": Case("ist/*", _ASPIRIN, survival("TD", "DIED"), ("SEX", ["F", "M"])),
    "star": Case("star/*", _SMALL_CLASS, number("mathk"), ("gender", ["male", "female"])),
    "indo_rct": Case("indo_rct/*", _INDOMETHACIN, binary("outcome", "1_yes", "0_no")),
    "microcredit": Case(
        "microcredit/*", ("treatment", 1, 0), binary("revenues", {"min": 1e-9}, {"max": 0})
    ),
    "colorectal": Case("colorectal/*", _CHEMOTHERAPY, survival("surv", "SURVIND")),
    "colorectal-response": Case("colorectal/*", _CHEMOTHERAPY, binary("responder", 2, 1)),
    "psoriasis": Case("psoriasis/*", ("trtc", "IXE_Q2W", "PBO"), binary("pasi90")),
    "rhdnase": Case("rhdnase/*", ("trt", 1, 0), binary("episodes", {"min": 1}, 0), None, "inst"),
    "antidepressant": Case(
        "antidepressant/*",
        ("THERAPY", "DRUG", "PLACEBO"),
        number("CHANGE"),
        None,
        "POOLINV",
        "VISIT == 7",
    ),
    "nsw": Case("nsw/nsw*", ("treat", 1, 0), number("re78"), ("age", 25)),
    "nsw-earnings": Case("nsw/nsw*", ("treat", 1, 0), number("re78"), ("re74", 0)),
    "colon": Case("colon/*", ("rx", "Lev+5FU", "Obs"), survival("death_days", "died"), ("age", 60)),
    "actg175": Case("actg175/*", ("arms", 1, 0), survival("days", "cens"), ("age", 35)),
    "breast": Case("breast/gbsg", ("hormon", 1, 0), survival("rfstime", "status")),
}


class Cost(NamedTuple):
    key: str
    exact: float
    se: float
    gap: float  # in standard errors
    se_gap: float
    limit: float

    def __str__(self) -> str:
        figures = (self.gap, self.limit, ".2f"), (self.se_gap, SE_LIMIT, ".0%")
        return ", ".join(f"**{v:{f}}**" if v > most else f"{v:{f}}" for v, most, f in figures)


def limit_of(cohorts, by_level: bool) -> float:
    """The promised gap, from the cells of arm by level over all the trials."""
    cohorts = [each for each in cohorts if each.sizes.all()]
    cells = pd.concat(
        pd.DataFrame(
            {"arm": c.arm, "event": c.event, "level": c.covariates[:, 0] if by_level else 0}
        )
        for c in cohorts
    ).groupby(["arm", "level"])["event"]
    smallest, enough = cells.size().min(), 100
    if cohorts[0].rows.kind.has_events:
        smallest, enough = min(cells.sum().min(), (cells.size() - cells.sum()).min()), 50
    return 0.2 if smallest >= enough else 1.5 / smallest**0.5


def sites_of(case: Case, data: Path) -> dict[str, pd.DataFrame]:
    column, *arms = case.treatment
    frames = {path.stem: pd.read_csv(path) for path in sorted(data.glob(f"{case.files}.csv"))}
    if case.trial:
        [whole] = frames.values()
        whole = whole.query(case.rows) if case.rows else whole
        frames = {f"centre {name}": own for name, own in whole.groupby(case.trial)}
    kept = {name: frame[frame[column].isin(arms)] for name, frame in frames.items()}
    return {name: frame for name, frame in kept.items() if len(frame)}


def plan_of(case: Case, method: str) -> dict[str, Any]:
    covariates, no_curves = {}, {"times": []} if case.outcome["type"] == "survival" else {}
    if case.moderator:
        name, detail = case.moderator
        kind = {"type": "category", "levels": detail}
        covariates[name] = (
            kind if isinstance(detail, list) else {"type": "number", "center": detail}
        )
    return {
        "treatment": dict(zip(("column", "treated", "control"), case.treatment, strict=True)),
        "outcome": case.outcome,
        "covariates": covariates,
        "analyses": {"only": METHODS[method] | {"moderators": list(covariates)} | no_curves},
    }


def costs(case: Case, data: Path, seeds: int) -> Iterator[Cost]:
    sites, random = sites_of(case, data), np.random.default_rng(0)
    for method in METHODS:
        plan = read_plan(plan_of(case, method))
        rows, cohorts = plan.analyses["only"].rows(plan), {}
        for name, frame in sites.items():
            with suppress(Refusal):
                cohorts[name] = Dataset.bare(frame, [rows], name).cohort(rows, "")
        exact = analyse(plan, cohorts, random, "open")
        runs = [analyse(plan, cohorts, random, "standard") for _ in range(seeds)]
        for key, plain in exact.estimates.items():
            if key != "treatment":
                found = [run.estimates[key] for run in runs]
                gaps = [[each.estimate - plain.estimate, each.se - plain.se] for each in found]
                gap, se_gap = np.sqrt(np.mean(np.square(gaps), axis=0)) / plain.se
                limit = limit_of(cohorts.values(), by_level="[" in key)
                yield Cost(key, plain.estimate, plain.se, gap, se_gap, limit)


def main(data, seeds=20, cases=""):
    print("| Study | Key | `open`, common (SE) | Limit | " + " | ".join(METHODS) + " |")
    print("| --- " * (4 + len(METHODS)) + "|")
    for name in cases.split(",") if cases else CASES:
        found = list(costs(CASES[name], Path(data), int(seeds)))
        for key in dict.fromkeys(cost.key for cost in found):
            own = [cost for cost in found if cost.key == key]
            exact = f"{own[-1].exact:.4g} ({own[-1].se:.3g})"
            cells = name, key, exact, f"{own[-1].limit:.3g}", *own
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
