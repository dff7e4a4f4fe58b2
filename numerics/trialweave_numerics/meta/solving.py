"""From a model's masked total to its estimates: one step of Newton's method, and one for τ²."""

from dataclasses import replace

import numpy as np
from scipy.special import logit

from trialweave_numerics.meta.averaging import UNSETTLED, row_noise, with_earlier, with_rows
from trialweave_numerics.meta.model import Model
from trialweave_numerics.meta.newton import LONGEST_STEP, newton, stride
from trialweave_numerics.meta.solution import Solution, over
from trialweave_numerics.meta.stacking import across_key
from trialweave_numerics.meta.sums import Sums
from trialweave_numerics.mixed_models import MixedFit
from trialweave_protocol.layout import TREATMENT
from trialweave_protocol.operations.products import Point
from trialweave_protocol.regression_models import OF_ODDS
from trialweave_protocol.wire import Flags, Floats

_LEAST_MEAT = 0.02  # beside the information, where noise has taken more
_FEWEST_EVENTS = 0.5
_SLIGHT_NOISE = 0.15  # in standard errors, which is well within the promised fifth
_OVERBLURRED = 0.85  # the residual variance, beside the one that was expected


def solve(
    model: Model, point: Point, figures: Floats, deviations: Floats, earlier: Solution | None
) -> Solution:
    """`deviations` are those of each figure's noise, and `earlier` is from the step before."""
    stack, basis = model.stack, point.basis
    sums, noise = Sums.of(figures, point), Sums.of(deviations, point)
    moments = model.evidence.moments if point.overdispersion_parts else None
    solved = newton(point, sums, noise, 1, stack.precedence, moments)
    information, kept, inverse, step, score_noise, further, after, spare, alpha = solved
    before = after  # the residual variance beside the point's, with the treatment's step alone
    # The moments are at each trial's own slopes, and so about where the common ones are now.
    sloped = np.isin(range(len(step)), stack.slope_places) * point.own_slopes
    moved = np.linalg.solve(basis, sloped * (basis @ step))
    score = sums.score - information @ moved
    if point.has_squares:
        squares = sums.squares[0]
        left = squares - moved @ (sums.score + score) - score[0] ** 2 * over(information[0, 0])
        before = max(left / spare, after)
    meat = after * information
    if point.has_meat:
        meat = _positive(sums.meat, information, kept) if noise.meat.any() else sums.meat
        if stack.form.few:
            before = meat[0, 0] * over(information[0, 0])
        if point.has_squares and not model.exact:
            # The meat is of the residuals before the step, which are larger.
            meat = meat * after * spare / max(squares, after * spare)

    to_fixed, raw = basis @ inverse, np.linalg.inv(basis)
    change, bent = basis @ step, np.ones(len(step))
    if stack.form.few and not model.linear and kept[0]:
        change[0], bent[0] = _bent(model, point, change[0], (to_fixed @ basis.T)[0, 0])
    if noise.score.any() and not model.linear and not stack.own_fits:
        change[0] = np.clip(change[0], -LONGEST_STEP, LONGEST_STEP)
    to_fixed = to_fixed * bent[:, None]
    covariance, noisy, robust = (
        to_fixed @ each @ to_fixed.T for each in (after * information, np.diag(score_noise), meat)
    )
    known = np.outer(kept, kept)
    fit = MixedFit(
        (point.coefficients + change) * kept,
        covariance * known,
        point.between.reshape(len(stack.random), len(stack.random)),
        point.dispersion * (after if point.has_squares else 1),
    )
    solution = Solution(
        fit,
        (robust + noisy) * known,
        noisy * known,
        raw.T @ (meat - information) @ raw,
        np.abs(change) * np.sqrt(over(np.diag(covariance + 4 * noisy))),
        bool(noise.score.any() and after < _OVERBLURRED),
        _stride(model, point, fit.coefficients),
        overdispersion=alpha,
        doubts=earlier.doubts if earlier else None,
    )
    if alpha is not None:
        rescaled = 2 * abs(np.log(after))
        moved, stride = np.maximum(solution.moved, rescaled), max(solution.stride, rescaled)
        solution = replace(solution, moved=moved, stride=stride)
    # Someone who stands out gives their trial's row more noise still.
    if not (stack.form.few or further.any()):
        solution = with_rows(model, point, solution)
    # A bent step changes every trial's information, by which their scores' spread is divided.
    gains, count = bent**-2, len(sums.moments)
    totals = score @ raw, gains * np.diag(raw.T @ information @ raw)
    if stack.random_effects:
        powers = np.append(gains[0], np.ones(count - 1))[:, None] ** np.arange(3)
        sums, noise = (each._replace(moments=each.moments * powers) for each in (sums, noise))
    if model.linear and not point.has_meat:
        solution = replace(solution, stride=_linear_stride(model, point, solution))
    solution = _with_moments(model, point, solution, totals, sums, noise, (before, after))
    return with_earlier(solution, earlier) if earlier and noise.score.any() else solution


