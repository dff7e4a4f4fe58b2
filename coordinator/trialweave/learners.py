"""The learners that sites use, for rows that you hold yourself, in scikit-learn's style.

forest = CausalForest(n_estimators=2000).fit(X, treatment, outcome)
effect, standard_error = forest.predict(X, return_std=True)
"""

from trialweave_numerics.learners.auto import AutoLearner
from trialweave_numerics.learners.bart import BartLearner
from trialweave_numerics.learners.forests import CausalForest, RegressionForest
from trialweave_numerics.learners.linear import LinearLearner
from trialweave_numerics.learners.meta import DRLearner, RLearner, SLearner, TLearner, XLearner

__all__ = [
    "AutoLearner",
    "BartLearner",
    "CausalForest",
    "DRLearner",
    "LinearLearner",
    "RLearner",
    "RegressionForest",
    "SLearner",
    "TLearner",
    "XLearner",
]
