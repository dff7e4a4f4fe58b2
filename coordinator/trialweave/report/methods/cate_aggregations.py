"""The methods text of each aggregation, with how it departs from the paper that it is named for."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trialweave.analyses.cate.result import Result

_LEARNERS = {
    "auto": "a sparse Bayesian smoother and a causal forest, stacked by cross-fitted R-loss",
    "causal-forest": "an honest causal forest",
    "bart-s": "Bayesian additive regression trees, as an S-learner",
    "bart-t": "Bayesian additive regression trees, as a T-learner",
    "linear": "least squares with every treatment interaction",
}
_INTERVALS = (
    "Its intervals are not the learner's own: they come from its distance to the posterior draws "
    "of a Bayesian smoother."
)
_TAN = (
    "Each borrowing trial then blended the trials' models by Tan's ensemble {}. Unlike in Tan and "
    "colleagues' method, the trial used all its rows for both steps; the trees fitted each model's "
    "gap from the trial's own, and stopped within that model's error; and the blend was drawn back "
    "towards the trial's own model as far as its outcomes asked."
)
_BRANTNER = (
    "{} was then fitted to the trials' models. Unlike in Brantner and colleagues' method, the "
    "models were evaluated at synthetic profiles with independent covariates, and not at the "
    "participants' rows; and {}."
)
_STOPPING = "trees stopped within the models' own errors"
_OF_LOCAL_MODELS = {
    "tan-forest": _TAN.format("forest"),
    "tan-tree": _TAN.format("tree"),
    "stacking": (
        "Each borrowing trial then took the mixture of the models with the least R-loss on its own "
        "rows, averaged over resamples, and kept its own average effect."
    ),
    "ensemble-forest": _BRANTNER.format(
        "A forest on covariates and trial",
        f"each trial's average and the mean shape were taken out first, and {_STOPPING}",
    ),
    "ensemble-tree": _BRANTNER.format("A tree on covariates and trial", _STOPPING),
    "ensemble-lasso": _BRANTNER.format(
        "A lasso with departures by trial",
        "each departure's penalty was its standard error, and was not cross-validated",
    ),
    "minimax-regret": (
        "The models were combined in the mixture with the least worst-case regret. Unlike in "
        "Zhang, Huang and Imai's method, regret was measured on synthetic profiles like the "
        "trials' participants, and not on a target population."
    ),
    "none": "Each trial kept its own model.",
}


def fitting(result: "Result") -> list[str]:
    """All but the description of the hierarchical learner itself."""
    aggregation, name = result.aggregation, result.learner or ""
    learner = _LEARNERS.get(name, f"the {name.upper()}-learner with random forests")
    if aggregation in _OF_LOCAL_MODELS:
        return [
            f"Each trial fitted {learner}, and released a small model distilled from it.",
            _INTERVALS,
            _OF_LOCAL_MODELS[aggregation],
        ]
    if aggregation == "meta-analysis":
        return [
            "The effect was linear in the covariates, with a step where many people share a "
            "number's lowest or highest value. Its intercept and slopes varied between trials.",
            "Unlike the one-stage mixed model of Brantner and colleagues, it was fitted in two "
            "stages: each trial's regression, and then restricted maximum likelihood.",
        ]
    if result.pooled == "rows":
        indicator = "with" if aggregation == "trial-indicator" else "without"
        return [
            f"We fitted {learner} to the pooled rows, {indicator} an indicator of the trial, and "
            "released a small model distilled from it.",
            _INTERVALS,
        ]
    if result.pooled == "sums":
        sentence = "This stood in for one learner on the pooled rows, which were at several sites."
        shared = "Every trial was given the shared model, with the intervals of a new setting."
        return [sentence] + [shared] * (aggregation == "complete-pooling")
    return []
