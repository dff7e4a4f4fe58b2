"""The hierarchical learner's findings, as portable models and a result."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from trialweave.analyses.cate.opening import Opening
from trialweave.analyses.cate.result import CateTrial, Heterogeneity, Result
from trialweave.analyses.cate.small_trials import differ_p, freedom
from trialweave.analyses.cate.survey import Survey
from trialweave.analyses.federation import Federation
from trialweave.analyses.results import Estimate, grouped
from trialweave.analyses.risks import CHANCES, Prognosis
from trialweave_numerics.hierarchical.assembly import Effects, portable
from trialweave_numerics.hierarchical.cross_validation import CrossValidated
from trialweave_numerics.hierarchical.moderation import untested_covariates
from trialweave_numerics.hierarchical.outlying_trials import Effect
from trialweave_numerics.hierarchical.surface import Surface
from trialweave_numerics.hierarchical.working_model import Crowd, Function, Model
from trialweave_numerics.terms.library import covariates_of
from trialweave_numerics.terms.screening import dispersion
from trialweave_protocol.bases import Combination
from trialweave_protocol.errors import Code
from trialweave_protocol.models import PortableModel
from trialweave_protocol.operations.average import SumAverage
from trialweave_protocol.plan.cate import Cate
from trialweave_protocol.wire import Floats

FEWEST_FOR_PREDICTION = 3
SCALED_SHARE = 0.75


@dataclass(frozen=True)
class Findings:
    opening: Opening
    crowd: Crowd
    shared: Model
    surface: Surface
    effects: Effects
    scatters: Floats  # of the effect's terms among trials, the intercept first
    missed: float  # the mean square of what the sparse surface may lack
    cross_validate: Callable[[], CrossValidated | None]


def hierarchical_result(
    options: Cate, survey: Survey, federation: Federation, findings: Findings
) -> Result:
    opening, effects, roster = findings.opening, findings.effects, federation.roster
    counted = list(roster.answering(federation.permit(SumAverage)))
    relative = float(np.mean(findings.crowd.relative**2))
    allowance = findings.missed + findings.surface.lost_variance * relative
    # Where effects are multiples of the risk scale, so is most of what a fit of them lacks.
    scaled = SCALED_SHARE * findings.crowd.family.relative
    allowances = (1 - scaled) * allowance, scaled * allowance / relative

    def model(effect: Effect, gap: Function | None = None) -> PortableModel:
        log_odds = None
        if findings.crowd.family.relative:
            terms, values = (
                Function([()], np.zeros(1)).plus(findings.shared.prognosis).plus(gap or Function())
            )
            log_odds = Combination(terms=tuple(terms), coefficients=tuple(values.tolist()))
        return portable(survey.library, effect, allowances, log_odds)

    def own(name: str) -> CateTrial:
        trial, estimates = opening.trials[name], {}
        df = freedom(survey.overviews[name]) if survey.rows.cluster else None
        if trial.own and (variance := trial.own.average.covariance.item()) > 0:
            estimates["overall"] = Estimate.of(trial.own.average.values.item(), variance, df)
        standing, unusual = roster.standings[name], effects.unusual.get(name)
        return CateTrial.of(standing, survey.rows, estimates=estimates, unusual=unusual)

    new_setting = model(effects.new_setting)
    silent = [name for name in counted if name not in effects.sites]
    small = {name: Code.TOO_SMALL.meaning for name in survey.overviews if name not in counted}
    return Result(
        method=options.method,
        aggregation=options.aggregation,
        measure=survey.rows.scale.measure,
        n=roster.people(survey.rows, counted),
        sites_used=roster.sites_of(counted),
        sites_pooled=roster.sites_of(silent),
        sites_left_out=survey.absent | small,
        warnings=_untested(survey, opening) + _silent(silent, opening),
        estimates={"overall": opening.overall},
        trials={name: own(name) for name in opening.trials},
        models={
            name: model(effects.sites[name], opening.trials[name].gap.prognosis)
            if name in effects.sites
            else new_setting
            for name in counted
        },
        new_setting=[new_setting],
        # The spread among few trials has a long-tailed posterior, for which a t quantile allows.
        new_setting_df=len(counted) if len(counted) >= FEWEST_FOR_PREDICTION else 0,
        shared=model(effects.shared),
        without_own_model=silent,
        **(_prognoses(findings) if survey.rows.scale.measure in CHANCES else {}),
        heterogeneity=_heterogeneity(findings, survey),
    )


def _prognoses(findings: Findings) -> dict[str, Any]:
    crowd = findings.crowd

    def of(gap: Function, chance: Floats) -> Prognosis:
        terms, values = Function([()], np.zeros(1)).plus(findings.shared.prognosis).plus(gap)
        mean = Combination(terms=tuple(terms), coefficients=tuple(values.tolist()))
        return Prognosis(mean=mean, logistic=crowd.bounded, treated_share=chance.mean())

    trials = {name: findings.opening.trials[name] for name in findings.effects.sites}
    return {
        "prognoses": {name: of(each.gap.prognosis, each.chance) for name, each in trials.items()},
        "average_prognosis": of(crowd.mean_gap(False), crowd.chance),
    }


def _untested(survey: Survey, opening: Opening) -> list[str]:
    names, tested = list(survey.rows.covariates), opening.moderation.tested
    if missed := [names[place] for place in untested_covariates(survey.library, tested)]:
        return [
            f"The test of whether the effect varies has room for {len(tested)} terms, taken in "
            f"the plan's order, so it misses all or some levels of: {', '.join(missed)}"
        ]
    return []


def _silent(names: list[str], opening: Opening) -> list[str]:
    def cause(name: str) -> str:
        reason = opening.refused.get(name, Code.TOO_SMALL.meaning)
        if reason == Code.TOO_SMALL.meaning:
            return "Too few people in an arm for an estimate of their own"
        return f"No estimate of their own ({reason})"

    outcome = "so they count in the overall results and are shown the estimate for a new setting"
    return grouped((name, f"{cause(name)}, {outcome}") for name in names)


def _heterogeneity(findings: Findings, survey: Survey) -> Heterogeneity:
    overviews = [survey.overviews[name] for name in findings.opening.trials]
    statistic, df = (float(each[0]) for each in dispersion(findings.scatters))
    posterior, names = findings.surface.posterior, list(survey.rows.covariates)
    expected = dict.fromkeys(names, 0.0)
    for term, inclusion in zip(posterior.terms, posterior.inclusion, strict=True):
        for covariate in covariates_of(term):
            expected[names[covariate]] += inclusion
    return Heterogeneity(
        p=findings.opening.moderation.p(survey.library),
        between_trials_p=differ_p(statistic, df, overviews) if df else None,
        terms_per_covariate={name: round(count, 2) for name, count in expected.items()},
    )
