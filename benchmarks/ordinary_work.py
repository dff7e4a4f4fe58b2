"""What the release rules cost ordinary analyses of real trials.

python benchmarks/ordinary_work.py DATA

DATA holds the folders ist, star and indo_rct. Prints the table in docs/release-rules.md.
"""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import trialweave
from trialweave_protocol.variables import Rows
from trialweave_site.cohort.dataset import Dataset
from trialweave_tables import read_table

_COMMON = {"method": "two-stage", "pooling": "common"}
_STAR = {
    "treatment": {"column": "stark", "treated": "small", "control": ["regular", "regular+aide"]},
    "outcome": {"column": "readk", "type": "continuous"},
}
_IST = {
    "treatment": {"column": "RXASP", "treated": "Y", "control": "N"},
    "outcome": {
        "column": "OCCODE",
        "type": "binary",
        "event": [1, 2],
        "no_event": [3, 4],
        "missing": [0, 9],
    },
    "covariates": {
        "AGE": {"type": "number", "center": 70, "scale": 10},
        "SEX": {"type": "category", "levels": ["F", "M"]},
    },
}
_INDOMETHACIN = {
    "treatment": {"column": "rx", "treated": "1_indomethacin", "control": "0_placebo"},
    "outcome": {"column": "outcome", "type": "binary", "event": "1_yes", "no_event": "0_no"},
}
_DEAD = {"column": "FDEAD", "type": "binary", "event": "Y", "no_event": "N", "missing": "U"}


class Case(NamedTuple):
    folder: str
    variables: dict[str, Any]
    analyses: dict[str, dict[str, Any]]


CASES = [
    Case("ist", _IST, {"IST by age and sex": {"moderators": ["AGE", "SEX"]}}),
    Case("ist", _IST, {"IST by age, adjusted for sex": {"moderators": "AGE", "adjust": "SEX"}}),
    Case("star", _STAR, {"STAR, reading": {}}),
    Case("indo_rct", _INDOMETHACIN, {"Indomethacin": {}}),
    Case(
        "ist",
        _IST,
        {"IST, two outcomes: poor outcome": {}, "IST, two outcomes: death": {"outcome": _DEAD}},
    ),
]


_MATHS = {"column": "mathk", "type": "continuous"}
_WOMEN = {"cohort": {"gender": "1_female"}}
# Plans on which the rules cost more: small sites, and analyses of different people.
HARDER_CASES = [
    Case(
        "star",
        _STAR,
        {"STAR, two outcomes: reading": {}, "STAR, two outcomes: maths": {"outcome": _MATHS}},
    ),
    Case(
        "indo_rct",
        _INDOMETHACIN,
        {"Indomethacin, with a subgroup: all": {}, "Indomethacin, with a subgroup: women": _WOMEN},
    ),
]


class Cost(NamedTuple):
    analysis: str
    usable: int
    kept: float
    pooled: int
    gap: float  # the largest over the analysis's estimates, in standard errors


def costs(case: Case, data: Path, policy: str) -> Iterator[Cost]:
    analyses = {name: _COMMON | options for name, options in case.analyses.items()}
    plan = case.variables | {"analyses": analyses}
    guarded, plain = (
        trialweave.run(plan, local=data / case.folder, policy=each) for each in (policy, "open")
    )
    for name, result in guarded.succeeded.items():
        reference = plain.succeeded[name].estimates
        gaps = [
            abs(result.estimates[key].estimate - e.estimate) / e.se for key, e in reference.items()
        ]
        usable = _usable(data / case.folder, plain.plan.analyses[name].rows(plain.plan))
        yield Cost(name, usable, result.n / usable, len(result.sites_pooled), max(gaps))


def _usable(folder: Path, rows: Rows) -> int:
    return sum(len(Dataset(read_table(path)).cohort(rows, "")) for path in folder.glob("*.csv"))


if __name__ == "__main__":
    print("| Analysis | Policy | Usable rows | Kept | Sites pooled | Gap, in SEs |")
    print("| --- | --- | --- | --- | --- | --- |")
    for policy in ("standard", "strict"):
        for case in CASES + HARDER_CASES:
            for name, usable, kept, pooled, gap in costs(case, Path(sys.argv[1]), policy):
                print(f"| {name} | {policy} | {usable:,} | {kept:.1%} | {pooled} | {gap:.2f} |")
