"""The hierarchical learner: a sparse shared effect surface, and each trial's deviation from it.

Public, so known to both sides: `axes`, `shapes`, `vocabulary` and `reference`.
At a site: `average`, `search`, `own`, `noise` and `screening`.
At the coordinator: `moderation`, `population`, `working`, `looks`, `dictionary`, `fitting`,
`averaging`, `surface`, `deviations`, `apart` and `assembly`.
"""
