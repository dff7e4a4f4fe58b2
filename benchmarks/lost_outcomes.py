"""Bias and coverage of cate, transport and fusion where outcomes are missing or censored.

    python benchmarks/lost_outcomes.py [DESIGN ...] [--runs N] [--methods cate ...] [--ignore]

The trials are synthetic, and their answers have the `standard` policy's noise. Bias is in the
estimate's own standard deviations. With --ignore, complete cases are analysed.
"""

import argparse

import numpy as np
import pandas as pd
from scipy.special import expit

from direct_sites import DirectFederation, federation_of
from trialweave.analyses import method_module
from trialweave.analyses.cate.small_trials import overall_effect
from trialweave.analyses.cate.survey import take_survey
from trialweave.running import read_plan

NUMBER = {"column": "y", "type": "continuous"}
EVENT = {"column": "y", "type": "binary", "event": 1, "no_event": 0}
VISITS = {"type": "repeated", "columns": {"1": "y1", "2": "y2", "3": "y"}}
TIME = {"column": "y", "type": "survival", "status": "died", "event": 1, "no_event": 0}
TARGET_SHIFT, HORIZON = 0.3, 1.0


def unless(random, chance, values):
    return np.where(random.random(len(values)) < chance, np.nan, values)


# Each gives the outcome's columns, and the outcome that nobody's loss hides.
def prognosis(random, x, arm):
    """Treated people with a high value of a strong predictor leave."""
    y = 2 * x[0] + arm + random.normal(size=len(arm))
    return {"y": unless(random, np.where(arm, expit(1.5 * x[0]), 0.1), y)}, y


def modifier(random, x, arm):
    """In both arms, those leave who would gain most."""
    y = x[1] + arm * (1 + 1.5 * x[0]) + random.normal(size=len(arm))
    return {"y": unless(random, expit(1.2 * x[0] - 1.1), y)}, y


def curved(random, x, arm):
    """Neither the prognosis nor who leaves is linear."""
    y = x[0] ** 2 + x[1] * x[2] + 2 * (x[1] > 0.5) + arm + random.normal(size=len(arm))
    leaving = expit(arm * (0.5 * x[0] ** 2 + 0.9 * (x[1] > 0.5)) - 1.35)
    return {"y": unless(random, leaving, y)}, y


def events(random, x, arm):
    y = 1.0 * (random.random(len(arm)) < expit(1.2 * x[0] - 0.8 + arm * (0.5 * x[1] - 0.5)))
    return {"y": unless(random, expit((2 * arm - 1) * x[0] - 1), y)}, y


def visits(random, x, arm):
    """People leave after a poor visit, the controls most of all."""
    own, stays, columns = x[0] + random.normal(size=len(arm)), np.ones(len(arm), dtype=bool), {}
    for share, name in enumerate(VISITS["columns"].values(), 1):
        y = own - arm * share / 3 + random.normal(0, 0.7, len(arm))
        columns[name] = np.where(stays, y, np.nan)
        stays &= random.random(len(arm)) > expit(0.7 * (2 - arm) * y - 2.1)
    return columns, y


def censored(random, x, arm):
    """Treated people who are frail are censored."""
    hazard = np.exp(0.8 * x[0] + 0.3 * x[1] ** 2 - 0.5 + arm * (0.3 * x[0] - 0.4))
    time = random.weibull(1.4, len(arm)) / hazard
    end = random.exponential(np.exp(0.9 - arm * (0.5 + 0.9 * x[0])))
    return {"y": np.minimum(time, end), "died": 1 * (time <= end)}, np.minimum(time, HORIZON)


DESIGNS = {
    "prognosis": (prognosis, NUMBER, [400] * 3),
    "modifier": (modifier, NUMBER, [400] * 3),
    "curved": (curved, NUMBER, [400] * 3),
    "events": (events, EVENT, [400] * 3),
    "visits": (visits, VISITS, [300] * 2),
    "small-trials": (prognosis, NUMBER, [60] * 8),
    "censored": (censored, TIME, [400] * 3),
}


def truth(design, shift):
    x = np.random.default_rng(0).normal(size=(4, 2_000_000)) + shift * np.eye(4, 1)
    both = [design(np.random.default_rng(1), x, np.full(x.shape[1], arm))[1] for arm in (0, 1)]
    return np.mean(both[1] - both[0])


def people(random, design, n, shift=0.0):
    x, arm = random.normal(size=(4, n)) + shift * np.eye(4, 1), random.integers(0, 2, n)
    covariates = {f"x{place}": values for place, values in enumerate(x)}
    return pd.DataFrame(covariates | {"arm": arm} | design(random, x, arm)[0])


def average(options, plan, federation):
    """All of cate that its overall effect rests on."""
    yield from take_survey(federation)
    return (yield from overall_effect(federation))


def estimates(name, seed, methods, handling):
    design, outcome, sizes = DESIGNS[name]
    random = np.random.default_rng([seed, list(DESIGNS).index(name)])
    frames = {f"t{place}": people(random, design, n) for place, n in enumerate(sizes)}
    shared = {"sites": list(frames), "missing_outcomes": handling}
    shared |= {"horizon": HORIZON, "measure": "rmst"} if outcome is TIME else {}
    frames["other"] = people(random, design, 1000, TARGET_SHIFT)
    own = {"cate": {}, "transport": {"target": "other"}, "fusion": {"observational": "other"}}
    plan = read_plan(
        {
            "seed": seed,
            "treatment": {"column": "arm", "treated": 1, "control": 0},
            "outcome": outcome,
            "covariates": {f"x{place}": {"type": "number"} for place in range(4)},
            "analyses": {each: {"method": each} | shared | own[each] for each in methods},
        }
    )
    sites = federation_of(plan, frames, "standard", methods[0])
    for method in methods:
        analyse = average if method == "cate" else method_module(method).analyse
        federation = DirectFederation(sites.roster, method, sites.studies)
        try:
            next(analyse(plan.analyses[method], plan, federation))
        except StopIteration as stop:
            found = getattr(stop.value, "estimates", {"overall": stop.value})
            found = found.get("overall") or found["doubly_robust"]
            yield found.estimate, found.se, found.lower, found.upper


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("designs", nargs="*", default=list(DESIGNS))
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--methods", nargs="+", default=["cate", "transport", "fusion"])
    parser.add_argument("--ignore", action="store_true")
    given = parser.parse_args()
    handling, seeds = "ignore" if given.ignore else "auto", range(given.runs)
    print("| Design | Method | Bias, SDs | SD | Mean SE | Coverage |\n" + "| --- " * 6 + "|")
    for name in given.designs:
        runs = [list(estimates(name, given.first + s, given.methods, handling)) for s in seeds]
        for method, found in zip(given.methods, np.transpose(runs, (1, 2, 0)), strict=True):
            true = truth(DESIGNS[name][0], TARGET_SHIFT * (method == "transport"))
            (values, errors, lower, upper), sd = found, found[0].std(ddof=1)
            figures = f"{(values.mean() - true) / sd:.2f} | {sd:.3f} | {errors.mean():.3f}"
            covered = np.mean((lower <= true) & (true <= upper))
            print(f"| {name} | {method} | {figures} | {covered:.1%} |", flush=True)


if __name__ == "__main__":
    main()
