"""Whether the default CATE's cross-validated calibration is honest, on synthetic trials.

    python benchmarks/cate_calibration.py [--runs 20] [--only NAME ...]

The truth is how well each fold's model is really calibrated, given the design's own effects.
"""

import argparse
import time
from typing import Any
from unittest.mock import patch

import numpy as np
import pandas as pd

from direct_sites import DirectFederation, analysed
from rule_designs import NUMBERS, Design
from trialweave.analyses.cate import hierarchical
from trialweave.analyses.cate.validation import EXTREMES
from trialweave_numerics.hierarchical.cross_validation import cross_validate, quarters

DESIGNS = {
    "constant, 1 × 1,000": Design(lambda d: np.full(len(d), 0.2), (1000,)),
    "constant, 5 × 400": Design(lambda d: np.full(len(d), 0.2), (400,) * 5),
    "constant, binary, 20 × 150": Design(lambda d: np.full(len(d), 0.05), (150,) * 20, binary=True),
    "line, 5 × 400": Design(lambda d: 0.2 + 0.25 * d.score, (400,) * 5),
    "chequered, 5 × 400": Design(
        lambda d: np.where((d.age > 62) == (d.weight > 78), 0.5, -0.2), (400,) * 5
    ),
    "step, binary, 4 × 600": Design(
        lambda d: np.where(d.age > 58, 0.15, -0.1), (600,) * 4, binary=True
    ),
}


def _no_answers(*_: Any) -> Any:
    """The trials' deviations are not checked, and cannot be asked for here."""
    yield from ()
    return {}


def one_run(design: Design, seed: int) -> dict[str, float]:
    row: dict[str, float] = {}

    def judged(figures: Any, crowd: Any, information: Any, fit: Any) -> Any:
        fits, start = [], time.process_time()
        found = cross_validate(
            figures, crowd, information, lambda each: fits.append(fit(each)) or fits[-1]
        )
        row["Its seconds"] = time.process_time() - start
        people = pd.DataFrame(crowd.heights.covariates[:, : len(NUMBERS)], columns=NUMBERS)
        true = np.asarray(design.benefit(people)) * (-1 if design.binary else 1)
        true, *fits = crowd.centred(np.column_stack([true, *fits]), crowd.people).T
        slope = np.sum(fits * true * crowd.people) / np.sum(np.square(fits) * crowd.people)
        ends = np.mean([quarters(each, crowd.people) @ EXTREMES for each in fits], axis=0)
        gap = len(EXTREMES) * np.average(ends * true, weights=crowd.people)
        assert found
        observed, margin = (
            found.observed @ EXTREMES,
            (EXTREMES @ found.covariance @ EXTREMES) ** 0.5,
        )
        row["Confirmed"] = observed > 1.96 * margin
        row["Difference covers"] = abs(observed - gap) < 1.96 * margin
        row["Its mean error, SEs"] = (observed - gap) / margin
        row["Slope covers"] = abs(found.slope - slope) < 1.96 * found.slope_variance**0.5
        return found

    plan, start = design.plan(seed) | {"analyses": {"c": {"method": "cate"}}}, time.process_time()
    with (
        patch.object(hierarchical, "cross_validate", judged),
        patch.object(DirectFederation, "steer_each", _no_answers),
    ):
        found = analysed(plan, design.trials(np.random.default_rng(seed)))["c"].diagnostics
    row["By the simple ranking"] = found.by_predicted_effect.difference.lower > 0
    return row | {"All seconds": time.process_time() - start}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    parser.add_argument("--only", nargs="+")
    given = parser.parse_args()
    for name in given.only or DESIGNS:
        runs = pd.DataFrame(one_run(DESIGNS[name], 100 + seed) for seed in range(given.runs))
        print(name, runs.mean().round(2).to_dict(), flush=True)


if __name__ == "__main__":
    main()
