"""Meta-analysis of linear effects: each trial's slopes are drawn about common ones, by REML."""

import numpy as np

from trialweave.analyses.cate.local_models import result_of
from trialweave.analyses.cate.pooled_regressions import moments_of
from trialweave.analyses.cate.result import Result
from trialweave.analyses.cate.survey import take_survey
from trialweave.analyses.federation import Federation
from trialweave.analyses.results import nobody_left
from trialweave.analyses.steps import Steps, ask
from trialweave_numerics.hierarchical.moments import Averages, Moments
from trialweave_numerics.likelihoods import pseudo_inverse, square_root
from trialweave_numerics.mixed_models import Block, fit_mixed
from trialweave_protocol.bases import Basis
from trialweave_protocol.models import PortableModel
from trialweave_protocol.operations.learn import LocalEffect
from trialweave_protocol.operations.surfaces import Adjustment, Deviate, Deviation
from trialweave_protocol.plan.cate import Cate
from trialweave_protocol.variables import Rows
from trialweave_protocol.wire import Floats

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

    parts = {name: _linear_part(answer, identity) for name, answer in answers.given.items()}
    fit = fit_mixed([block for block, _ in parts.values()])

    def model(coefficients: Floats, covariance: Floats, misfit: float) -> PortableModel:
        root = np.vstack([square_root(covariance), 0 * coefficients]).T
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


def _linear_part(answer: Deviation, identity: Floats) -> tuple[Block, float]:
    """The trial's information on the lines, and the mean square of the effect that they miss."""
    whole, columns = moments_of(answer.regression), np.array(answer.regression.columns)
    is_line = (columns < answer.shared)[:, None]
    lines = whole.combined(is_line * (columns[:, None] == np.arange(len(identity))))
    unexplained = whole.total - _explained(lines)
    dispersion = max(unexplained / max(whole.freedom - is_line.sum(), 1), 1)
    # The trial's own terms were picked for fitting well, so each is charged twice its null gain.
    excess = _explained(whole) - _explained(lines) - 2 * np.count_nonzero(~is_line)
    products = np.block([[lines.gram, lines.cross[:, None]], [lines.cross, lines.total]])
    block = Block(products / dispersion, identity, identity[:, :MOST_RANDOM_TERMS])
    return block, max(excess, 0) / (whole.gram[0, 0] or np.inf)


def _explained(moments: Moments) -> float:
    return float(moments.cross @ pseudo_inverse(moments.gram) @ moments.cross)
