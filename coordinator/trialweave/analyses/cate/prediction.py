"""Effects for covariate profiles, at a trial or in a new setting."""

import numpy as np

from trialweave.analyses.cate.result import Result
from trialweave.analyses.results import Interval, critical_value
from trialweave_numerics.meta_analysis import dersimonian_laird, weighted_mean
from trialweave_protocol.wire import Floats


def predict(result: Result, covariates: Floats, trial: str | None) -> tuple[Floats, Floats, float]:
    """The effect, its variance, and the multiple of its standard error that gives 95% limits."""
    if trial and result.has_own_model(trial):
        return *result.models[trial].effect_and_variance(covariates), critical_value()
    effects, variances = np.stack(
        [model.effect_and_variance(covariates) for model in result.new_setting], axis=1
    )
    variances = np.maximum(variances, np.finfo(np.float32).tiny)
    between = dersimonian_laird(effects, variances) if len(effects) > 1 else 0
    effect, variance, _ = weighted_mean(effects, variances + between)
    df = result.new_setting_df
    return effect, variance + between, np.nan if df is not None and df < 1 else critical_value(df)


def average_in_new_setting(result: Result, people: Floats) -> Interval | None:
    """Over these people, by the one model that also gives each profile's interval there."""
    (model,), df = result.new_setting, result.new_setting_df
    if df is not None and df < 1:
        return None
    means = model.basis.evaluate(people).mean(axis=0)
    effect = float(means @ model.coefficients)
    margin = critical_value(df) * float(np.linalg.norm(means @ model.covariance_root))
    return Interval(lower=effect - margin, upper=effect + margin)
