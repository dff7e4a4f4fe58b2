"""One outcome model for each arm over all the trials, by Newton's method on masked totals.

Under the super learner, each feature and each category of rare levels has a prior variance of its
own, for the baseline and for the effect, so that those which do not matter vanish.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import block_diag

from trialweave_numerics.transport.noisy_products import crowding, floored
from trialweave_numerics.transport.setting import PEOPLE_PER_COLUMN, Setting, remembered
from trialweave_numerics.transport.uncollected import shared_fields
from trialweave_protocol.operations.weigh import ArmModels, FitArms
from trialweave_protocol.policies import OVERALL_FIGURES
from trialweave_protocol.wire import Floats, Integers

_SWEEPS = 12
_SPARSITY = 0.5  # added to a group's degrees of freedom. One column then needs two errors to stay
# Of the change over one person's part in a column: in parts of the outcome, or in log odds.
_PRIOR_SDS = 0.5, 2.5
_WIDER_FOR_LINES = 4
_LARGEST = 20.0  # likewise, whatever members answer
_SETTLED, _NEARLY_SETTLED = 1e-12, 0.5  # squared lengths of a last step, in standard errors
_LEAST_RESIDUAL = 0.1  # of the outcome's part
_SLIGHT_NOISE = 0.1  # of a score's variance
_WORTH_A_STEP = 0.8  # of the last step's noise


@dataclass(frozen=True)
class Fitted:
    models: ArmModels
    part: float  # one person's in the residuals, for the next step's noise
    settled: bool = False
    # These are of both arms' coefficients, the control's first.
    sensitivity: Floats | None = None  # to the scores
    noise: Floats | None = None  # of the scores
    residual_part: float = 0.0
    derivative: float = 1.0  # of the mean by the linear predictor, on average


def fit_request(setting: Setting, step: int) -> FitArms:
    before, products = after(setting, step), "by-arm"
    models = before.models
    if setting.is_wide(models.columns):
        products = "none" if step else "together"
    fields = {"models": models, "part": before.part, "products": products}
    shared = shared_fields(setting, of_target=False, related=step > 0)
    request = setting.permit(FitArms).request(step, **shared, **fields)
    assert isinstance(request, FitArms)
    return request


def finished(setting: Setting, steps: int) -> bool:
    return after(setting, steps).settled or steps == setting.permit(FitArms).calls


def final(setting: Setting) -> Fitted:
    steps = 1
    while not finished(setting, steps):
        steps += 1
    return after(setting, steps)


@remembered
def after(setting: Setting, steps: int) -> Fitted:
    if steps:
        if (before := after(setting, steps - 1)).settled:
            raise ValueError("the outcome models have settled")
        return _step(setting, before, steps - 1)
    # A table has no people over whom a logistic model could be averaged.
    logistic = setting.comparison.rows.kind.is_yes_or_no and not setting.recipe.table
    columns, usual = _columns(setting), setting.outcome[0]
    coefficients = np.zeros((len(columns), 2))
    coefficients[0] = np.log(usual / (1 - usual)) if logistic else usual
    models = ArmModels(columns=columns, coefficients=coefficients, logistic=logistic)
    return Fitted(models, setting.outcome[1])


def _columns(setting: Setting) -> tuple[int, ...]:
    """As many as there is room for. The weights match the others all the same."""
    terms, rare = len(setting.rare), setting.rare
    features = range(terms, terms + len(setting.features.listed) * bool(setting.recipe.learners))
    common = [term for term in setting.order if not rare[term]]
    wanted = [*common, *features, *(term for term in setting.order if rare[term])]
    rows, roster = setting.comparison.rows, setting.record.roster
    seen = roster.people(rows, setting.trials) / max(roster.everyone(rows, setting.trials), 1)
    room = (int(setting.people[0] * seen) // PEOPLE_PER_COLUMN + OVERALL_FIGURES) // 2 - 1
    if not setting.guarded:
        room = max(room, len(common))
    return (0, *sorted(1 + each for each in wanted[:room]))


def _step(setting: Setting, before: Fitted, step: int) -> Fitted:
    request, models = fit_request(setting, step), before.models
    width = len(models.columns)
    totals, noises = (_by_arm(request, a) for a in setting.total(request, setting.permit(FitArms)))
    reach = setting.features.reach[list(models.columns)]
    information = block_diag(*_information(setting, request, totals, noises))
    score = totals[:, :width].ravel()
    noise, part, n = noises[:, :width].ravel(), setting.outcome[1], setting.people[0]

    unit, mass = 1.0 if models.logistic else part, information[0, 0] + information[width, width]
    gain = score @ np.linalg.pinv(information, hermitian=True) @ score
    squares = totals[:, -1].sum() - (gain if not (step or models.logistic) else 0)
    squares = max(squares, np.linalg.norm(noises[:, -1]))
    people = n if models.logistic else max(mass - 2 * width, mass / 2, 1)
    least = part * (_LEAST_RESIDUAL if setting.guarded else 1e-6) / 2
    variance = max(squares / people, least**2)
    dispersion = 1.0 if models.logistic else variance
    # The scores vary by sampling and by the noise, and count for less where the noise is most.
    doubt = dispersion * information + np.diag(noise**2 + 1e-10 * dispersion)
    trust = np.linalg.solve(doubt, information).T
    start = after(setting, 0).models.coefficients.T.ravel()
    current = models.coefficients.T.ravel() - start
    precision, pull = trust @ information, trust @ (information @ current + score)

    to_arms = np.kron([[1, -0.5], [1, 0.5]], np.eye(width))  # from the baseline and the effect
    precision, pull = to_arms.T @ precision @ to_arms, to_arms.T @ pull
    limits = np.tile(np.append(10, 1 / reach[1:]), 2) * unit
    exact = not (setting.guarded or setting.recipe.learners)
    measured = setting.guarded and setting.comparison.rows.kind.has_one_scale
    noisy = measured and np.median(noise**2 / np.diag(information)) > _SLIGHT_NOISE * dispersion
    priors = (limits * (1e4 if exact else _PRIOR_SDS[models.logistic])) ** 2
    groups = _groups(setting, models.columns)
    if not models.logistic:
        # One line can explain it all. Held back, it would pass to features, which level off.
        priors[:width][groups[:width] < 0] *= _WIDER_FOR_LINES**2
    if noisy and not step:
        # The first step has most noise, and curves that it made up would outlast it.
        priors[groups >= 0] *= 1e-10
    priors = _learned_priors(precision, pull, priors, groups)
    posterior = to_arms @ np.linalg.inv(precision + np.diag(1 / priors))
    found = posterior @ pull
    if setting.guarded:
        found = found.clip(-_LARGEST * limits, _LARGEST * limits)
    change = found - current
    length = change @ information @ change / dispersion
    coefficients = (start + found).reshape(2, width).T
    events = setting.comparison.rows.scale.binary
    tolerance = _SETTLED if exact else _NEARLY_SETTLED
    one_step_solves = request.products == "by-arm" and not (models.logistic or exact)
    next_part = request.part
    if measured:
        # To a reader who knows the covariates, only the residual is a secret.
        left = totals[:, -1].sum() - 2 * change @ score + change @ information @ change
        error = np.linalg.norm(np.append(noises[:, -1], 2 * change * noise))
        next_part = min(2 * max(np.sqrt((max(left, 0) + error) / people), least), next_part)
    sharpens = noisy and next_part < _WORTH_A_STEP * request.part
    return Fitted(
        models.model_copy(update={"coefficients": coefficients}),
        next_part,
        settled=step > 0 and (length < tolerance or one_step_solves) and not sharpens,
        sensitivity=posterior @ to_arms.T @ trust,
        noise=noise,
        residual_part=part if events else min(2 * float(np.sqrt(variance)), next_part),
        derivative=float(np.clip(mass / n, 0, 0.25)) if models.logistic else 1.0,
    )


def _by_arm(request: FitArms, figures: Floats) -> Floats:
    shared = len(request.features.pairs(request.models.columns)[0]) * (
        request.products == "together"
    )
    return figures[: len(figures) - shared].reshape(2, -1)


def _information(
    setting: Setting, request: FitArms, totals: Floats, noises: Floats
) -> list[Floats]:
    """Of each arm. The arms were randomised, so in a wide model they share one covariance."""
    columns, features = request.models.columns, setting.features
    width, reach = len(columns), features.reach[list(columns)]
    sums, floors = totals[:, width : 2 * width], noises[:, width]
    if request.products == "by-arm":
        own = [
            features.products(s, p, columns)
            for s, p in zip(sums, totals[:, 2 * width : -1], strict=True)
        ]
        floors = floors * crowding(len(features.pairs(columns)[0]), width)
    else:
        masses = np.maximum(sums[:, 0], floors)
        own = [
            m * _covariance(setting) + np.outer(s, s) / m for s, m in zip(sums, masses, strict=True)
        ]
    return [floored(each, reach, floor) for each, floor in zip(own, floors, strict=True)]


@remembered
def _covariance(setting: Setting) -> Floats:
    """Of a wide model's columns, from the first step."""
    request, features = fit_request(setting, 0), setting.features
    total, noise = setting.total(request, setting.permit(FitArms))
    columns, by_arm = request.models.columns, _by_arm(request, total)
    width, pairs = len(columns), len(total) - by_arm.size
    sums = by_arm[:, width : 2 * width].sum(axis=0)
    mass, floor = max(sums[0], noise[width]), noise[width] * crowding(pairs, width)
    centred = features.products(sums, total[by_arm.size :], columns) - np.outer(sums, sums) / mass
    return floored(centred, features.reach[list(columns)], floor) / mass


