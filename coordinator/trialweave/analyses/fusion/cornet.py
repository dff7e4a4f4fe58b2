"""Hatt and others' CorNet: the observational site's network, with heads that the trials correct."""

import numpy as np
from scipy.optimize import lsq_linear

from trialweave.analyses.fusion.gathering import Gathered
from trialweave.analyses.fusion.recipes import Evidence, Recipe
from trialweave.analyses.fusion.result import Fit, Pointwise
from trialweave_numerics.fusion.designs import Design
from trialweave_numerics.fusion.sources import Unsupported
from trialweave_protocol.wire import Floats


def recipe(design: Design, gathered: Gathered) -> Recipe:
    network, columns = gathered.sources.needing(gathered.sources.models.network), design.columns

    def fit(evidence: Evidence) -> Fit:
        moments = evidence.trials.moments
        if min(moments.gram[0, 0], moments.gram[1, 1]) < 1:
            raise Unsupported(
                'The trials are too small to correct a network. Use estimator = "auto".'
            )
        heads = network.heads.values.reshape(2, -1).T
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

    return fit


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
