"""From an estimator's fit, and the comparison of the two sources, to the result."""

from itertools import compress
from typing import Any

import numpy as np

from trialweave.analyses.fusion.comparison import Compared, confounding_test
from trialweave.analyses.fusion.curves import effect_curves
from trialweave.analyses.fusion.result import Fit, ObservationalSite, Pointwise, Result
from trialweave.analyses.fusion.settings import differences_among_trials
from trialweave.analyses.fusion.sources import Sources, why_incomparable
from trialweave.analyses.results import (
    Estimate,
    TrialResult,
    alterations,
    difference_measure,
    grouped,
)
from trialweave_numerics.hierarchical.moments import Averages
from trialweave_protocol.errors import Code

LEVEL = 0.05
POOR_OVERLAP = 0.25  # the effective size, as a share of what arms of these sizes could give
FAR = 1.5  # SDs between the sources' means
_UNCOUNTED = "Leaving out trials for few people or events may bias the overall effect"


def fusion_result(sources: Sources, compared: Compared, fit: Fit) -> Result:
    trials, site, sums = sources.trials, sources.observational, compared.sums
    total, spread = sums.total.averages, _spread(compared)
    alone = _average(total, spread)
    heard = [*sums.alone, *trials.members]
    left_out = {t: why for t, why in (trials.left_out | sums.refused).items() if t not in heard}
    found = {
        name: TrialResult.of(
            people,
            estimates={"overall": _average(sums.alone[name].averages, spread)}
            if name in sums.alone
            else {},
        )
        for name, people in trials.participants.items()
        if name in heard
    }
    count = len(site.rows.covariates if fit.reads_confounders else site.rows.moderators)
    result = Result(
        method="fusion",
        estimator=sources.options.estimator,
        measure=difference_measure(trials.rows),
        n=round(total.people) + site.participants.n,
        sites_used=trials.federation.sites_of([*heard, site.name]),
        sites_pooled=trials.federation.sites_of(trials.members),
        sites_left_out=left_out,
        warnings=[],
        trials=found,
        fused_average=float(fit.means @ fit.effect.coefficients),
        trials_alone=alone,
        observational=ObservationalSite(
            name=site.name,
            n=site.participants.n,
            treated=site.participants.treated,
            overlap=site.models.overlap,
            balance=site.models.balance,
            difference=site.models.difference,
        ),
        borrowed=float(np.clip(fit.borrowed, 0, 1)),
        candidates=fit.candidates,
        accounts=compared.averaged.weights if "bayesian" in fit.candidates else {},
        details=fit.details,
        between_trials_variance=float(compared.between[0]) if len(heard) > 1 else None,
        profile_rows=trials.rows.model_copy(
            update={"covariates": dict(list(trials.rows.covariates.items())[:count])}
        ),
        **_effect(sources, compared, fit, alone),
    )
    result = _with_bias(result, sources, compared)
    return result.model_copy(update={"warnings": _warnings(result, sources)})


def _spread(compared: Compared) -> float:
    """The effect's variance among people, which adds to that of an average over a sample."""
    return max(float(compared.frame.variances(compared.averaged.mean[:, None])[0]), 0)


def _average(sums: Averages, spread: float) -> Estimate:
    people = sums.people
    return Estimate.of(sums.effect / people, sums.variance / people**2 + spread / people)


def _effect(sources: Sources, compared: Compared, fit: Fit, alone: Estimate) -> dict[str, Any]:
    """The result's fields that depend on whether the estimator has intervals."""
    shared = fit.effect
    if isinstance(shared, Pointwise):
        return {"intervals": False, "estimates": {"overall": alone}, "surface": shared}
    variance = np.square(fit.means @ shared.covariance_root).sum()
    variance += _spread(compared) / compared.sums.total.averages.people
    # Where trials differ, their own participants' average is not the shared one.
    own = float(compared.pooled_error[0] / compared.evidence.variance)
    overall = Estimate.of(
        (1 - own) * float(fit.means @ shared.coefficients) + own * alone.estimate,
        (1 - own) ** 2 * variance + own * alone.se**2,
    )
    reference = sources.trials.reference
    return {
        "intervals": True,
        "estimates": {"overall": overall},
        "model": shared,
        "differences": differences_among_trials(shared, fit.means, compared, reference),
        "curves": effect_curves(sources, shared, fit.means),
    }


def _with_bias(result: Result, sources: Sources, compared: Compared) -> Result:
    observed, trials = compared.observed, compared.evidence
    if observed is None:
        return result
    # Slopes too faint for the site to find count as far as the trials' people lie elsewhere.
    unseen = sources.difference.approximation_variance * np.square(sources.shifts).sum()
    mean = float(trials.means @ observed.mean)
    variance = float(np.square(trials.means @ observed.root).sum() + unseen)
    site = result.observational.model_copy(update={"effect": Estimate.of(mean, variance)})
    bias = Estimate.of(mean - trials.average, variance + trials.variance)
    return result.model_copy(
        update={
            "observational": site,
            "bias": bias,
            "confounding": confounding_test(sources, compared, observed, bias.p),
        }
    )


def _warnings(result: Result, sources: Sources) -> list[str]:
    site, estimator, notes = sources.observational, result.estimator, []
    if not result.intervals:
        notes.append(
            f"The {estimator} estimator has no valid interval, so its predictions come with none, "
            "and the overall effect and its interval are from the trials alone."
        )
    if site.models.difference is None:
        notes.append(
            f"{why_incomparable(site)}, so it tells nothing of the effect. The effect is from the "
            "trials, with its outcome model borrowed to reduce their noise."
        )
    elif overlap := site.models.overlap:
        people, treated = site.participants.n, site.participants.treated or 0
        if overlap.effective_size < POOR_OVERLAP * 4 * treated * (people - treated) / people:
            notes.append(
                f"The arms of {site.name} overlap poorly: they tell as much as a trial of about "
                f"{overlap.effective_size:,}."
            )
    distant = list(compress(site.rows.covariates, np.abs(sources.shifts) > FAR))
    if distant and site.models.difference is not None:
        notes.append(
            f"{site.name} has few people like the trials' in {', '.join(distant)}, so its effect "
            "for them is extrapolated, and a disagreement need not be confounding."
        )
    if result.confounding and result.confounding.p < LEVEL and estimator != "auto":
        notes.append(
            f"{site.name} disagrees with the trials at the 5% level. Unless the "
            f'assumptions of {estimator} allow for that, use estimator = "auto".'
        )
    refused = [name for name, why in result.sites_left_out.items() if why == Code.TOO_SMALL.meaning]
    notes += grouped((name, _UNCOUNTED) for name in refused)
    return notes + alterations(sources.trials.participants | {site.name: site.participants})
