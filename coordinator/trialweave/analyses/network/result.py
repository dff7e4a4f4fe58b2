"""What a network meta-analysis returns, and the effects that it predicts."""

from collections.abc import Mapping
from typing import Literal

import numpy as np

from trialweave.analyses.meta.asymmetry import Funnel
from trialweave.analyses.meta.result import EffectLine, JointTest, Matrix, PooledEstimate
from trialweave.analyses.results import (
    AnalysisResult,
    Estimate,
    Interval,
    TrialResult,
    critical_value,
)
from trialweave.analyses.survival.result import SurvivalCurves
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.wire import Floats, Wire


def versus(treated: str, control: str) -> str:
    return f"{treated} vs {control}"


class Comparison(Wire):
    treated: str
    control: str
    network: Estimate
    trials: int  # that have both arms
    direct: Estimate | None = None
    indirect: Estimate | None = None
    gap: Estimate | None = None  # the direct less the indirect
    direct_share: float = 0  # of the information


class Ranking(Wire):
    p_score: float  # the mean chance of being ahead of another arm
    chances: list[float]  # of each rank, from the first
    median: int
    interval: Interval  # that holds the rank with a chance of 95%


class ArmTotals(Wire):
    trials: int
    n: int  # in the trials that say


class TrialArms(TrialResult):
    """Its estimates are against the first of its arms."""

    arms: dict[str, int]  # people, or 0 where a table does not say
    events: dict[str, int] = {}
    blurred: bool = False


class ArmEffect(EffectLine):
    """The covariance includes the variation between trials."""

    terms: tuple[str, ...]


class Result(AnalysisResult):
    estimates: Mapping[str, PooledEstimate]
    trials: Mapping[str, TrialArms]
    reference: str
    arms: dict[str, ArmTotals]  # the reference first
    tau2: float
    i2: float | None = None
    covariance: Matrix  # of each arm's effect against the reference
    heterogeneity: JointTest | None = None  # Q of the whole network
    within_designs: JointTest | None = None
    inconsistency: JointTest | None = None  # between designs
    comparisons: dict[str, Comparison]  # of every pair
    first: Literal["lower", "higher"]  # the end of the outcome that ranks first
    rankings: dict[str, Ranking]
    tests: dict[str, JointTest] = {}  # that no arm's effect varies with a moderator
    funnel: Funnel | None = None
    small_trials: int = 0  # that count through a total, and have no row
    published: list[str] = []
    horizon: float | None = None
    survival: SurvivalCurves | None = None
    profile_rows: CohortDefinition = CohortDefinition()  # the moderators alone
    effects: dict[str, ArmEffect] = {}  # by key, for the arms that can be predicted

    def controls(self) -> Mapping[str, tuple[int, int]]:
        return {
            name: (each.events[self.reference], each.arms[self.reference])
            for name, each in self.trials.items()
            if self.reference in each.events
        }

    def control_risk(self, trial: str | None) -> float | None:
        if not self.horizon:
            return super().control_risk(trial)
        return (
            self.survival.chance(self.horizon, self.measure, self.reference)
            if self.survival
            else None
        )

    def by_comparison(self) -> dict[str, "Result"]:
        """For each arm against the reference, a result that predicts that effect alone."""
        keys = [versus(arm, self.reference) for arm in list(self.arms)[1:]]
        own = {key: {key: self.effects[key]} if key in self.effects else {} for key in keys}
        return {key: self.model_copy(update={"effects": own[key]}) for key in keys}


def predict(result: Result, covariates: Floats, trial: str | None) -> tuple[Floats, Floats, float]:
    """The effect in a new trial, its variance, and the multiple of its error for 95% limits."""
    if not result.effects:
        return np.full(len(covariates), np.nan), np.full(len(covariates), np.nan), np.nan
    [line], rows = result.effects.values(), result.profile_rows
    columns, known = rows.expand(covariates), np.isin(rows.terms, line.terms)
    design = np.column_stack([np.ones(len(columns)), columns[:, known] - line.origin])
    # A level that no trial could estimate has no effect to give.
    design[(columns[:, ~known] != 0).any(axis=1)] = np.nan
    variance = np.einsum("ij,ij->i", design @ line.covariance, design)
    return design @ line.coefficients, variance, critical_value(line.df)
