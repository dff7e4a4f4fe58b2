"""The hierarchical learner: a sparse shared effect surface, and each site's deviation from it.

Public, so known to both sides: `axes`, `shapes`, `vocabulary` and `reference`.
At a site: `people`, `search`, `working`, `noise`, `screening` and `moments`.
At the coordinator: `dictionary`, `averaging`, `surface`, `deviations`, `apart`,
`assembly` and `moderation`.
"""
