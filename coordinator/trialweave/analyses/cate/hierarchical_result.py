"""The hierarchical learner's findings, as portable models and a result."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.special import chdtrc

from trialweave.analyses.cate.pooled_regressions import Pooled, Trials
from trialweave.analyses.cate.result import CateTrial, Heterogeneity, Result
from trialweave.analyses.results import Estimate, alterations, difference_measure, grouped
from trialweave_numerics.hierarchical.apart import Effect
from trialweave_numerics.hierarchical.assembly import Effects, portable, unseen_coefficients
from trialweave_numerics.hierarchical.moments import Averages
from trialweave_numerics.hierarchical.screening import dispersion
from trialweave_numerics.hierarchical.surface import Surface
from trialweave_numerics.hierarchical.vocabulary import Vocabulary, covariates_of
from trialweave_protocol.bases import Combination
from trialweave_protocol.errors import Code
from trialweave_protocol.models import PortableModel
from trialweave_protocol.operations.base import Participants
from trialweave_protocol.operations.surfaces import Deviation
from trialweave_protocol.plan.cate import Cate

FEWEST_FOR_PREDICTION = 3


@dataclass(frozen=True)
class Findings:
    vocabulary: Vocabulary
    surface: Surface
    effects: Effects
    log_odds: Combination | None  # for a binary outcome, whose effects are relative to them
    risk_scale: float  # the mean of that factor
    pooled: Pooled
    deviations: Mapping[str, Deviation]
    moderation_p: float | None


def hierarchical_result(
    options: Cate,
    trials: Trials,
    participants: Mapping[str, Participants],
    reasons: Mapping[str, str],
    findings: Findings,
) -> Result:
    """`reasons` says why a trial gave no answer of its own."""
    effects, pooled = findings.effects, findings.pooled
    own = {name: Averages(*each.regression.averages) for name, each in findings.deviations.items()}
    used = sorted({*pooled.trials, *own})
    silent = [name for name in used if name not in own]
    # The anchor leaves a few people out of the masked sums, but not out of its own answers.
    averages = pooled.averages if silent else Averages(*np.sum(list(own.values()), axis=0))
    overall = _overall(averages)
    unseen = unseen_coefficients(findings.vocabulary, findings.surface, effects, len(used))
    # Clipping long tails makes the fit precise, but some of the effect may have been in them.
    clipped, doubt = (
        averages.clipped_effect / averages.people,
        averages.clipped_variance / averages.people**2,
    )
    restored = clipped * (1 - 4 * doubt / clipped**2) if clipped**2 > 4 * doubt else 0.0
    allowance = unseen * averages.noise / averages.contrast_squares + (clipped - restored) ** 2
    allowance += findings.surface.lost_variance * findings.risk_scale**2

    def model(effect: Effect, shift: float = 0.0) -> PortableModel:
        log_odds, mean = findings.log_odds, effect.mean.copy()
        mean[0] += restored
        if log_odds:
            coefficients = (log_odds.coefficients[0] + shift, *log_odds.coefficients[1:])
            log_odds = log_odds.model_copy(update={"coefficients": coefficients})
        return portable(findings.vocabulary, effect._replace(mean=mean), allowance, log_odds)

    new_setting = model(effects.new_setting)
    notes = [
        (name, f"{_cause(reasons.get(name))}, so given the effect in a new setting")
        for name in silent
    ]
    named = {name: people for name, people in participants.items() if name in used}
    return Result(
        method=options.method,
        aggregation=options.aggregation,
        measure=difference_measure(trials.rows),
        n=max(round(averages.people), sum(people.n for people in named.values())),
        sites_used=trials.federation.sites_of(used),
        sites_pooled=trials.federation.sites_of(silent),
        sites_left_out={name: reason for name, reason in reasons.items() if name not in used},
        warnings=grouped(notes) + alterations(named),
        estimates={"overall": overall},
        trials={
            name: CateTrial.of(
                people,
                estimates={"overall": _overall(own[name])}
                if name in own and own[name].variance
                else {},
                unusual=effects.unusual.get(name),
            )
            for name, people in named.items()
        },
        models={
            name: model(effects.sites[name], findings.deviations[name].risk_shift)
            if name in own
            else new_setting
            for name in used
        },
        new_setting=[new_setting],
        # The spread among few trials has a long-tailed posterior, for which a t quantile allows.
        new_setting_df=len(used) if len(used) >= FEWEST_FOR_PREDICTION else 0,
        shared=model(effects.shared),
        heterogeneity=_heterogeneity(findings, list(trials.rows.covariates)),
    )


def _cause(reason: str | None) -> str:
    if reason in (None, Code.TOO_SMALL.meaning):
        return "Too small to release a deviation"
    return f"Released no deviation ({reason})"


def _overall(averages: Averages) -> Estimate:
    return Estimate.of(averages.effect / averages.people, averages.variance / averages.people**2)


def _heterogeneity(findings: Findings, names: list[str]) -> Heterogeneity:
    statistic, freedom = (float(each[0]) for each in dispersion(findings.pooled.scatters))
    posterior = findings.surface.posterior
    expected = dict.fromkeys(names, 0.0)
    for term, inclusion in zip(posterior.terms, posterior.inclusion, strict=True):
        for covariate in covariates_of(term):
            expected[names[covariate]] += inclusion
    return Heterogeneity(
        p=findings.moderation_p,
        between_trials_p=chdtrc(freedom, statistic) if freedom else None,
        terms_per_covariate={name: round(count, 2) for name, count in expected.items()},
    )
