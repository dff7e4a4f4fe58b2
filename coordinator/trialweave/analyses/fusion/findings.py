"""From an estimator's fit, and the comparison of the two sources, to the result."""

from itertools import compress
from typing import Any

import numpy as np

from trialweave.analyses.fusion.comparability import observational_site
from trialweave.analyses.fusion.comparison import Compared, confounding_test
from trialweave.analyses.fusion.curves import effect_curves
from trialweave.analyses.fusion.gathering import Gathered
from trialweave.analyses.fusion.result import Fit, Pointwise, Result
from trialweave.analyses.fusion.settings import differences_among_trials
from trialweave.analyses.results import Estimate, TrialResult, grouped, scale_fields
from trialweave_numerics.fusion.sources import Sources
from trialweave_numerics.fusion.sums import Average
from trialweave_protocol.errors import Code
from trialweave_protocol.operations.contrasts import Contrast

LEVEL = 0.05
POOR_OVERLAP = 0.25  # the effective size, as a share of what arms of these sizes could give
FAR = 1.5  # SDs between the sources' means
_UNCOUNTED = "Leaving out trials for their few people may bias the overall effect"
_AVERAGE_ONLY = (
    "Too small beside the largest trial to tell how the effect varies without showing its "
    "patients, so counted in the average effect alone"
)


def fusion_result(gathered: Gathered, compared: Compared, fit: Fit) -> Result:
    sources, roster, spread = gathered.sources, gathered.federation.roster, _spread(compared)
    trials, site = sources.trials, sources.observational
    alone = _average(gathered.average, spread, gathered, list(trials.overviews))
    found = {
        name: TrialResult.of(
            roster.standings[name],
            trials.rows,
            estimates={"overall": _average(each.average, spread, gathered, [name])},
        )
        for name, each in gathered.own.items()
        if each.average and each.average.variance > 0
    }
    count = len(site.rows.covariates if fit.reads_confounders else site.rows.moderators)
    bound = trials.rows.scale.bound
    result = Result(
        method="fusion",
        estimator=gathered.options.estimator,
        measure=trials.rows.scale.measure,
        **scale_fields(gathered.federation, gathered.federation.permit(Contrast, masked=True)),
        n=roster.people(trials.rows, trials.overviews) + site.people,
        sites_used=roster.sites_of([*trials.overviews, sources.name]),
        sites_pooled=roster.sites_of(n for n, each in trials.overviews.items() if not each.large),
        sites_left_out=gathered.left_out,
        warnings=[],
        trials=found,
        fused_average=float(np.clip(fit.means @ fit.effect.coefficients, -bound, bound)),
        trials_alone=alone,
        observational=observational_site(sources),
        borrowed=float(np.clip(fit.borrowed, 0, 1)),
        candidates=fit.candidates,
        accounts=compared.averaged.weights if "bayesian" in fit.candidates else {},
        details=fit.details,
        between_trials_variance=float(compared.between[0]) if len(found) > 1 else None,
        profile_rows=trials.rows.model_copy(
            update={"covariates": dict(list(trials.rows.covariates.items())[:count])}
        ),
        **_effect(gathered, compared, fit, alone),
    )
    result = _with_bias(result, sources, compared)
    return result.model_copy(update={"warnings": _warnings(result, gathered)})


def _spread(compared: Compared) -> float:
    """The effect's variance among people, which adds to that of an average over a sample."""
    return max(float(compared.frame.variances(compared.averaged.mean[:, None])[0]), 0)


def _average(average: Average, spread: float, gathered: Gathered, trials: list[str]) -> Estimate:
    source = gathered.sources.trials
    clusters = sum(max(sum(source.overviews[name].clusters) - 2, 0) for name in trials)
    df = max(clusters, 1) if source.rows.cluster else None
    variance = average.variance + spread / average.people
    return _possible(Estimate.of(average.effect, variance, df), gathered.sources)


def _possible(estimate: Estimate, sources: Sources) -> Estimate:
    """A difference, and its limits, lie within the outcome's range."""
    names, bound = ("estimate", "lower", "upper"), float(sources.trials.rows.scale.bound)
    return estimate.model_copy(
        update={n: min(max(getattr(estimate, n), -bound), bound) for n in names}
    )


def _effect(gathered: Gathered, compared: Compared, fit: Fit, alone: Estimate) -> dict[str, Any]:
    """The result's fields that depend on whether the estimator has intervals."""
    shared, sources = fit.effect, gathered.sources
    if isinstance(shared, Pointwise):
        return {"intervals": False, "estimates": {"overall": alone}, "surface": shared}
    variance = np.square(fit.means @ shared.covariance_root).sum()
    variance += _spread(compared) / gathered.average.people
    # Where trials differ, their own participants' average is not the shared one.
    own = float(compared.pooled_error[0] / compared.evidence.variance)
    overall = Estimate.of(
        (1 - own) * float(fit.means @ shared.coefficients) + own * alone.estimate,
        (1 - own) ** 2 * variance + own * alone.se**2,
        alone.df,
    )
    reference = sources.trials.reference
    return {
        "intervals": True,
        "estimates": {"overall": _possible(overall, sources)},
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
    effect = _possible(Estimate.of(mean, variance), sources)
    site = result.observational.model_copy(update={"effect": effect})
    bias = Estimate.of(mean - trials.average, variance + trials.variance, result.trials_alone.df)
    return result.model_copy(
        update={
            "observational": site,
            "bias": bias,
            "confounding": confounding_test(sources, compared, observed, bias.p),
        }
    )


def _warnings(result: Result, gathered: Gathered) -> list[str]:
    sources, site, estimator, notes = gathered.sources, result.observational, result.estimator, []
    if not result.intervals:
        notes.append(
            f"The {estimator} estimator has no valid interval, so its predictions come with none, "
            "and the overall effect and its interval are from the trials alone."
        )
    if site.difference is None:
        notes.append(
            f"{sources.why_incomparable}, so it tells nothing of the effect. The effect is from "
            "the trials, with its outcome model borrowed to reduce their noise."
        )
    elif overlap := site.overlap:
        people, treated = site.n, site.treated or 0
        if overlap.effective_size < POOR_OVERLAP * 4 * treated * (people - treated) / people:
            notes.append(
                f"The arms of {site.name} overlap poorly: they tell as much as a trial of about "
                f"{overlap.effective_size:,}."
            )
    distant = list(compress(sources.observational.rows.covariates, np.abs(sources.shifts) > FAR))
    if distant and site.difference is not None:
        notes.append(
            f"{site.name} has few people like the trials' in {', '.join(distant)}, so its effect "
            "for them is extrapolated, and a disagreement need not be confounding."
        )
    if result.confounding and result.confounding.p < LEVEL and estimator != "auto":
        notes.append(
            f"{site.name} disagrees with the trials at the 5% level. Unless the "
            f'assumptions of {estimator} allow for that, use estimator = "auto".'
        )
    if (
        unrandomised := round(
            sources.trials.people + result.n_without_outcome - gathered.average.people
        )
    ) > 0:
        notes.append(
            f"About {unrandomised:,} people were in trials or groups that had one arm only. They "
            "tell nothing of the effect, and are left out of every average."
        )
    refused = [name for name, why in result.sites_left_out.items() if why == Code.TOO_SMALL.meaning]
    notes += grouped((name, _UNCOUNTED) for name in refused)
    return notes + grouped((name, _AVERAGE_ONLY) for name in gathered.in_average_only)
