"""How often the integrity checks cry wolf, and how often they catch a planted mistake.

python benchmarks/integrity_checks.py DATA [FEDERATIONS]

DATA holds the folders ist, star, indo_rct and microcredit. The tables are in docs/benchmarks.md.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from trialweave.checking import examine_locally
from trialweave.checks.results import Finding
from trialweave_protocol.policies import PolicyName

Sites = dict[str, pd.DataFrame]
_NUMBER = {"type": "number"}
_KINDS = ("normal", "binary", "skewed", "zeros")


def _category(*levels: object) -> dict[str, Any]:
    return {"type": "category", "levels": list(levels)}


def _plan(treatment: tuple[Any, ...], outcome: dict[str, Any], **covariates: Any) -> dict[str, Any]:
    return {
        "treatment": dict(zip(("column", "treated", "control"), treatment, strict=True)),
        "outcome": outcome,
        "covariates": covariates,
        "analyses": {"only": {"method": "two-stage", "adjust": list(covariates)}},
    }


def _continuous(column: str) -> dict[str, Any]:
    return {"column": column, "type": "continuous"}


def _binary(column: str, event: object, no_event: object, **more: Any) -> dict[str, Any]:
    return {"column": column, "type": "binary", "event": event, "no_event": no_event, **more}


def real_plans() -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each one's name, folder and plan."""
    aspirin = "RXASP", "Y", "N"
    stroke = dict.fromkeys(("AGE", "RSBP", "RDELAY"), _NUMBER) | {
        "SEX": _category("F", "M"),
        "RCONSC": _category("F", "D", "U"),
        "RATRIAL": _category("N", "Y"),
        "RCT": _category("N", "Y"),
    }
    poor = _binary("OCCODE", [1, 2], [3, 4], missing=[0, 9])
    death = _binary("TD", 1, 0, status="DIED") | {"type": "survival"}
    yield "IST, poor outcome", "ist", _plan(aspirin, poor, **stroke)
    yield "IST, survival", "ist", _plan(aspirin, death, AGE=_NUMBER)
    small = "stark", "small", ["regular", "regular+aide"]
    pupils = {"gender": _category("male", "female"), "lunchk": _category("non-free", "free")}
    yield "STAR, reading", "star", _plan(small, _continuous("readk"), **pupils)
    yield "STAR, maths", "star", _plan(small, _continuous("mathk"), **pupils)
    # A school has three or four teachers, each of one arm, so the arms do differ in this.
    yield "STAR, teachers", "star", _plan(small, _continuous("mathk"), experiencek=_NUMBER)
    drug, pancreatitis = ("rx", "1_indomethacin", "0_placebo"), _binary("outcome", "1_yes", "0_no")
    patients = {"age": _NUMBER, "risk": _NUMBER, "gender": _category("1_female", "2_male")}
    yield "Indomethacin", "indo_rct", _plan(drug, pancreatitis, **patients)
    for amount in "consumption", "profit", "revenues", "expenditures", "temptation":
        yield (
            f"Microcredit, raw {amount}",
            "microcredit",
            _plan(("treatment", 1, 0), _continuous(amount)),
        )
    trading = _binary("revenues", {"min": 1e-6}, 0)
    yield "Microcredit, any revenue", "microcredit", _plan(("treatment", 1, 0), trading)


def federation(random: np.random.Generator, kind: str, smallest: int) -> Sites:
    """Clean trials that differ in size, people, baseline, noise and effect."""
    sites = {}
    for index in range(random.integers(3, 11)):
        n = int(np.exp(random.uniform(np.log(smallest), np.log(1000))))
        sites[f"s{index}"] = _trial(random, kind, n)
    return sites


def _trial(random: np.random.Generator, kind: str, n: int) -> pd.DataFrame:
    age = random.normal(random.normal(60, 5), random.uniform(7, 13), n).round()
    male, arm = random.random(n) < random.uniform(0.6, 0.8), random.permutation(n) % 2
    effect = random.normal(0.5, 0.15)
    linear = random.normal(-1, 0.3) + (age - 60) / 25 + 0.3 * male + arm * effect
    noisy = linear + random.normal(0, random.uniform(0.7, 1.4), n)
    outcome = {
        "normal": noisy,
        "binary": 1 * (linear - 0.7 + random.logistic(size=n) > 0),
        "skewed": np.exp(noisy),
        "zeros": (100 * np.exp(noisy)).round() * (random.random(n) < random.uniform(0.2, 0.7)),
    }[kind]
    weight = random.normal(random.normal(75, 4), 14, n).round()
    return pd.DataFrame({"arm": arm, "y": outcome, "age": age, "weight": weight, "male": 1 * male})


