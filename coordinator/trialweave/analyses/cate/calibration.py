"""The hierarchical learner's own calibration, within trials and between them."""

from contextlib import suppress

import numpy as np

from trialweave.analyses.cate.findings import Calibration, Group, Groups
from trialweave.analyses.cate.hierarchical_result import Findings
from trialweave.analyses.cate.result import Result
from trialweave.analyses.cate.validation import EXTREMES, VAGUEST_SLOPE, left_out
from trialweave.analyses.results import Estimate


def calibration_of(findings: Findings, result: Result) -> Calibration:
    assert result.shared
    # The shape comes from comparisons within trials, so no trial's average has a part in it.
    means = {
        name: float(result.shared.effect(trial.heights.covariates).mean())
        for name, trial in findings.opening.trials.items()
    }
    trials, found = left_out(result, means), None
    # A check that fails must not take the estimates with it.
    with suppress(ArithmeticError, np.linalg.LinAlgError):
        found = findings.cross_validate()
    if found is None or not (variance := float(EXTREMES @ found.covariance @ EXTREMES)) > 0:
        return Calibration(trials=trials)
    overall = result.estimates["overall"]
    quarters = [
        Group(
            predicted=overall.estimate + predicted,
            effect=Estimate.of(overall.estimate + observed, overall.se**2 + own),
        )
        for predicted, observed, own in zip(
            found.predicted, found.observed, np.diag(found.covariance), strict=True
        )
    ]
    difference = Estimate.of(float(EXTREMES @ found.observed), variance)
    slope = Estimate.of(found.slope, found.slope_variance)
    return Calibration(
        slope=slope if slope.se < VAGUEST_SLOPE else None,
        quarters=Groups(
            groups=quarters, difference=difference, n=result.n, trials=len(result.models)
        ),
        trials=trials,
    )
