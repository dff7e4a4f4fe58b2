"""Small analyses that between them use every operation. The audit fails if one is missed.

Each is run on `audit_sites`, whose `target` can stand for a target or a registry, and whose
`centre` column can be a cluster or a stratum. The covariates are `age`, `bmi` and `sex`.
"""

# These are run on trials of eight, since only then is `gauge` asked.
AT_TINY_TRIALS = "tiny", "tiny-events"
# These are run on trials that lack a quarter of their outcomes, and of `age`, with some censored.
WITH_GAPS = "visits", "jumps", "kept", "weighted", "imputed"
WITH_GAPS += "cate-censored", "cate-dropouts", "fusion-censored"
# These are run where one trial never collected `bmi`, since only then is `relate` asked.
WITHOUT_BMI = ("transport-logistic",)
_JUMPING = {"missing_outcomes": "jump-to-reference"}
_IMPUTED = {"missing_outcomes": "impute", "missing_covariates": "impute"}

_BAD_EVENT = {"column": "y", "type": "binary", "event": 1, "no_event": 0, "better": "lower"}

# By name: the type of outcome, and the analysis's options.
ANALYSES = {
    # Meta-analysis
    "two-stage": ("binary", {"method": "two-stage", "moderators": ["age", "sex"]}),
    "one-stage": ("survival", {"method": "one-stage", "moderators": "age"}),
    "one-stage-robust": (
        "continuous",
        {"method": "one-stage", "adjust": "bmi", "variance": "robust"},
    ),
    "network": ("binary", {"method": "network", "moderators": "age"}),
    "network-of-means": ("continuous", {"method": "network", "adjust": "age"}),
    "tiny": ("continuous", {"method": "two-stage", "moderators": "age", "adjust": "sex"}),
    "tiny-events": ("survival", {"method": "one-stage"}),
    "subgroups": ("binary", {"method": "subgroups", "moderators": ["age", "sex"]}),
    # Missing values
    "visits": ("repeated", {"method": "two-stage", "moderators": "age"}),
    "jumps": ("repeated", {"method": "one-stage", "sites": ["s2", "s3"], **_JUMPING}),
    "kept": ("survival", {"method": "network", "moderators": "age"}),
    "weighted": ("binary", {"method": "one-stage", "adjust": "age", "missing_outcomes": "weight"}),
    "imputed": ("binary", {"method": "two-stage", "moderators": "age", **_IMPUTED}),
    "levels": ("ordinal", {"method": "two-stage", "adjust": "age"}),
    "counts": ("count", {"method": "one-stage", "moderators": "sex"}),
    "rates": ("count", {"method": "transport", "target": "target"}),
    # The hierarchical learner
    "cate": ("continuous", {"method": "cate"}),
    "cate-events": ("binary", {"method": "cate", "diagnostics": False}),
    "cate-counts": ("count", {"method": "cate", "diagnostics": False}),
    "cate-censored": ("survival", {"method": "cate", "horizon": 200, "diagnostics": False}),
    "cate-dropouts": ("repeated", {"method": "cate", "diagnostics": False}),
    "rule": ("binary", {"method": "rule", "outcome": _BAD_EVENT}),
    # Other aggregations
    "tan-tree": ("binary", {"method": "cate", "aggregation": "tan-tree", "learner": "linear"}),
    "stacking": ("continuous", {"method": "cate", "aggregation": "stacking", "borrowers": "s2"}),
    "lines": ("binary", {"method": "cate", "aggregation": "meta-analysis"}),
    "pooled": ("binary", {"method": "cate", "aggregation": "complete-pooling", "sites": "s0"}),
    # Transport
    "transport": ("binary", {"method": "transport", "target": "target"}),
    "transport-logistic": (
        "continuous",
        {"method": "transport", "target": "target", "weights": "logistic", "cluster": "centre"},
    ),
    "transport-learned": (
        "survival",
        {"method": "transport", "target": "target", "weights": "learned", "horizon": 200},
    ),
    # Fusion
    "fusion": ("continuous", {"method": "fusion", "observational": "target"}),
    "fusion-censored": (
        "survival",
        {"method": "fusion", "observational": "target", "horizon": 200, "estimator": "shrinkage"},
    ),
}
