"""The hierarchical learner: a sparse shared effect surface, and each site's deviation from it.

Both sides: `axes` and `shapes` (the public vocabulary), `screening` and `moments` (the sums).
At a site: `search` and `working`. At the coordinator: `dictionary`, `averaging`, `deviations`,
`assembly` and `moderation`.
"""
