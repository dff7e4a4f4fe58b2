"""Weights that carry all the trials to the target, by Newton's method on masked totals.

Each is an exponential tilt of the design. Entropy weights minimise the dual, log Σ exp(λ′(φ − m))
plus a ridge, so that a column's mean misses the target's by its penalty times its coefficient.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, cast

import numpy as np

from trialweave_numerics.transport.heterogeneity import MOST_GAP, trial_counts
from trialweave_numerics.transport.noisy_products import crowding, floored, inverse_of
from trialweave_numerics.transport.penalties import adaptive_penalties, tuned_penalties
from trialweave_numerics.transport.setting import Setting, remembered
from trialweave_numerics.transport.uncollected import shared_fields
from trialweave_protocol.operations.membership import Ratio, Tilt
from trialweave_protocol.wire import Flags, Floats

_LONGEST_STEP = 2.0  # in the weighted people's standard deviations
_STEEPEST = 10.0  # a log weight's change over one person's part in a column
_MOST_PARTS = 4.0  # that one person's weight may be
_NOISE_SHARE = 0.01  # of the variance, to which noise is raised so that weights may be larger
_WORSE = 0.05  # a rise in the dual that limits on the weights do not explain
_SETTLED, _NEARLY_SETTLED = 1e-12, 3e-3  # squared lengths of a last step


class Target(NamedTuple):
    means: Floats  # fits × design
    noise: Floats  # of each mean
    size: float  # effective
    products: Floats | None  # of the design, per person, where logistic weights need them


@dataclass(frozen=True)
class Tilted:
    """What the steps so far have given, and so the next request."""

    ratio: Ratio
    steps: int = 0
    settled: bool = False
    penalties: Floats | None = None  # by column after the intercept; infinite for none matched
    covariance: Floats | None = None  # of those columns under the weights, or logistic information
    noise: Floats | None = None  # groups × those columns, of their weighted means
    best: tuple[Floats, Floats] | None = None  # the coefficients with the least dual, and that


def tilt_request(setting: Setting, of_target: bool, step: int) -> Tilt:
    fields = shared_fields(setting, of_target, related=step > 0)
    if of_target and not setting.recipe.logistic:
        ratio = Ratio(coefficients=np.zeros((1, setting.recipe.fits, setting.features.width)))
    else:
        ratio = after(setting, step).ratio
    if not of_target:
        fields["counts"] = trial_counts(setting)
        # The first step moves the weights most, so the second's curvature serves from then on.
        fields["sums_only"] = step > 1 and setting.is_wide()
    request = setting.permit(Tilt, of_target).request(step, ratio=ratio, **fields)
    assert isinstance(request, Tilt)
    return request


def finished(setting: Setting, steps: int) -> bool:
    return after(setting, steps).settled or steps == setting.permit(Tilt).calls


@remembered
def final(setting: Setting) -> Tilted:
    steps = 1
    while not finished(setting, steps):
        steps += 1
    if (
        setting.recipe.curved
        and steps > 2
        and _missed(setting, 1) < MOST_GAP < _missed(setting, steps - 1)
    ):
        # Chasing the features has cost the terms, which the first step's weights did match.
        steps = 1
    found = after(setting, steps)
    if setting.recipe.cross_fitted:
        return found
    coefficients = found.ratio.coefficients.mean(axis=1, keepdims=True)
    return replace(found, ratio=found.ratio.model_copy(update={"coefficients": coefficients}))


@remembered
def target_of(setting: Setting) -> Target:
    features, fits = setting.features, setting.recipe.fits
    if table := setting.recipe.table:
        return Target(np.tile(stated_means(setting), (fits, 1)), 0 * features.reach, table.n, None)
    request = tilt_request(setting, True, 0)
    (total,), (noise,) = map(request.read, setting.total(request, setting.permit(Tilt, True)))
    people = np.maximum(total.sums[:, :1], 1e-3 + noise.sums[:, :1])
    means, products = (total.sums / people)[:fits], None
    means[:, 0] = 1
    if request.has_products:
        products = features.products(total.sums[1], total.paired) / people[1]
    n = setting.people[1]
    size = n / np.clip(total.squares[0] / n, 1, n) if request.rows.weights else n
    return Target(means, noise.sums[0] / people[0], size, products)


def stated_means(setting: Setting) -> Floats:
    """Of the design, from means and deviations alone. That leaves all features but squares NaN."""
    features, target = setting.features, setting.comparison.target
    means = (target.means - features.centres) / features.scales
    squares = means**2 + (target.deviations / features.scales) ** 2
    more = [squares[a] if (k, a) == ("product", b) else np.nan for k, a, b in features.listed]
    return np.concatenate([[1], means, more])


@remembered
def after(setting: Setting, steps: int) -> Tilted:
    recipe = setting.recipe
    if not steps:
        shape = 1 + recipe.by_arm, recipe.fits, setting.features.width
        return Tilted(Ratio(coefficients=np.zeros(shape)))
    before = after(setting, steps - 1)
    if before.settled:
        raise ValueError("the weights have settled")
    step = _logistic_step if recipe.logistic else _entropy_step
    return replace(step(setting, before), steps=steps)


class _Reached(NamedTuple):
    """The trials under one step's weights. Columns are those after the intercept."""

    masses: Floats  # groups × fits, as shares of what they should be
    means: Floats  # groups × fits × columns
    noise: Floats  # groups × design, of a mean
    covariances: Floats  # groups × columns × columns
    size: float  # effective


