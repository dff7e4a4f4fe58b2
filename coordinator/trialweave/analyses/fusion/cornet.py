"""Hatt and others' CorNet: the observational site's network, with heads that the trials correct."""

import numpy as np
from scipy.optimize import lsq_linear

from trialweave.analyses.fusion.recipes import Evidence, Recipe
from trialweave.analyses.fusion.result import Fit, Pointwise
from trialweave.analyses.fusion.sources import Sources
from trialweave.analyses.fusion.sums import Regression
from trialweave.analyses.steps import Failure
from trialweave_protocol.regressors import Regressors
from trialweave_protocol.wire import Floats


def recipe(sources: Sources) -> Recipe:
    models, centre = sources.observational.models, sources.typical_outcome
    if models.difference and not models.network:
        raise Failure(
            f"{sources.observational.name} has too few people for a network on these covariates. "
            'Name fewer confounders, or use estimator = "auto".'
        )
    network, inputs = sources.needing(models.network), sources.needing(models.inputs)
    columns = Regressors(basis=inputs, loadings=network.loadings, link="tanh")

    def fit(evidence: Evidence) -> Fit:
        moments = evidence.trials.moments
        if not moments.gram[0, 0] * moments.gram[1, 1]:
            raise Failure('The trials are too small to correct a network. Use estimator = "auto".')
        heads = np.column_stack([network.control, network.treated])
        heads[0] -= centre
        left = moments.cross - moments.gram @ heads.ravel()
        squares = moments.total - heads.ravel() @ (moments.cross + left)
        units = columns.width - 1
        rate = np.sqrt(np.log(max(units, 2)) / (units * moments.freedom))
        penalty = float(rate * np.sqrt(abs(squares) / moments.freedom))
        control, treated = (
            _lasso(moments.gram[arm::2, arm::2], left[arm::2], penalty) for arm in (0, 1)
        )
        effects = heads @ [-1, 1] + treated - control
        totals = moments.gram[0, ::2] + moments.gram[1, 1::2]
        borrowed = 1 - np.count_nonzero([control, treated]) / heads.size
        surface = Pointwise(columns=columns, coefficients=effects)
        details = {"hidden_units": units, "penalty": penalty}
        return Fit(surface, totals / totals[0], borrowed, details, reads_confounders=True)

    return Recipe(Regression("arms", columns, centre), [], fit)


def _lasso(gram: Floats, cross: Floats, penalty: float) -> Floats:
    """The first column is the intercept, which is free."""
    people, means = gram[0, 0], gram[0, 1:] / gram[0, 0]
    covariances = gram[1:, 1:] / people - np.outer(means, means) + 1e-12 * np.eye(len(means))
    scores = (cross[1:] - means * cross[0]) / people
    # The dual problem is least squares in a box, and a slope is zero unless its side is reached.
    whitener = np.linalg.inv(np.linalg.cholesky(covariances))
    dual = lsq_linear(whitener, whitener @ scores, (-penalty, penalty), "bvls")
    slopes = np.linalg.solve(covariances, scores - dual.x) * (dual.active_mask != 0)
    return np.append(cross[0] / people - means @ slopes, slopes)