def synthetic_plan(kind: str) -> dict[str, Any]:
    outcome = _binary("y", 1, 0) if kind == "binary" else _continuous("y")
    return _plan(("arm", 1, 0), outcome, age=_NUMBER, weight=_NUMBER, male=_category(0, 1))


def _first(frame: pd.DataFrame, share: float) -> Any:
    return frame.index < share * len(frame)


# The kind of outcome, the check that should notice, and what happens to the first site's file.
MISTAKES: dict[str, tuple[str, str, Callable[[pd.DataFrame], pd.DataFrame]]] = {
    "Outcome ×10": ("normal", "scale", lambda d: d.assign(y=10 * d.y)),
    "Skewed outcome ×100": ("skewed", "scale", lambda d: d.assign(y=100 * d.y)),
    "Outcome ×1,000 at a site of 8": ("normal", "scale", lambda d: d[:8].assign(y=1000 * d.y[:8])),
    "Pounds for kilograms": ("normal", "scale", lambda d: d.assign(weight=2.2 * d.weight)),
    "Year of birth for age": ("normal", "scale", lambda d: d.assign(age=2020 - d.age)),
    "Arms reversed": ("normal", "codes", lambda d: d.assign(arm=1 - d.arm)),
    "Binary outcome reversed": ("binary", "codes", lambda d: d.assign(y=1 - d.y)),
    "Continuous outcome reversed": ("normal", "codes", lambda d: d.assign(y=-d.y)),
    "A 70:30 category reversed": ("normal", "codes", lambda d: d.assign(male=1 - d.male)),
    "A tenth of rows twice": ("normal", "duplicates", lambda d: pd.concat([d, d[_first(d, 0.1)]])),
    "Every row twice, binary outcome": ("binary", "duplicates", lambda d: pd.concat([d, d])),
    "999 for 5% of weights": (
        "normal",
        "range",
        lambda d: d.assign(weight=d.weight.mask(_first(d, 0.05), 999)),
    ),
    "Arms half an SD apart in age": (
        "normal",
        "balance",
        lambda d: d.assign(age=d.age + 5 * d.arm),
    ),
}


def findings(plan: dict[str, Any], sites: Any, policy: PolicyName = "standard") -> list[Finding]:
    return examine_locally(plan, sites, policy)["only"].findings


def main(data: Path, federations: int) -> None:
    for name, folder, plan in real_plans():
        found = findings(plan, data / folder)
        print(f"{name}: {len(found)}", *(f"\n    {each.message}" for each in found))
    for seed, kind in enumerate(_KINDS):
        random, alarms = np.random.default_rng(seed), Counter[str]()
        for _ in range(federations):
            found = findings(synthetic_plan(kind), federation(random, kind, smallest=8))
            alarms.update({"failure" if f.fatal else f.check for f in found})
            alarms["any"] += bool(found)
        print(f"Clean, {kind} outcome, of {federations}: {dict(alarms)}", flush=True)
    for seed, (name, (kind, check, spoil)) in enumerate(MISTAKES.items()):
        random, caught, failed = np.random.default_rng([1, seed]), 0, 0
        for _ in range(repeats := federations // 4):
            sites = federation(random, kind, smallest=200)
            found = findings(synthetic_plan(kind), sites | {"s0": spoil(sites["s0"])})
            caught += any(f.check == check and "s0" in f.trials for f in found)
            failed += any(f.fatal for f in found)
        print(f"{name}: caught in {caught} of {repeats}, failed in {failed}", flush=True)
    for n in 50, 200, 1000:
        random, caught = np.random.default_rng([2, n]), 0
        for index in range(repeats := federations // 4):
            kind = _KINDS[index % 2]
            sites = federation(random, kind, smallest=200) | {"s0": _trial(random, kind, n)}
            found = findings(synthetic_plan(kind), sites | {"twin": sites["s0"]})
            caught += any(f.check == "duplicates" and "twin" in f.trials for f in found)
        print(f"A file of {n} at two sites: caught in {caught} of {repeats}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 200)