def _reached(setting: Setting, step: int) -> _Reached:
    request = tilt_request(setting, False, step)
    totals, noises = (list(request.read(a)) for a in setting.total(request, setting.permit(Tilt)))
    features, fits, n = setting.features, setting.recipe.fits, setting.people[0]
    sums, noise = (np.array([each.sums for each in groups]) for groups in (totals, noises))
    masses = np.maximum(sums[:, :, 0], noise[:, :, 0] + 1e-100)
    noise, covariances = noise[:, 0] / masses.mean(axis=1)[:, None], []
    for total, mass, error in zip(totals, masses.mean(axis=1), noise[:, 0], strict=True):
        if not request.has_products:
            covariances.append(cast(Floats, after(setting, step).covariance))
            continue
        products = features.products(total.sums.mean(axis=0), total.paired) / mass
        centred = products[1:, 1:] - np.outer(products[0, 1:], products[0, 1:])
        covariances.append(floored(centred, features.reach[1:], error * _crowding(setting)))
    shares = masses / (n * (1 - (fits > 1) / fits))
    squares = sum(each.squares[0] for each in totals) / n / shares.mean() ** 2
    means = sums[:, :, 1:] / masses[:, :, None]
    return _Reached(shares, means, noise, np.array(covariances), n / np.clip(squares, 1, n))


def _missed(setting: Setting, step: int) -> float:
    """The largest gap that a step's weights leave in a term, in about its standard deviations."""
    terms = np.flatnonzero(~setting.rare & ~setting.fixed)
    gaps = (target_of(setting).means[:, 1:] - _reached(setting, step).means).mean(axis=1)
    return float(np.max(2 * np.abs(gaps[:, terms]) / setting.features.reaches[terms], initial=0))


def _loose(setting: Setting) -> Flags:
    """The columns that are matched with a penalty."""
    features = np.full(len(setting.features.listed), setting.recipe.curved)
    return np.append(setting.rare & ~setting.fixed & ~setting.unseen, features)


def _penalties(setting: Setting, before: Tilted, reached: _Reached) -> Floats:
    """The first step matches the terms alone. What it leaves shows which other columns matter."""
    loose, target = _loose(setting), target_of(setting)
    if before.penalties is None:
        penalties = np.full(len(loose), np.inf)
        penalties[np.flatnonzero(~setting.rare & ~setting.fixed)] = 0
        return penalties
    if before.steps > 1 or not loose.any():
        return before.penalties
    gaps = (target.means[:, 1:] - reached.means).mean(axis=0)
    known = reached.covariances.mean(axis=0), before.penalties, loose
    if setting.recipe.tuned:
        return tuned_penalties(setting, gaps, *known)
    errors = np.mean(reached.noise[:, 1:] ** 2, axis=0) + target.noise[1:] ** 2
    # Filling gaps narrows a column's spread, and yet makes its mean less sure.
    doubt = 1 / (reached.size * setting.known(False) ** 2) + 1 / (
        target.size * setting.known(True) ** 2
    )
    return adaptive_penalties(gaps[0], *known, doubt, errors)


