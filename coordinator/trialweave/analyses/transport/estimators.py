"""The four estimators, of all the trials together and of each by itself.

A pair is of the control's mean and the treated's, in that order.
"""

from collections.abc import Iterator, Mapping

import numpy as np
from scipy.special import chdtrc

from trialweave.analyses.results import critical_value
from trialweave.analyses.transport.result import Agreement, ArmsEstimate, Ratio
from trialweave.analyses.transport.transported_effects import Carried
from trialweave_numerics.transport import regressions, tilting
from trialweave_numerics.transport.averages import averaged, linear_slopes
from trialweave_numerics.transport.heterogeneity import DIFFERENCE, spread_of
from trialweave_numerics.transport.noisy_products import floored
from trialweave_numerics.transport.setting import Setting
from trialweave_numerics.transport.uncollected import scatter_of, unseen_variances
from trialweave_protocol.operations.weigh import ESTIMATORS, Alone
from trialweave_protocol.wire import Floats

SIGNIFICANCE = 0.05
ORDER = ("unadjusted", "imputation", "weighting", "doubly_robust")
_FAR_APART = 3.0  # standard errors of a difference between two estimators


def estimates(carried: Carried, random_effects: bool = False) -> dict[str, ArmsEstimate]:
    """With random effects if they are asked for here, or in the plan."""
    setting, means = carried.setting, _means(carried)
    random_effects |= setting.recipe.pooling == "reml"
    average, noise, divisors = averaged(setting), _noise(carried), _divisors(carried)
    target = [0, average.modelled, average.modelled, average.weighted]
    spread, own_df, found = spread_of(setting), _degrees_of_freedom(carried), {}
    unseen, unseen_doubt = _unseen(carried)
    for place, key in enumerate(ESTIMATORS):
        control, treated, both = carried.totals.variances[place]
        sampling = floored(np.array([[control, both], [both, treated]]), np.ones(2), 0)
        own = sampling / np.outer(divisors[place], divisors[place]) + noise[place]
        # The unadjusted one is about these trials' own people, so their differences add no doubt.
        tau2 = spread.tau2 * bool(place and random_effects)
        between = tau2 * carried.concentration
        covariance = own + target[place] + between * np.outer(DIFFERENCE, DIFFERENCE) / 4
        covariance += unseen * bool(place)
        # Satterthwaite: the trials' variance, and the one between them, are themselves estimated.
        within, whole = (DIFFERENCE @ each @ DIFFERENCE for each in (own, covariance))
        doubt = within**2 / own_df + between**2 / max(len(spread.trials) - 1, 1)
        doubt += unseen_doubt * bool(place)
        df = max(min(whole**2 / doubt, 1e6), 1) if doubt else own_df
        shown = tau2 if len(setting.trials) > 1 else None
        found[key] = _estimate(setting, means[place], covariance, df, shown)
    return {key: found[key] for key in ORDER}


def disagreeing(carried: Carried, found: Mapping[str, ArmsEstimate]) -> Iterator[str]:
    """Those further from the doubly robust estimate than chance, and its own error, explain."""
    best, noise = found["doubly_robust"], _noise(carried) @ DIFFERENCE @ DIFFERENCE
    for place, sampling in enumerate(carried.totals.disagreements, 2):
        error = np.sqrt(max(sampling, 0) / carried.mass**2 + noise[1] + noise[place])
        if abs(found[ESTIMATORS[place]].estimate - best.estimate) > max(
            _FAR_APART * error, best.se
        ):
            yield ESTIMATORS[place]


def own_estimates(carried: Carried, alone: Alone) -> dict[str, ArmsEstimate]:
    """A trial's own. The target adds to its error what it adds to that of all the trials."""
    found, df = {}, max(min(alone.effective[2] - 2, _degrees_of_freedom(carried)), 1)
    for place, key in enumerate(alone.estimators):
        pair = slice(2 * place, 2 * place + 2)
        if (own := alone.means.covariance[pair, pair]).any():
            covariance = own + averaged(carried.setting).modelled * bool(place)
            found[key] = _estimate(carried.setting, alone.means.values[pair], covariance, df)
    return {key: found[key] for key in ORDER if key in found}