def _stride(model: Model, point: Point, reached: Floats) -> float:
    stack = model.stack
    spreads = [stack.spreads[name] if name in model.rows.terms else 0 for name in stack.fixed]
    scales = np.divide(spreads, point.dispersion**0.5 if model.linear else 1)
    return stride(point.coefficients * scales, reached * scales, model.linear)


def _linear_stride(model: Model, point: Point, solution: Solution) -> float:
    """A linear step is exact. It matters only for the noise that it brings, and for τ²."""
    count = len(model.stack.effects)
    noise, sampling = (np.diag(each)[:count] for each in (solution.noise, solution.fit.covariance))
    if (noise > _SLIGHT_NOISE**2 * sampling).any():
        return solution.stride
    of_moments = model.own_slopes_error if point.own_slopes else solution.stride
    return of_moments * bool(model.stack.random and model.informing > 1)


def _positive(meat: Floats, information: Floats, kept: Flags) -> Floats:
    block, held = np.ix_(kept, kept), np.zeros_like(meat)
    root = np.linalg.cholesky(information[block])
    values, vectors = np.linalg.eigh(np.linalg.solve(root, np.linalg.solve(root, meat[block]).T))
    held[block] = root @ (vectors * values.clip(_LEAST_MEAT)) @ vectors.T @ root.T
    return held


def _bent(model: Model, point: Point, step: float, variance: float) -> tuple[float, float]:
    """The treatment's step, and the factor on its standard error, where events are few.

    Given their number, the treated arm's share of rare events is binomial, so the score follows a
    logistic curve and not a line. Common events, and variation between trials, straighten it.
    """
    evidence = model.evidence
    risks, (_, sizes) = evidence.risks(), evidence.totals
    odds = model.stack.family in OF_ODDS
    weights, skews = (sizes + 1) * risks * (1 - odds * risks), 1 - 2 * odds * risks
    skew = (weights[0] * skews[1] - weights[1] * skews[0]) / weights.sum()
    if model.stack.family == "cox":
        skew *= 1 - risks.max()
    share = (1 - skew) / 2
    if model.stack.random_effects:
        shrunk = point.between[0, 0] / (variance * max(len(evidence.comparing), 1))
        share = 0.5 + (share - 0.5) * max(1 - shrunk, 0)
    events = max(1 / (variance * share * (1 - share)), 4 * _FEWEST_EVENTS)
    least = min(_FEWEST_EVENTS / events, share, 1 - share)
    reached = np.clip(share + step * share * (1 - share), least, 1 - least)
    factor = np.sqrt(share * (1 - share) / (reached * (1 - reached)))
    return float(logit(reached) - logit(share)), float(factor)


