"""The hierarchical learner: a sparse shared effect surface, and each trial's deviation from it.

At a site: `trial_fits`. At the coordinator, in the order of use: `moderation`, `population`,
`calibration`, `working_model`, `looks`, `fitting`, `surface`, `deviations`, `outlying_trials` and
`assembly`. The terms and the sampler over them are in `terms`.
"""
