"""Pooled estimates from a masked total, described as far as the trials' rows allow."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from trialweave.analyses.meta.pooling import PooledModel, Trials, columns_of, having
from trialweave.analyses.meta.result import PooledEstimate, prediction_interval
from trialweave.analyses.results import Estimate, Interval
from trialweave_numerics.likelihoods import pseudo_inverse
from trialweave_numerics.meta.freedom import degrees_of_freedom
from trialweave_numerics.meta.model import Model
from trialweave_numerics.meta.solution import Solution
from trialweave_numerics.meta_analysis import heterogeneity, weighted_mean
from trialweave_numerics.mixed_models import Block, MixedFit
from trialweave_protocol.plan.meta import Pooling
from trialweave_protocol.wire import Floats


def with_studies(
    fit: MixedFit, covariance: Floats, studies: Sequence[Block]
) -> tuple[MixedFit, Floats]:
    """A fit and its robust covariance, once published studies are added at its τ²."""
    precision = pseudo_inverse(covariance)
    own, weighted, width = precision.copy(), precision @ fit.coefficients, len(fit.between)
    for block in studies:
        products = block.expanded
        crossed = products[:width, width:]
        shrinking = np.eye(width) + fit.between @ products[:width, :width]
        marginal = (
            products[width:, width:] - crossed.T @ np.linalg.solve(shrinking, fit.between) @ crossed
        )
        precision, weighted = precision + marginal[:-1, :-1], weighted + marginal[:-1, -1]
    inverse = pseudo_inverse(precision)
    kept = inverse @ own
    plain = inverse - kept @ (covariance - fit.covariance) @ kept.T
    return replace(fit, coefficients=inverse @ weighted, covariance=plain), inverse


def from_total(
    model: Model,
    solution: Solution,
    contrasts: Mapping[str, Floats],
    of_rows: PooledModel | None,
    trials: Trials,
    published: Trials,
    options: Pooling,
) -> PooledModel | None:
    """`contrasts` give each key from the fixed effects. `of_rows` pools the rows of `trials`."""
    stack, estimable = model.stack, solution.fit.estimable
    places = {key: place for place, key in enumerate(contrasts) if estimable[place]}
    if not places or (of_rows and stack.own_fits and of_rows.estimates.keys() - places.keys()):
        return of_rows
    keys, described = list(places), of_rows.estimates if of_rows else {}
    between = np.zeros((len(estimable), len(estimable)))
    between[: len(stack.random), : len(stack.random)] = solution.fit.between
    between = between[np.ix_(*[list(places.values())] * 2)]
    matrix = np.array([contrasts[key] for key in keys])
    values, covariance = matrix @ solution.fit.coefficients, matrix @ solution.covariance @ matrix.T
    if stack.own_fits and not model.evidence.method.joint and of_rows and keys == list(described):
        # Pooled one at a time, they are still correlated through the trials' own estimates.
        scales = np.sqrt(np.diag(covariance) / np.diag(of_rows.covariance.values))
        covariance = of_rows.covariance.values * np.outer(scales, scales)
    fit, count = MixedFit(values, covariance, between), model.informing
    if studies := [each.block(keys) for each in having(published, *keys).values()]:
        # The sites know nothing of the table, so only the rows give a τ² that allows for it.
        wider = np.diag([described[k].tau2 or 0 if k in described else 0 for k in keys])
        change = np.maximum(np.diag(wider - between) / count, -0.5 * np.diag(covariance))
        covariance = covariance + np.diag(change)
        fit, count = (
            with_studies(MixedFit(values, covariance, wider), covariance, studies)[0],
            count + len(studies),
        )

    random = stack.random_effects and count > 1
    used = len(keys) if stack.regressed else 1
    estimates, widening = {}, np.ones(len(keys))
    for place, key in enumerate(keys):
        row = described.get(key)
        df: float | None
        df = count - used if random and options.interval == "hksj" and count > used else None
        if stack.own_fits and row and len(model.blocks) == model.informing:
            df = row.df
        if df and not (stack.own_fits or stack.regressed):
            df = degrees_of_freedom(model, solution.fit, stack.fixed[places[key]], count, used)
        if df and stack.own_fits and row and len(having(trials, key)) > 1:
            effects, variances = columns_of(trials, key)
            spread = weighted_mean(effects, variances + (row.tau2 or 0))[2] / (len(effects) - 1)
            widening[place] = max(float(spread), 1) if random and options.interval == "hksj" else 1
        variance, tau2 = fit.covariance[place, place] * widening[place], fit.between[place, place]
        own = columns_of(trials, key)[1]
        fields = _described(row, own, fit.coefficients[place], tau2, model) if row else {}
        if not stack.regressed or not place:
            fields |= {"tau2": tau2}
        if random and (not stack.regressed or not place):
            fields["i2"] = tau2 / (tau2 + _typical(trials, key, count, variance, tau2))
            fields["prediction"] = prediction_interval(
                fit.coefficients[place], variance + tau2, count - used
            )
        estimates[key] = PooledEstimate.of(fit.coefficients[place], variance, df, **fields)
    covariance = fit.covariance * np.sqrt(np.outer(widening, widening))
    pooled = MixedFit(fit.coefficients, covariance, fit.between)
    if of_rows is None:
        return PooledModel(estimates, pooled)
    return replace(of_rows, estimates=estimates, fit=pooled)


def _typical(trials: Trials, key: str, count: int, variance: float, tau2: float) -> float:
    """A typical trial's own variance."""
    if len(having(trials, key)) > max(count / 2, 1):
        effects, variances = columns_of(trials, key)
        return heterogeneity(effects, variances, np.ones((len(effects), 1))).typical_variance
    return max(count * variance - tau2, variance)


def _described(
    row: PooledEstimate, variances: Floats, value: float, tau2: float, model: Model
) -> dict[str, Any]:
    """What only the rows can tell, moved by as much as the total moved their pooled estimate."""
    fields: dict[str, Any] = {"q": row.q, "q_p": row.q_p, "i2": row.i2}
    evidence = model.evidence
    shown = sum(evidence.trials[name].sizes.sum() for name in evidence.answered) / evidence.people

    def moved(each: Estimate, share: float = 1) -> Estimate:
        return Estimate.of(each.estimate + share * (value - row.estimate), each.se**2, each.df)

    if row.weights:
        fields["weights"] = {name: weight * shown for name, weight in row.weights.items()}
    if limits := row.tau2_interval:
        fields["tau2_interval"] = Interval(
            lower=min(limits.lower, tau2), upper=max(limits.upper, tau2)
        )
    if shown > 0.9:
        if row.common and len(variances):
            share = _share_of_move(variances, row.tau2 or 0, len(variances) == model.informing)
            fields["common"] = moved(row.common, share)
        if row.leave_one_out:
            fields["leave_one_out"] = {n: moved(each) for n, each in row.leave_one_out.items()}
    return fields


def _share_of_move(variances: Floats, tau2: float, complete: bool) -> float:
    """How far a common effect moves with the random one, in which small trials count for more.

    The move is the rows' noise, whose SD goes with their variance, or else trials without a row.
    """
    common, random = 1 / variances, 1 / (variances + tau2)
    if not complete:
        return float(random.sum() / common.sum())
    common, random = (each / each.sum() * variances for each in (common, random))
    return float(common @ random / (random @ random))
