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


class Result(AnalysisResult):
    aggregation: str
    trials: Mapping[str, CateTrial]
    models: dict[str, PortableModel]  # by trial
    # One model whose variance is that of a new setting, or several to meta-analyse per profile.
    new_setting: list[PortableModel]
    new_setting_df: int | None = None  # below 1, the trials are too few for a prediction interval
