"""Whether the trials have people like the target's, and what to do where they have not."""

from collections.abc import Collection, Mapping

import numpy as np

from trialweave.analyses.steps import Failure
from trialweave.analyses.transport.populations import Comparison
from trialweave.analyses.transport.result import Overlap
from trialweave_protocol.operations.membership import SCORE_EDGES, Histogram, Tally
from trialweave_protocol.variables import Rows
from trialweave_protocol.wire import Floats

# In standard deviations: the usual limit for trusting a regression to close a gap between groups.
MOST_GAP = 0.25
_LARGE_DIFFERENCE = 0.5
_LARGE_RATIO = 1.5  # of standard deviations
_MOST_NAMED = 8


def participation_score(comparison: Comparison, rows: Rows) -> Tally:
    """The log density ratio if terms were independent, with normal measurements."""
    measured = np.isin(np.arange(len(rows.terms)), comparison.measurements())
    zero, one = (
        (value - comparison.in_own_units(np.zeros(len(measured))))
        / comparison.in_own_units(np.ones(len(measured)), centred=False)
        for value in (0, 1)
    )
    parts = []
    for people in (comparison.target, comparison.trials):
        precision = 1 / np.square(np.maximum(people.deviations, 0.1 * comparison.spreads))
        normal = [
            np.log(precision) / 2 - precision * people.means**2 / 2,
            precision * people.means,
            -precision / 2,
        ]
        shares = comparison.in_own_units(people.means).clip(1e-3, 1 - 1e-3)
        slopes = np.log(shares / (1 - shares)) / (one - zero)
        parts.append(
            np.where(measured, normal, [np.log(1 - shares) - slopes * zero, slopes, 0 * one])
        )
    constants, slopes, bends = parts[0] - parts[1]
    return Tally(rows=rows, constant=constants.sum(), slopes=slopes, bends=bends)


def overlap_of(trials: Collection[Histogram], target: Collection[Histogram]) -> Overlap | None:
    counts = [np.sum([each.counts for each in side], axis=0) for side in (trials, target)]
    if not all(map(np.any, counts)):
        return None
    here, there = (each / each.sum() for each in counts)
    return Overlap(
        edges=list(SCORE_EDGES),
        trials=here.tolist(),
        target=there.tolist(),
        outside=there[np.flatnonzero(here)[-1] + 1 :].sum(),
        tipton=np.sqrt(here * there).sum(),
    )


def least_gaps(gaps: Floats) -> Floats:
    """What the best mixture of trials leaves of their standardised gaps, which are the rows."""
    from scipy.optimize import nnls

    # The last equation, heavily weighted, makes the shares add to 1.
    system = np.vstack([gaps.T, np.full(len(gaps), 1e3)])
    return nnls(system, np.append(np.zeros(gaps.shape[1]), 1e3), maxiter=50 * len(gaps))[0] @ gaps


def poor_overlap(comparison: Comparison, symptom: str, left_out: Mapping[str, str]) -> Failure:
    """It names every term that is far off, or else the furthest."""
    terms, gaps = comparison.rows.terms, np.abs(comparison.differences)
    here, there = (comparison.in_own_units(p.means) for p in (comparison.trials, comparison.target))
    narrow, wide = (
        comparison.in_own_units(each, centred=False)
        for each in (comparison.trials.deviations, comparison.target_deviations)
    )
    wider = [term for term in comparison.measurements() if wide[term] > _LARGE_RATIO * narrow[term]]
    order = np.argsort(-gaps, kind="stable").tolist()
    far = [t for t in order if gaps[t] > _LARGE_DIFFERENCE or (narrow[t] == 0 and gaps[t] > 1e-6)]
    faults = [
        f"{terms[term]} ({_figure(here[term])} in the trials, {_figure(there[term])} in the target)"
        for term in far or ([] if wider else order[:3])
    ] + [
        f"{terms[term]} (SD {_figure(narrow[term])} in the trials, {_figure(wide[term])} in the "
        "target)"
        for term in wider
        if term not in far
    ]
    return Failure(
        f"The trials overlap the target too little: {symptom}. They differ most in "
        f"{', '.join(faults[:_MOST_NAMED])}. Restrict the target to people like the trials', with "
        "target = { sites = ..., cohort = ... }, or leave out covariates that do not modify the "
        "effect.",
        left_out,
    )


def _figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"
