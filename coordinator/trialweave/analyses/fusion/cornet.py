"""Hatt and others' CorNet: the observational site's network, with heads that the trials correct."""

import numpy as np
from sklearn.linear_model import lars_path_gram

from trialweave.analyses.fusion.result import Finish, Fit, Pointwise
from trialweave.analyses.fusion.sources import Sources
from trialweave.analyses.steps import Failure, Steps
from trialweave_protocol.regressors import Regressors
from trialweave_protocol.wire import Floats


def estimate(sources: Sources) -> Steps[Finish]:
    models, centre = sources.observational.models, sources.typical_outcome
    network, inputs = sources.needing(models.network), sources.needing(models.inputs)
    columns = Regressors(basis=inputs, loadings=network.loadings, link="tanh")
    moments = (yield from sources.of_trials("arms", columns, centre)).moments

    def finish(between: float) -> Fit:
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

    return finish


def _lasso(gram: Floats, cross: Floats, penalty: float) -> Floats:
    """The first column is the intercept, which is free."""
    people, means = gram[0, 0], gram[0, 1:] / gram[0, 0]
    slopes = lars_path_gram(
        (cross[1:] - means * cross[0]) / people,
        gram[1:, 1:] / people - np.outer(means, means),
        n_samples=1,
        alpha_min=penalty,
        method="lasso",
    )[2][:, -1]
    return np.append(cross[0] / people - means @ slopes, slopes)