def _entropy_step(setting: Setting, before: Tilted) -> Tilted:
    reached, wanted = _reached(setting, before.steps), target_of(setting).means[:, 1:]
    penalties, choosing = _penalties(setting, before, reached), _loose(setting).any()
    used, coefficients = np.isfinite(penalties), before.ratio.coefficients.copy()
    coefficients[:, :, 0] -= np.log(reached.masses)
    ridge, slopes = penalties[used], coefficients[:, :, 1:]
    duals = slopes[:, :, used] ** 2 @ ridge / 2 - np.sum(slopes * wanted, axis=2)
    duals -= coefficients[:, :, 0]
    best, least = before.best or (coefficients, duals + np.inf)
    worse = duals > least + (_WORSE if setting.guarded else 1e-9) + 3 * reached.noise[:, :1]
    best = np.where(worse[:, :, None], best, coefficients)

    longest = 0.0
    for group, covariance in enumerate(reached.covariances[:, used][:, :, used]):
        means, noise = reached.means[group][:, used], reached.noise[group, 1:][used]
        gradients = wanted[:, used] - means - ridge * slopes[group][:, used]
        if choosing and not before.steps:
            # The folds are compared at the same weights, when the penalties are chosen.
            gradients[:] = gradients.mean(axis=0)
        steps = gradients @ (inverse := inverse_of(covariance + np.diag(ridge)))
        lengths = np.sum(steps * gradients, axis=1).clip(1e-300)
        steps *= np.minimum(1, _LONGEST_STEP / np.sqrt(lengths))[:, None]
        longest = max(longest, lengths.max() - np.diag(inverse) @ noise**2 / 2)
        slopes[group][:, used] += steps
        # This keeps the weights' total, to the second order.
        coefficients[group, :, 0] -= np.sum(steps * (means + steps @ covariance / 2), axis=1)
    # A step that overshot is halved.
    coefficients[worse] = (best[worse] + before.ratio.coefficients[worse]) / 2
    exact = not (setting.guarded or setting.recipe.curved)
    settled = longest < (_SETTLED if exact else _NEARLY_SETTLED) and not worse.any()
    mean_square = setting.people[0] / reached.size * np.exp(np.clip(longest, 0, 1))
    return Tilted(
        _held(setting, coefficients, mean_square),
        settled=bool(settled and (before.steps or not choosing)),
        penalties=penalties,
        covariance=reached.covariances.mean(axis=0),
        noise=reached.noise[:, 1:],
        best=(best, np.where(worse, least, duals)),
    )


def _logistic_step(setting: Setting, before: Tilted) -> Tilted:
    """Of being in the target. The weights are the odds, so their total is about the target's."""
    features, sides = setting.features, []
    for of_target in (True, False):
        request = tilt_request(setting, of_target, before.steps)
        figures = setting.total(request, setting.permit(Tilt, of_target))
        sides.append([next(request.read(each)) for each in figures])
    (target, target_noise), (trials, noise) = sides
    score, variance = (
        target.sums[0] - trials.sums[0],
        target_noise.sums[0] ** 2 + noise.sums[0] ** 2,
    )
    information = features.products(target.sums[1] + trials.sums[1], target.paired + trials.paired)
    used = np.arange(features.width) <= len(setting.rare)
    ridge = np.append(0, setting.rare * 1.0)
    floor = np.sqrt(variance[0]) * _crowding(setting) / 2
    information = floored(information[used][:, used], features.reach[used], floor) + np.diag(ridge)
    n, n_target = setting.people
    log_odds = before.ratio.coefficients[0, 0].copy()
    log_odds[0] -= before.ratio.log_sizes
    gradient = score[used] - ridge * log_odds[used]
    log_odds[used] += (step := (inverse := inverse_of(information)) @ gradient)
    log_odds[0] += (log_sizes := float(np.log(n / n_target)))
    # In the trials' standard errors, less what noise explains.
    length = step @ gradient - np.diag(inverse) @ variance[used] / 2
    return Tilted(
        _held(setting, log_odds[None, None], trials.squares[0] / n).model_copy(
            update={"log_sizes": log_sizes}
        ),
        settled=bool(before.steps and length < (0.1 if setting.guarded else _SETTLED)),
        covariance=information,
        noise=np.sqrt(variance[None, 1:]) / min(n, n_target),
    )


def _crowding(setting: Setting) -> float:
    return crowding(len(setting.features.pairs()[0]), setting.features.width)


def _held(setting: Setting, coefficients: Floats, mean_square: float) -> Ratio:
    """Under a guarded policy no answer, true or false, can put the weight on one person."""
    if not setting.guarded:
        return Ratio(coefficients=coefficients)
    limits = np.append(100, _STEEPEST / setting.features.reach[1:])
    usual, n = setting.outcome[0], setting.people[0]
    information = n * (usual * (1 - usual) if setting.comparison.rows.kind.is_yes_or_no else 1 / 8)
    part = np.sqrt(np.clip(mean_square, 1, max(n / 10, 1)) * max(_NOISE_SHARE * information / 2, 1))
    return Ratio(
        coefficients=coefficients.clip(-limits, limits), part=part, most=_MOST_PARTS * part
    )
