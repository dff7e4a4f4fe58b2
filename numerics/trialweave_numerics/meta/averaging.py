"""Other looks at a model's estimates, each weighed by its noise: rows, and earlier totals."""

from dataclasses import replace

import numpy as np

from trialweave_numerics.meta.model import Model
from trialweave_numerics.meta.solution import Solution, over
from trialweave_numerics.meta.units import Units
from trialweave_protocol.layout import TREATMENT, key_of, number_terms, visit_models
from trialweave_protocol.operations.products import Point
from trialweave_protocol.wire import Floats

UNSETTLED = 0.4  # about how far is left to go after a step, as a share of it
_SHARED_NOISE = 0.85  # the correlation of two steps' noise


def row_noise(model: Model, point: Point) -> tuple[Floats, Floats]:
    """By trial and fixed effect, the variance of a score from its row's noise, and its weight."""
    evidence, start = model.evidence, model.start
    units = Units(model, point.overdispersion)
    reach = units.reach(replace(start, residual_variance=point.dispersion), by_arm=True)
    exact = [
        trial.exact or (not model.terms and evidence.has_published_row(name))
        for name, trial in evidence.trials.items()
    ]
    return reach.parts**2 * ~np.array(exact)[:, None], reach.information


def _beyond_a_total(model: Model, point: Point) -> Floats:
    """By trial and fixed effect, the factor on that variance from how a row is blurred.

    A person's part in a row is of the outcome, and not of its residual. Their share of it is their
    leverage, which every term raises, and most where a number's interaction rests on them.
    """
    rows, stack, count = model.rows, model.stack, len(model.terms)
    leverages = dict.fromkeys(map(key_of, model.terms), (1 + count) / 2) | {TREATMENT: 1 + count}
    leverages |= dict.fromkeys(map(key_of, number_terms(rows)), 3 + count)
    wider = np.ones(len(model.evidence.trials))
    measured, squares = not rows.kind.is_whole, model.squared_spreads
    for place, name in enumerate(model.evidence.trials):
        if measured and name in squares and model.name not in visit_models(rows):
            own = model.dispersions.get(name) if stack.own_fits else None
            wider[place] = squares[name] / (own or point.dispersion)
    return np.outer(wider.clip(1), [leverages.get(name, 1) for name in stack.fixed])


def with_rows(model: Model, point: Point, solution: Solution) -> Solution:
    """With few trials, their rows together have little more noise than the total, and it is other
    noise. So the two estimates are averaged, each by its precision."""
    start, fit = model.start, solution.fit
    # Rows hold no adjusters' slopes, and nothing of what a random intercept says of the effect.
    effects = np.arange(len(fit.estimable)) < len([*model.stack.effects, *model.stack.form.across])
    if (
        len(model.blocks) < len(model.comparing)
        or (start.estimable != fit.estimable)[effects].any()
        or model.rows.model.intercept
    ):
        return solution
    in_scores = row_noise(model, point)[0] * _beyond_a_total(model, point)
    # Scores are in the units of the point's dispersion, which the rows' own noise may have raised.
    inverse = fit.covariance * point.dispersion / fit.residual_variance
    of_rows = inverse * in_scores.sum(axis=0) @ inverse
    # Rows that lie over two deviations away have more noise than was expected of them.
    gaps = start.coefficients - fit.coefficients
    both = np.maximum(np.diag(solution.noise + of_rows), gaps**2 / 4)
    shares = effects * np.diag(solution.noise) * over(both)
    coefficients = fit.coefficients + shares * gaps
    noise = solution.noise * np.sqrt(np.outer(1 - shares, 1 - shares))
    fit = replace(fit, coefficients=coefficients)
    covariance = solution.covariance - solution.noise + noise
    return replace(solution, fit=fit, covariance=covariance, noise=noise)


def with_earlier(solution: Solution, earlier: Solution) -> Solution:
    """A total at a large τ² can be mostly noise. Each coefficient goes from the earlier one to
    this one as far as leaves the least error."""
    fit = solution.fit
    old, new = (np.sqrt(np.diag(each.noise).clip(0)) for each in (earlier, solution))
    left = (UNSETTLED * earlier.moved.max()) ** 2 * np.diag(earlier.fit.covariance)
    shared = _SHARED_NOISE * old * new
    gone = (left + old**2 - shared) * over(left + old**2 + new**2 - 2 * shared)
    kept = (1 - gone.clip(0, 1)) * (fit.estimable & earlier.fit.estimable)
    coefficients = fit.coefficients + kept * (earlier.fit.coefficients - fit.coefficients)
    variances = (kept * old) ** 2 + ((1 - kept) * new) ** 2 + 2 * kept * (1 - kept) * shared
    scales = np.sqrt(variances + kept**2 * left) * over(new)
    noise = solution.noise * np.outer(scales, scales)
    return replace(
        solution,
        fit=replace(fit, coefficients=coefficients),
        covariance=solution.covariance - solution.noise + noise,
        noise=noise,
        moved=solution.moved * (1 - kept),
    )
