"""Meta-analysis of linear effects: each trial's slopes are drawn about common ones, by REML."""

from collections.abc import Sequence

import numpy as np

from trialweave.analyses.cate.local_models import result_of
from trialweave.analyses.cate.pooled_regressions import moments_of, site_answer
from trialweave.analyses.cate.result import Result
from trialweave.analyses.cate.survey import Survey, take_survey
from trialweave.analyses.federation import Federation
from trialweave.analyses.results import nobody_left
from trialweave.analyses.steps import Steps, ask
from trialweave_numerics.hierarchical.apart import UNSEEN
from trialweave_numerics.hierarchical.averaging import average_models
from trialweave_numerics.hierarchical.moments import Averages
from trialweave_numerics.likelihoods import pseudo_inverse, repeatable_root
from trialweave_numerics.mixed_models import Block, fit_mixed
from trialweave_protocol.bases import Basis, Term
from trialweave_protocol.models import PortableModel
from trialweave_protocol.operations.learn import LocalEffect
from trialweave_protocol.operations.surfaces import Adjustment, Deviate, Deviation
from trialweave_protocol.plan.cate import Cate
from trialweave_protocol.variables import Rows
from trialweave_protocol.wire import Floats

MISFIT_STEPS = 120
MOST_RANDOM_TERMS = 25  # later slopes are common to all trials, which bounds the cost of REML


def aggregate(options: Cate, rows: Rows, federation: Federation) -> Steps[Result]:
    survey = yield from take_survey(options, rows, federation)
    lines = survey.reference.spanning([(), *survey.trials.vocabulary.lines], survey.room)
    basis, identity = Basis(terms=tuple(lines)), np.eye(len(lines))
    request = Deviate(
        rows=rows, axes=survey.axes, adjustment=Adjustment(), basis=basis, loadings=identity
    )
    answers = yield from ask(dict.fromkeys(survey.participants, request))
    left_out = survey.left_out | answers.reasons
    if not answers.given:
        raise nobody_left(left_out)

    rng = np.random.default_rng(0)
    parts = {
        name: (_linear_part(answer, identity), _misfit(survey, lines, answer, rng))
        for name, answer in answers.given.items()
    }
    fit = fit_mixed([block for block, _ in parts.values()])

    def model(coefficients: Floats, covariance: Floats, misfit: float) -> PortableModel:
        root = np.vstack([repeatable_root(covariance), 0 * coefficients]).T
        return PortableModel(
            basis=basis,
            coefficients=coefficients,
            covariance_root=root,
            approximation_variance=misfit,
        )

    fits = {}
    for name, (block, misfit) in parts.items():
        own, averages = fit.own(block), Averages(*answers.given[name].regression.averages)
        fits[name] = LocalEffect(
            participants=survey.participants[name],
            learner="linear",
            model=model(own.coefficients, own.covariance, misfit),
            average=averages.effect / averages.people,
            variance=averages.variance / averages.people**2,
        )
    misfit = float(np.mean([misfit for _, misfit in parts.values()]))
    between = identity[:, :MOST_RANDOM_TERMS] @ fit.between @ identity[:MOST_RANDOM_TERMS]
    return result_of(options, rows, federation, fits, left_out).but(
        shared=model(fit.coefficients, fit.covariance, misfit),
        new_setting=[model(fit.coefficients, fit.covariance + between, misfit)],
    )


def _linear_part(answer: Deviation, identity: Floats) -> Block:
    """The trial's information on the lines."""
    whole, columns = moments_of(answer.regression), np.array(answer.regression.columns)
    is_line = (columns < answer.shared)[:, None]
    lines = whole.combined(is_line * (columns[:, None] == np.arange(len(identity))))
    unexplained = whole.total - float(lines.cross @ pseudo_inverse(lines.gram) @ lines.cross)
    dispersion = max(unexplained / max(whole.freedom - is_line.sum(), 1), 1)
    products = np.block([[lines.gram, lines.cross[:, None]], [lines.cross, lines.total]])
    return Block(products / dispersion, identity, identity[:, :MOST_RANDOM_TERMS])


def _misfit(
    survey: Survey, lines: Sequence[Term], answer: Deviation, rng: np.random.Generator
) -> float:
    """The mean square of the trial's effect that the lines miss, from its own sparse fit."""
    moments, count = site_answer(answer).moments, answer.shared
    gram, terms = moments.gram, [*lines[:count], *answer.own.terms[1:]]
    if not gram[0, 0] > 0:
        return 0.0
    variances = survey.reference.variances(terms)
    fit = average_models(survey.trials.vocabulary, terms, moments, variances, MISFIT_STEPS, rng)
    beyond = gram - gram[:, :count] @ pseudo_inverse(gram[:count, :count]) @ gram[:count]
    missed = np.sum(beyond * (fit.covariance + np.outer(fit.mean, fit.mean)))
    return float((max(missed, 0) + UNSEEN) / gram[0, 0])