def _groups(setting: Setting, columns: tuple[int, ...]) -> Integers:
    """Columns with the same number share a prior variance that is learned. With -1 it is not."""
    features = setting.features
    rare = np.where(setting.rare, features.categories, -1)
    owners = np.concatenate([[-1], rare, features.width + np.arange(len(features.listed))])
    own = owners[list(columns)]
    return np.append(own, np.where(own < 0, -1, own + 2 * features.width))


def _learned_priors(precision: Floats, pull: Floats, priors: Floats, groups: Integers) -> Floats:
    """MacKay's fixed point for the marginal likelihood."""
    free, given = groups >= 0, groups < 0
    if not free.any():
        return priors
    # The columns whose priors are given are taken out once, since they are most of a wide model.
    across = precision[np.ix_(given, free)]
    slopes = np.linalg.solve(precision[np.ix_(given, given)] + np.diag(1 / priors[given]), across)
    precision = precision[np.ix_(free, free)] - across.T @ slopes
    pull, widest = pull[free] - pull[given] @ slopes, priors[free]
    group, learned = np.unique(groups[free], return_inverse=True)[1], widest / 9
    for _ in range(_SWEEPS):
        covariance = np.linalg.inv(precision + np.diag(1 / learned))
        freedom = np.bincount(group, 1 - np.diag(covariance) / learned)
        squares = np.bincount(group, (covariance @ pull) ** 2)
        learned = (squares / (freedom + _SPARSITY))[group].clip(1e-10 * widest, widest)
    priors = priors.copy()
    priors[free] = learned
    return priors