def agreement(effects: Floats, variances: Floats, what: str) -> Agreement | None:
    if len(effects) < 2:
        return None
    mean = np.average(effects, weights=1 / variances)
    q, df = np.sum((effects - mean) ** 2 / variances), len(effects) - 1
    p = chdtrc(df, q)
    verdict = "differ by more than" if p < SIGNIFICANCE else "differ by no more than"
    return Agreement(
        q=q, df=df, p=p, verdict=f"The {what}' effects in the target {verdict} chance explains."
    )


def _unseen(carried: Carried) -> tuple[Floats, float]:
    """The covariance from covariates that some sites lack, and its part in Satterthwaite's sum."""
    setting, covariance, doubt = carried.setting, np.zeros((2, 2)), 0.0
    for of_target in filter(setting.lacking, (False, True)):
        sizes, slopes = setting.sizes(of_target), linear_slopes(setting)
        shares = {name: n / max(sum(sizes.values()), 1) for name, n in sizes.items()}
        shares |= {} if of_target else carried.weights
        variances = unseen_variances(setting, of_target, shares) * ~setting.fixed
        covariance += (slopes.T * variances) @ slopes
        of_effect = variances * (slopes @ DIFFERENCE) ** 2
        doubt += np.sum(of_effect**2 / scatter_of(setting, of_target).sites)
    return covariance, doubt


def _divisors(carried: Carried) -> Floats:
    """Estimators × arms. The textbook doubly robust one does not divide by each arm's weight."""
    recipe, ones = carried.setting.recipe, np.ones(2)
    arms = carried.arm_masses
    whole = carried.request.people if recipe.logistic else carried.mass
    return np.array(
        [
            carried.n * ones,
            arms if recipe.by_arm else whole * ones,
            carried.request.people * ones,
            arms,
        ]
    )


def _means(carried: Carried) -> Floats:
    return carried.request.centres + np.insert(carried.totals.outcomes, 2, 0, 0) / _divisors(
        carried
    )


def _noise(carried: Carried) -> Floats:
    """Each estimator's covariance from the noise in the trials' totals."""
    setting, request = carried.setting, carried.request
    own = (np.insert(carried.noise.outcomes, 2, 0, 0) / _divisors(carried)) ** 2
    noise = own[:, :, None] * np.eye(2)
    by_arm = request.sensitivity.reshape(2, request.gradients.shape[1], -1)
    loadings = np.einsum("ac,acs->as", request.gradients, by_arm) * regressions.final(setting).noise
    noise[2] = loadings @ loadings.T
    # Weights that match noisy means miss the true ones.
    errors, slopes = tilting.final(setting).noise, request.slopes[1:]
    assert errors is not None
    if not setting.recipe.logistic:
        ours = slopes * errors.T
        theirs = slopes * tilting.target_of(setting).noise[1:, None]
        noise[3] += theirs.T @ theirs + ours.T @ ours * (np.eye(2) if len(errors) > 1 else 1)
    return noise


def _degrees_of_freedom(carried: Carried) -> float:
    """A weighted variance rests on fewer people than the weighted mean does."""
    size = carried.effective_size**2 / carried.n
    if carried.request.rows.cluster:
        size = min(size, sum(sum(each.clusters) for each in carried.setting.trials.values()))
    return max(size - 2, 2)


def _estimate(
    setting: Setting, means: Floats, covariance: Floats, df: float, tau2: float | None = None
) -> ArmsEstimate:
    def variance(contrast: Floats) -> float:
        # An arm without events has no spread, and an interval still needs some width.
        return float(max(contrast @ covariance @ contrast, 1e-12 * covariance.max(), 1e-300))

    scale = setting.comparison.rows.scale
    most, means = scale.bound, means.clip(*scale.limits)
    control_se, treated_se = (np.sqrt(variance(each)) for each in np.eye(2))
    fields = {"control": means[0], "treated": means[1], "tau2": tau2}
    if scale.limits[0] == 0 and means.min() > 0 and not scale.arbitrary_zero:
        log_ratio = np.log(means) @ DIFFERENCE
        margin = min(critical_value(df) * np.sqrt(variance(DIFFERENCE / means)), 100)
        lower, middle, upper = np.exp([log_ratio - margin, log_ratio, log_ratio + margin])
        fields["ratio"] = Ratio(estimate=middle, lower=lower, upper=upper)
    found = ArmsEstimate.of(
        means @ DIFFERENCE,
        variance(DIFFERENCE),
        df,
        control_se=control_se,
        treated_se=treated_se,
        **fields,
    )
    return found.model_copy(
        update={"lower": max(found.lower, -most), "upper": min(found.upper, most)}
    )
