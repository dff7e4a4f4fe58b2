"""One learner for all rows, with or without the trial among its covariates.

Where one site holds every trial, the plan's learner runs on the pooled rows there. Across sites no
rows can be pooled, so a learner on public bases stands in, which needs only sums.
"""

import numpy as np

from trialweave.analyses.cate import hierarchical
from trialweave.analyses.cate.local_models import fit_locally
from trialweave.analyses.cate.result import CateTrial, Result
from trialweave.analyses.cate.survey import Survey, take_survey
from trialweave.analyses.federation import Federation
from trialweave.analyses.results import Estimate, alterations, difference_measure
from trialweave.analyses.steps import Steps, ask, together
from trialweave_numerics.hierarchical.apart import Effect
from trialweave_numerics.hierarchical.assembly import portable, unseen_shared
from trialweave_numerics.hierarchical.averaging import average_models
from trialweave_numerics.hierarchical.dictionary import Dictionary, interleave, varying_terms
from trialweave_numerics.hierarchical.screening import dispersion
from trialweave_numerics.hierarchical.surface import condense
from trialweave_numerics.meta_analysis import pool
from trialweave_protocol.bases import Basis
from trialweave_protocol.models import PortableModel
from trialweave_protocol.operations.learn import FitPooled
from trialweave_protocol.operations.surfaces import Propose, Question
from trialweave_protocol.plan.cate import Cate
from trialweave_protocol.variables import Rows
from trialweave_protocol.wire import Floats

STEPS = 1200


def aggregate(options: Cate, rows: Rows, federation: Federation) -> Steps[Result]:
    present = federation.taking_part(rows, options.trial_sites)[0]
    if len(federation.sites_of(present)) == 1:
        result = yield from _at_one_site(options, rows, federation)
        return result.but(pooled="rows")
    if options.aggregation == "trial-indicator":
        # A basis learner with the trial's own terms beside the shared ones is the default one.
        result = yield from hierarchical.aggregate(options, rows, federation)
    else:
        result = yield from _one_surface(
            options, (yield from take_survey(options, rows, federation))
        )
    unused = (
        f'learner = "{options.learner}" needs all the trials at one site, so a learner on public '
        "bases ran instead"
    )
    warnings = [unused] * (options.learner != "auto") + result.warnings
    return result.but(pooled="sums", learner="basis", warnings=warnings)


def _at_one_site(options: Cate, rows: Rows, federation: Federation) -> Steps[Result]:
    indicator = options.aggregation == "trial-indicator"
    request = FitPooled(rows=rows, learner=options.learner, indicator=indicator)
    (own, _), survey = yield from together(
        fit_locally(options, rows, federation, request), take_survey(options, rows, federation)
    )
    if indicator:
        from trialweave_numerics.reference_ensembles import ModelTable

        # These models share their errors, so they cannot be meta-analysed as independent ones.
        table = ModelTable(own.new_setting, survey.reference.rows, rows.levels)
        return own.but(new_setting=[table.for_new_setting(table.effects.mean(axis=1))])
    effects, variances = own.trial_averages()
    between = pool(effects, variances, "dl").tau2 if len(effects) else 0.0
    shared = own.new_setting[0]
    model = _widened(shared, between)
    return own.but(models=dict.fromkeys(own.models, model), new_setting=[model], shared=shared)


def _one_surface(options: Cate, survey: Survey) -> Steps[Result]:
    trials, vocabulary = survey.trials, survey.trials.vocabulary
    request = Propose(rows=trials.rows, axes=survey.axes, runners_up=trials.pool is None)
    proposals = yield from ask(dict.fromkeys(survey.participants, request))
    proposed = interleave([answer.effect.terms for answer in proposals.given.values()])
    wanted = interleave([proposed, vocabulary.singles], [(), *vocabulary.lines])
    dictionary = Dictionary.of(vocabulary, wanted, survey.room)
    basis = Basis(terms=tuple(dictionary.asked))
    pooled = yield from trials.regress(Question(target="effect", basis=basis))

    moments, random = pooled.moments.combined(dictionary.weights), np.random.default_rng(0)
    fit = average_models(
        vocabulary, dictionary.candidates, moments, dictionary.variances, STEPS, random
    )
    posterior = condense(fit)
    effect = Effect(posterior.terms, posterior.mean, posterior.covariance)
    shared = portable(vocabulary, effect, 0.0, None)
    spreads = varying_terms(vocabulary, fit, pooled.scatters)
    slopes = survey.reference.variances(list(spreads)) @ np.square(list(spreads.values()))
    sums = pooled.averages
    unseen = unseen_shared(vocabulary, posterior) * sums.noise / sums.contrast_squares
    model = _widened(shared, _between_trials(pooled.scatters[:, 0]) + float(slopes) + unseen)
    alone = {name: people for name, people in survey.participants.items() if name in pooled.trials}
    reasons = survey.left_out | proposals.reasons
    sites_of = trials.federation.sites_of
    return Result(
        method=options.method,
        aggregation=options.aggregation,
        measure=difference_measure(trials.rows),
        n=max(round(sums.people), sum(people.n for people in alone.values())),
        sites_used=sites_of(pooled.trials),
        sites_pooled=sites_of(set(pooled.trials) - alone.keys()),
        sites_left_out={t: why for t, why in reasons.items() if t not in pooled.trials},
        warnings=alterations(alone),
        estimates={
            "overall": Estimate.of(sums.effect / sums.people, sums.variance / sums.people**2)
        },
        trials={name: CateTrial.of(people) for name, people in alone.items()},
        models=dict.fromkeys(pooled.trials, model),
        new_setting=[model],
        new_setting_df=len(pooled.trials) - 2,
        shared=shared,
    )


def _between_trials(scatter: Floats) -> float:
    """DerSimonian and Laird's variance of the trials' average effects, from their scatter."""
    statistic, freedom = dispersion(scatter)
    _, information, _, squared_information, _ = scatter
    if statistic <= freedom or not freedom:
        return 0.0
    return float((statistic - freedom) / (information - squared_information / information))


def _widened(model: PortableModel, between_trials: float) -> PortableModel:
    """The model ignores that trials differ, but its intervals need not."""
    variance = model.approximation_variance + between_trials
    return model.model_copy(update={"approximation_variance": variance})