def _with_moments(
    model: Model,
    point: Point,
    solution: Solution,
    totals: tuple[Floats, Floats],
    sums: Sums,
    noise: Sums,
    dispersions: tuple[float, float],
) -> Solution:
    """One scoring step of the restricted likelihood for each variance between trials.

    With u a trial's score and h its information, E u² is h + h² Δτ² if τ² was too small by Δτ².
    """
    stack, fit, (before, after) = model.stack, solution.fit, dispersions
    count, method = model.informing, model.evidence.method
    correlated = np.triu(fit.between, 1).any()
    if count < 2 or correlated or (method.pooling == "dl" and stack.own_fits):
        return solution
    coefficients, between = fit.coefficients.copy(), fit.between * after
    added, (of_rows, weights) = np.zeros(len(coefficients)), row_noise(model, point)
    doubts = np.full(len(between), np.inf) if solution.doubts is None else solution.doubts.copy()
    for place, name in enumerate(stack.random):
        column = stack.fixed.index(name)
        across = [stack.fixed.index(across_key(t)) for t in stack.form.across] * (name == TREATMENT)
        score, information = totals[0][column], totals[1][column]
        used = 1 + fit.estimable[across].sum()
        if not fit.estimable[column] or information <= 0 or count <= used:
            continue
        squares, products, fourth = sums.moments[place]
        fourth, mean = (
            _steadied(model, fourth, information, noise.moments[place, 2]),
            score / information,
        )
        squares += mean**2 * fourth - 2 * mean * products
        share = fourth / information**2  # one over the effective number of trials
        spare = max(1 - used * share, 0.1)
        change = (squares - before * information * spare) / (fourth * spare)
        of_total = np.square(noise.moments[place] * [1, 2 * mean, mean**2]).sum()
        own, unit = weights[:, column], (fourth * spare) ** 2
        if name in stack.effects and stack.own_fits and of_total:
            # The rows gave the point's τ², and the step is trusted as far as it has less noise.
            doubt = 4 * of_rows[:, column] @ (own * (1 - own / own.sum()) ** 2) / unit
        else:
            # Otherwise noise alone would widen the intervals, since τ² cannot fall below zero.
            doubt = 2 * fourth * (1 + max(change, 0) * fourth / information) ** 2 / unit
        # So too for earlier totals. One at a large τ² says far less of it than they did.
        doubt, blur = min(doubt, doubts[place]), of_total / unit
        trusted = doubt / (doubt + blur) if blur else 1
        change = max(change * trusted, -between[place, place], -0.9 * after * information / fourth)
        doubts[place] = trusted * blur + (UNSETTLED * change) ** 2
        between[place, place] += change
        # New weights move the mean only as far as they are unequal, whatever the noise says.
        uneven = own @ (own - own @ own / own.sum()) ** 2 * (1 + max(change, 0) * own.max())
        blur = np.square(noise.moments[place, 1:] * [1, mean]).sum()
        damped = change / (after + change * fourth / information)
        damped *= uneven / (uneven + blur) if blur else 1
        coefficients[column] -= damped * (products - mean * fourth) / information
        added[column] = change * share
        added[across] = np.diag(fit.covariance)[across] * added[column] * information / after
    scales = [
        np.sqrt((1 + added * over(np.diag(each))).clip(0.1))
        for each in (fit.covariance, solution.covariance)
    ]
    covariance = fit.covariance * np.outer(scales[0], scales[0])
    moved = solution.moved / scales[0]
    moved += np.abs(coefficients - fit.coefficients) * np.sqrt(over(np.diag(covariance)))
    return replace(
        solution,
        fit=MixedFit(coefficients, covariance, between, fit.residual_variance),
        covariance=solution.covariance * np.outer(scales[1], scales[1]),
        moved=np.maximum(moved, np.abs(scales[0] - 1)),
        doubts=doubts,
    )


def _steadied(model: Model, fourth: float, information: float, noise: float) -> float:
    """Σh², drawn by its noise towards what the trials' sizes suggest. τ² is divided by it."""
    sizes = np.array(
        [each.sizes.prod() / each.sizes.sum() for each in model.evidence.comparing.values()]
    )
    expected = information**2 * (sizes @ sizes) / sizes.sum() ** 2
    fourth += (expected - fourth) * 2 * noise**2 / (2 * noise**2 + (expected / 4) ** 2)
    return float(np.clip(fourth, information**2 / model.informing, information**2))
