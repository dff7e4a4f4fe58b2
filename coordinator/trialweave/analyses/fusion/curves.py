"""The combined effect along each moderator, averaged over made-up people like the trials'."""

import numpy as np

from trialweave.analyses.cate.findings import Curve
from trialweave.analyses.cate.interpretation import CURVE_POINTS, CURVE_SHARES, MOST_CURVES
from trialweave.analyses.results import critical_value
from trialweave_numerics.fusion.sources import Sources
from trialweave_protocol.models import PortableModel
from trialweave_protocol.wire import Floats


def effect_curves(sources: Sources, model: PortableModel, means: Floats) -> dict[str, Curve]:
    """The steepest first. `means` are of the model's terms, among the trials' participants."""
    trials, columns, found = sources.trials, model.basis, {}
    people = trials.reference.rows[:CURVE_POINTS]
    # The made-up people's covariates are independent, so the curves take the trials' own average.
    shift = means - columns.evaluate(people).mean(axis=0)
    for place, (name, covariate) in enumerate(trials.rows.covariates.items()):
        axis = trials.axes[place]
        if place >= sources.moderators or not (axis.levels or axis.quantiles):
            continue
        values = np.arange(float(axis.levels))
        if not axis.levels:
            column = trials.reference.rows[:, place]
            values = np.unique(np.nanquantile(column, CURVE_SHARES, method="lower"))
        moved = np.tile(people, (len(values), 1))
        moved[:, place] = np.repeat(values, len(people))
        design = columns.evaluate(moved).reshape(len(values), len(people), -1).mean(axis=1) + shift
        effects = design @ model.coefficients
        variances = np.square(design @ model.covariance_root).sum(axis=1)
        margins = critical_value() * np.sqrt(variances + model.approximation_variance)
        bound = trials.rows.scale.bound
        effect, lower, upper = (
            (effects + np.outer([0, -1, 1], margins)).clip(-bound, bound).tolist()
        )
        at = covariate.level_names or values.tolist()
        found[name] = Curve(at=at, effect=effect, lower=lower, upper=upper)
    return dict(sorted(found.items(), key=lambda each: -np.ptp(each[1].effect))[:MOST_CURVES])
