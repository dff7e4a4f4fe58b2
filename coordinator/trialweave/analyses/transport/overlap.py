"""Whether the trials have people like the target's, and what to do where they have not."""

from collections.abc import Mapping

import numpy as np

from trialweave.analyses.federation import Summed
from trialweave.analyses.steps import Failure
from trialweave.analyses.transport.result import Overlap
from trialweave.analyses.transport.transported_effects import Carried
from trialweave_numerics.transport import tilting
from trialweave_numerics.transport.heterogeneity import MOST_GAP
from trialweave_numerics.transport.populations import Comparison
from trialweave_protocol.operations.membership import SCORE_EDGES
from trialweave_protocol.wire import Floats

_LEAST_EFFECTIVE_SIZE = 10
_MOST_OUTSIDE = 0.5  # the share of the target that may lie beyond the trials' people
_MOST_FITTED_GAP = 1.0  # only entropy weights set out to match the means
_LARGE_DIFFERENCE = 0.5
_LARGE_RATIO = 1.5  # of standard deviations
_MOST_NAMED = 8
_NOTABLE_SHARE = 0.02  # of the target
_PLAINLY = 15  # people, of whom neither chance nor noise would leave a tenth


def overlap_of(trials: Summed, target: Summed) -> Overlap | None:
    here, there = (_evident(each) for each in (trials, target))
    if not (here.any() and there.any()):
        return None
    here, there = here / here.sum(), there / there.sum()
    return Overlap(
        edges=list(SCORE_EDGES),
        trials=here.tolist(),
        target=there.tolist(),
        outside=there[np.flatnonzero(here)[-1] + 1 :].sum(),
        tipton=np.sqrt(here * there).sum(),
    )


def _evident(tally: Summed) -> Floats:
    """Without the bands at either end that noise alone could have filled."""
    sure = tally.values > 2.5 * tally.noise
    between = np.logical_or.accumulate(sure) & np.logical_or.accumulate(sure[::-1])[::-1]
    return tally.values.clip(0) * between


def require_overlap(carried: Carried, overlap: Overlap | None, left_out: Mapping[str, str]) -> None:
    setting, size = carried.setting, carried.effective_size
    comparison, gaps, logistic = setting.comparison, carried.gaps, setting.recipe.logistic
    # Chance alone gives a rare level a share in the target that the trials lack.
    gaps = gaps - setting.rare * 3 * np.sqrt(1 / setting.people[0] + 1 / setting.people[1])
    near = setting.recipe.tuned and np.abs(comparison.differences).max() < _MOST_FITTED_GAP
    if level := _one_armed(carried):
        raise Failure(
            f"Nearly everyone in the trials with {level} is in one arm, so the trials tell nothing "
            "of the effect in that part of the target. Leave it out, with "
            "target = { sites = ..., cohort = ... }.",
            left_out,
        )
    if overlap and overlap.outside > _MOST_OUTSIDE:
        symptom = f"{overlap.outside:.0%} of it lie beyond their people"
    elif gaps.max() > (_MOST_FITTED_GAP if logistic or near else MOST_GAP):
        symptom = f"no weights bring them near it in {comparison.rows.terms[int(gaps.argmax())]}"
    elif logistic and not (setting.guarded or tilting.final(setting).settled):
        symptom = "the covariates tell some of the two populations apart for certain"
    elif size < min(_LEAST_EFFECTIVE_SIZE, carried.n / 2):
        symptom = f"weighted to it, their {carried.n:,} people count as {size}"
    else:
        return
    raise _poor_overlap(comparison, symptom, left_out)


def _one_armed(carried: Carried) -> str | None:
    """A level that the target and one arm plainly have, and that the other arm all but lacks."""
    rows, sizes = carried.request.rows, carried.effective_arms
    for name, covariate in rows.covariates.items():
        own = np.isin(rows.terms, rows.terms_of([name])) & ~carried.setting.fixed
        if covariate.levels and own.any():
            shares = np.vstack([carried.arm_means, carried.target_means])[:, own]
            shares = np.column_stack([1 - shares.sum(axis=1), shares])
            expected = np.minimum(shares[[1, 0]], shares[2])
            lacking = (shares[:2] < expected / 10) & (expected * sizes[:, None] > _PLAINLY)
            for level in np.flatnonzero(lacking.any(axis=0) & (shares[2] > _NOTABLE_SHARE)):
                return f"{name}[{covariate.level_names[level]}]"
    return None


def _poor_overlap(comparison: Comparison, symptom: str, left_out: Mapping[str, str]) -> Failure:
    """It names every term that is far off, or else the furthest."""
    terms, gaps = comparison.rows.terms, np.abs(comparison.differences)
    here, there = (comparison.in_own_units(p.means) for p in (comparison.trials, comparison.target))
    narrow, wide = (
        comparison.in_own_units(each, centred=False)
        for each in (comparison.trials.deviations, comparison.target_deviations)
    )
    wider = np.flatnonzero(comparison.measured & (wide > _LARGE_RATIO * narrow)).tolist()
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
