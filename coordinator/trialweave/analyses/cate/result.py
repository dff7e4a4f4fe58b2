"""What every aggregation returns."""

from collections.abc import Mapping
from typing import Any, Literal, Self

import numpy as np
from pydantic import Field

from trialweave.analyses.cate.findings import Diagnostics
from trialweave.analyses.results import DifferenceResult, TrialResult
from trialweave.analyses.risks import Prognosis
from trialweave_protocol.models import PortableModel
from trialweave_protocol.wire import Floats, Wire


class Region(Wire):
    people: str  # a description in the plan's variables
    weights: dict[str, float]


class CateTrial(TrialResult):
    learner: str | None = None  # the one that ran
    borrowed: dict[str, float] | None = None  # each trial's share in this one's model
    regions: list[Region] | None = None
    unusual: float | None = None  # the probability that its effect is unlike the other trials'


class Heterogeneity(Wire):
    p: float | None = None  # against no covariate modifying the effect within trials
    between_trials_p: float | None = None  # against equal average effects in all trials
    terms_per_covariate: dict[str, float] = {}  # how many of the shared effect's terms use each


class Result(DifferenceResult):
    aggregation: str
    learner: str | None = None  # the one that ran, unless the aggregation is its own learner
    pooled: Literal["rows", "sums"] | None = None  # what one learner for all trials was given
    mixture: dict[str, float] | None = None  # each trial's share in the minimax-regret model
    trials: Mapping[str, CateTrial]
    models: dict[str, PortableModel]  # by trial
    # One model whose variance is that of a new setting, or several to meta-analyse per profile.
    new_setting: list[PortableModel] = Field(min_length=1)
    new_setting_df: int | None = None  # below 1, the trials are too few for a prediction interval
    shared: PortableModel | None = None  # the effect in the average trial
    without_own_model: list[str] = []  # trials that have the new setting's in `models`
    prognoses: dict[str, Prognosis] = {}  # by trial, where the effect is a difference in chances
    average_prognosis: Prognosis | None = None
    heterogeneity: Heterogeneity | None = None
    diagnostics: Diagnostics | None = None

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def has_own_model(self, trial: str | None) -> bool:
        return trial in self.models and trial not in self.without_own_model

    def prognosis(self, trial: str | None) -> Prognosis | None:
        return self.prognoses.get(trial or "", self.average_prognosis)

    def trial_averages(self) -> tuple[Floats, Floats]:
        """The average effects that trials gave alone, and their variances."""
        own = [trial.estimates["overall"] for trial in self.trials.values() if trial.estimates]
        return np.array([each.estimate for each in own]), np.square([each.se for each in own])
