"""Effects for covariate profiles, at a trial or in a new setting."""

import numpy as np

from trialweave.analyses.cate.result import Result
from trialweave.analyses.results import critical_value
from trialweave_numerics.meta_analysis import dersimonian_laird, weighted_mean
from trialweave_protocol.wire import Floats


def predict(result: Result, covariates: Floats, trial: str | None) -> tuple[Floats, Floats, float]:
    """The effect, its variance, and the multiple of its standard error that gives 95% limits."""
    if trial in result.models:
        return *result.models[trial].effect_and_variance(covariates), critical_value()
    effects, variances = np.stack(
        [model.effect_and_variance(covariates) for model in result.new_setting], axis=1
    )
    variances = np.maximum(variances, np.finfo(np.float32).tiny)
    between = dersimonian_laird(effects, variances) if len(effects) > 1 else 0
    effect, variance, _ = weighted_mean(effects, variances + between)
    df = result.new_setting_df
    return effect, variance + between, np.nan if df is not None and df < 1 else critical_value(df)
