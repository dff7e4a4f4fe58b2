"""The integrity checks at a target or an observational site, whose people are not the trials'.

python benchmarks/outside_sites.py [FEDERATIONS]

Prints the tables on such sites in docs/benchmarks.md. All data are synthetic.
"""

import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from integrity_checks import Sites, findings

OUTSIDE = "outside"
# Each number, from a person's quantile in the general population.
NUMBERS: dict[str, Callable[[Any], Any]] = {
    "age": lambda q: stats.truncnorm.ppf(q, -2.2, 2.6, 55, 17).round(),
    "weight": lambda q: stats.lognorm.ppf(q, 0.22, scale=78).round(1),
    "marker": lambda q: stats.lognorm.ppf(q, 1, scale=3).round(2),
    "duration": lambda q: stats.gamma.ppf(q, 1.5, scale=5).round(1),
    "income": lambda q: stats.lognorm.ppf(q, 0.8, loc=-9000, scale=25000).clip(0, 60000).round(),
}
UNITS = {"age": 12, "weight": 2.2, "marker": 0.1, "duration": 12, "income": 1 / 12}


def _people(random: np.random.Generator, n: int, selection: dict[str, Any]) -> pd.DataFrame:
    columns = {}
    for name, number in NUMBERS.items():
        share, tie = selection.get(name, (1, 0))
        entry = stats.norm.ppf(random.uniform(0, share, n))
        columns[name] = number(
            stats.norm.cdf(tie * entry + random.normal(0, (1 - tie**2) ** 0.5, n))
        )
    return pd.DataFrame(columns).assign(arm=random.permutation(n) % 2, y=random.normal(size=n))


def federation(random: np.random.Generator) -> Sites:
    """One to four trials and an outside site.

    Either the trials or, a third of the time, the outside site take the top or bottom 10% to 70%
    of the population by a criterion that correlates 0.3 to 0.95 with each number.
    """
    selection = {
        name: (random.uniform(0.1, 0.7), random.choice([-1, 1]) * random.uniform(0.3, 0.95))
        for name in NUMBERS
    }
    of_trials, of_outside = ({}, selection) if random.random() < 1 / 3 else (selection, {})
    sizes = random.integers(100, 800, random.integers(1, 5))
    trials = {f"s{index}": _people(random, n, of_trials) for index, n in enumerate(sizes)}
    return trials | {OUTSIDE: _people(random, int(random.integers(300, 3000)), of_outside)}


def plan(method: str, numbers: Any = NUMBERS, binary: bool = False) -> dict[str, Any]:
    outcome = {"type": "binary", "event": 1, "no_event": 0} if binary else {"type": "continuous"}
    role = "target" if method == "transport" else "observational"
    return {
        "treatment": {"column": "arm", "treated": 1, "control": 0},
        "outcome": {"column": "y", **outcome},
        "covariates": {name: {"type": "number"} for name in numbers},
        "analyses": {"only": {"method": method, role: OUTSIDE}},
    }


def scale_alarms(random: np.random.Generator, federations: int, mixed_up: bool) -> Counter[str]:
    """By number, the federations in which the outside site's scale is doubted."""
    alarms = Counter[str]()
    for index in range(federations):
        sites = federation(random)
        if mixed_up:
            sites[OUTSIDE][list(UNITS)] *= list(UNITS.values())
        found = findings(plan(("transport", "fusion")[index % 2]), sites)
        alarms.update(str(f.variable) for f in found if f.check == "scale" and OUTSIDE in f.trials)
    return alarms


def survey(random: np.random.Generator, n: int, treated: float, binary: bool) -> pd.DataFrame:
    """Different people, many of them alike: income lasts, and has a floor and a ceiling."""
    age, school = random.integers(18, 66, n), random.binomial(10, 0.6, n)
    lasting = random.normal((age - 40) / 30 + (school - 6) / 4, 1)
    top, wobble = random.uniform(0.3, 1.5), random.uniform(0.1, 0.5)
    before, after = (
        (9000 * (1 + random.normal(lasting, wobble).clip(-1, top))).round() for _ in range(2)
    )
    columns = {"age": age, "school": school, "income": before}
    arm = random.random(n) < treated * (1 + np.tanh(2 * lasting))
    return pd.DataFrame(columns).assign(arm=1 * arm, y=1 * (after > 9000) if binary else after)


def duplicate_alarms(random: np.random.Generator, federations: int, copied: float) -> int:
    """Of surveys in which this share of rows is there twice, in shuffled order."""
    alarms = 0
    for index in range(federations):
        binary, treated = bool(index % 2), 0.4 * (index // 2 % 2)
        own = survey(random, int(np.exp(random.uniform(6, 9.5))), treated, binary)
        own = pd.concat([own, own[: int(copied * len(own))]]).sample(frac=1, random_state=random)
        trial = survey(random, 200, 0, binary).assign(arm=np.arange(200) % 2)
        whole = plan("fusion", ("age", "school", "income"), binary)
        found = findings(whole, {"trial": trial, OUTSIDE: own})
        alarms += any(each.check == "duplicates" for each in found)
    return alarms


def main(federations: int) -> None:
    for mixed_up in False, True:
        alarms = scale_alarms(np.random.default_rng([2, mixed_up]), federations, mixed_up)
        counts = {name: alarms[name] for name in NUMBERS}
        print(f"{'Another' if mixed_up else 'The same'} unit, of {federations}: {counts}")
    for copied in 0, 0.1:
        count = duplicate_alarms(np.random.default_rng([3, copied > 0]), federations, copied)
        print(f"{copied:.0%} of rows twice, of {federations}: {count}", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 200)
