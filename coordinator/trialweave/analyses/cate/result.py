"""What every aggregation returns."""

from collections.abc import Mapping

from trialweave.analyses.results import AnalysisResult, TrialResult
from trialweave_protocol.models import PortableModel
from trialweave_protocol.wire import Wire


class Region(Wire):
    people: str  # a description in the plan's variables
    weights: dict[str, float]


class CateTrial(TrialResult):
    learner: str | None = None  # the one that ran
    borrowed: dict[str, float] | None = None  # each trial's share in this one's model
    regions: list[Region] | None = None
    unusual: float | None = None  # the probability that its effect is unlike the other trials'


class Heterogeneity(Wire):
    p: float | None  # against no covariate modifying the effect within trials
    between_trials_p: float | None  # against equal average effects, given the covariates
    terms_per_covariate: dict[str, float] = {}  # how many of the shared effect's terms use each


class Result(AnalysisResult):
    aggregation: str
    trials: Mapping[str, CateTrial]
    models: dict[str, PortableModel]  # by trial
    # One model whose variance is that of a new setting, or several to meta-analyse per profile.
    new_setting: list[PortableModel]
    new_setting_df: int | None = None  # below 1, the trials are too few for a prediction interval
    shared: PortableModel | None = None  # the effect in the average trial
    heterogeneity: Heterogeneity | None = None
