"""Meta-analysis of linear effects: each trial's slopes are drawn about common ones, by REML."""

import numpy as np

from trialweave.analyses.cate.local_models import fit_locally
from trialweave.analyses.cate.result import Result
from trialweave.analyses.cate.trial_moments import line_products
from trialweave.analyses.federation import Federation
from trialweave.analyses.steps import Steps
from trialweave_numerics.derivations.appraise import linear_factors, lines_of
from trialweave_numerics.likelihoods import pseudo_inverse, repeatable_root
from trialweave_numerics.mixed_models import Block, fit_mixed
from trialweave_protocol.bases import Basis
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.models import PortableModel
from trialweave_protocol.operations.learn import FitLines
from trialweave_protocol.plan.cate import Cate
from trialweave_protocol.wire import Floats

MOST_RANDOM_TERMS = 25  # later slopes are common to all trials, which bounds the cost of REML


def aggregate(options: Cate, rows: CohortDefinition, federation: Federation) -> Steps[Result]:
    survey, own = yield from fit_locally(options, federation, FitLines)
    given = {term for model in own.models.values() for term in model.basis.terms}
    every = lines_of(rows, survey.axes)
    factors = [factor for factor in linear_factors(rows, survey.axes) if (factor,) in given]
    basis = Basis(terms=((), *((factor,) for factor in factors)))
    # Slopes vary about the typical person, and independently of that person's effect.
    centring = np.eye(len(basis.terms))
    centring[0, 1:] = -survey.reference.design(basis.terms[1:]).mean(axis=0)
    random = centring[:, :MOST_RANDOM_TERMS]

    blocks = {}
    for name, model in own.models.items():
        # A trial's slopes stand in part for those that it had no room or no people for.
        places = list(map(basis.terms.index, model.basis.terms))
        products = line_products(survey.described[name], factors)
        seen = pseudo_inverse(products[np.ix_(places, places)]) @ products[places]
        seen[:, places] = np.eye(len(places))
        covariance = model.covariance_root @ model.covariance_root.T
        blocks[name] = Block.of_estimates(model.coefficients, covariance, seen, centring, random)
    fit = fit_mixed(list(blocks.values()))

    def portable(coefficients: Floats, covariance: Floats, misfit: float) -> PortableModel:
        root = np.vstack([repeatable_root(covariance), 0 * coefficients]).T
        return PortableModel(
            basis=basis,
            coefficients=coefficients,
            covariance_root=root,
            approximation_variance=misfit,
        )

    misfit, misfits = _misfits(own)
    mean, covariance = centring @ fit.coefficients, centring @ fit.covariance @ centring.T
    lacking = [line.name for line in every if line.name and line.factor not in factors]
    warning = f"No trial has enough people for a slope on these, taken as 0: {', '.join(lacking)}"
    return own.but(
        models={
            name: portable(*fit.own(block)[:2], each)
            for (name, block), each in zip(blocks.items(), misfits, strict=True)
        },
        shared=portable(mean, covariance, misfit),
        new_setting=[portable(mean, covariance + random @ fit.between @ random.T, misfit)],
        warnings=own.warnings + [warning] * bool(lacking),
    )


def _misfits(own: Result) -> tuple[float, Floats]:
    """The mean square of the effect that the lines miss: overall, and in each trial.

    A small trial's figure is mostly its own doubt, and its precision goes as its size squared.
    """
    misfits = np.array([model.approximation_variance for model in own.models.values()])
    weights = np.square([float(own.trials[name].n) for name in own.models])
    overall, typical = (float(np.average(each, weights=weights)) for each in (misfits, weights))
    return overall, overall + weights / (weights + typical) * (misfits - overall)
