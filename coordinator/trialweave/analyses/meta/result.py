"""What the three kinds of meta-analysis return, and the effects that they predict."""

import math
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
from scipy.special import chdtrc, fdtrc

from trialweave.analyses.meta.asymmetry import Funnel
from trialweave.analyses.meta.levels import Distribution
from trialweave.analyses.results import (
    AnalysisResult,
    Estimate,
    Interval,
    TrialResult,
    critical_value,
)
from trialweave.analyses.survival.result import SurvivalCurves
from trialweave_numerics.likelihoods import pseudo_inverse
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.errors import InputError
from trialweave_protocol.layout import Centres, key_of
from trialweave_protocol.operations.standing import Overview
from trialweave_protocol.wire import Array, Floats, Wire

FEW_TRIALS = 5  # with fewer, the variation between trials is poorly known


class PooledEstimate(Estimate):
    tau2: float | None = None
    tau2_interval: Interval | None = None
    i2: float | None = None
    q: float | None = None
    q_p: float | None = None
    weights: dict[str, float] | None = None  # of the trials that have the term
    prediction: Interval | None = None
    common: Estimate | None = None  # shown where trials are too few to estimate tau2 well
    leave_one_out: dict[str, Estimate] | None = None
    at: Centres | None = None


def prediction_interval(estimate: float, variance: float, df: float) -> Interval | None:
    """For a new trial's effect. `df` is the estimate's, of which tau2 costs one more."""
    if df < 2:
        return None
    margin = critical_value(df - 1) * math.sqrt(variance)
    return Interval(lower=estimate - margin, upper=estimate + margin)


class JointTest(Wire):
    """A chi-squared statistic. With `denominator_df`, it is referred to F once divided by `df`."""

    statistic: float
    df: int
    denominator_df: float | None = None
    p: float

    @classmethod
    def of(cls, statistic: float, df: int, denominator_df: float | None = None) -> Self:
        p = fdtrc(df, denominator_df, statistic / df) if denominator_df else chdtrc(df, statistic)
        return cls(statistic=statistic, df=df, denominator_df=denominator_df, p=p)

    @classmethod
    def wald(cls, values: Floats, covariance: Floats, denominator_df: float | None) -> Self:
        statistic = float(values @ pseudo_inverse(covariance) @ values)
        return cls.of(statistic, len(values), denominator_df)


class Matrix(Wire):
    keys: tuple[str, ...]
    values: Array

    def among(self, keys: Sequence[str]) -> Floats:
        positions = [self.keys.index(key) for key in keys]
        return self.values[np.ix_(positions, positions)]


def joint_tests(
    terms: Mapping[str, Sequence[str]], estimates: Mapping[str, Estimate], covariance: Matrix
) -> dict[str, JointTest]:
    """That the effect does not vary with each moderator, or with any; `terms` are by moderator."""
    groups = dict(terms)
    for name, own in terms.items():
        if own[-1].startswith(f"{name}'"):
            groups[f"{name} (curvature)"] = own[1:]
    if len(terms) > 1:
        groups["(all)"] = [term for own in terms.values() for term in own]
    tests = {}
    for name, group in groups.items():
        if keys := [key for key in map(key_of, group) if key in covariance.keys]:
            values = np.array([estimates[key].estimate for key in keys])
            df = min(filter(None, (estimates[key].df for key in keys)), default=None)
            tests[name] = JointTest.wald(values, covariance.among(keys), df)
    return tests


class MetaRegression(Wire):
    """What trial-level moderators leave unexplained."""

    trials: int
    tau2: float
    i2: float
    r2: float | None = None  # the share of tau2 that they explain


class Across(Wire):
    """An interaction as trials' means show it. Its gap from the one within trials is bias."""

    across: Estimate
    gap: Estimate | None = None


class EffectLine(Wire):
    """The effect where the terms are at `origin`, and then its slope in each."""

    origin: Array
    coefficients: Array
    covariance: Array
    df: float | None = None


class EffectModels(Wire):
    measure: str
    rows: CohortDefinition  # the moderators alone
    terms: tuple[str, ...]  # those of their terms that were estimated
    new_setting: EffectLine
    trials: dict[str, EffectLine]
    pooled: dict[str, str] = {}  # in 0.1.0's results, the name in `trials` of a small trial's pool


class TrialRow(TrialResult):
    """A row of the forest plot."""

    events_treated: int | None = None
    events_control: int | None = None
    exposure_treated: float | None = None  # a count's time at risk, in all, in units of `per`
    exposure_control: float | None = None
    blurred_events: bool = False
    blurred_effect: bool = False  # its overall one; any others are too, unless the policy is `open`


def arm_events(
    rows: CohortDefinition, overview: Overview, blurred: bool
) -> tuple[list[int], list[float]]:
    """Each arm's events, within what is possible, and any time at risk. Most numbers have none."""
    if rows.family != "negative-binomial" or not overview.means:
        return np.clip(overview.events, 0, overview.people[: len(overview.events)]).tolist(), []
    people = np.array(overview.people if overview.published else overview.analysed(blurred))
    times = (people[: len(overview.exposures)] * overview.exposures).clip(0).tolist()
    return [max(round(each), 0) for each in people * overview.means], times


class Result(AnalysisResult):
    estimates: Mapping[str, PooledEstimate]
    trials: Mapping[str, TrialRow]
    small_trials: int = 0  # that count as trials but have no row
    from_scores: list[str] = []  # the models for which trials' own estimates would not do
    horizon: float | None = None
    survival: SurvivalCurves | None = None
    published: list[str] = []  # the trials that came from a table
    tests: dict[str, JointTest] = {}
    covariance: Matrix | None = None  # of the estimates that come from one model
    between: Matrix | None = None  # of the trials' true effects
    heterogeneity: JointTest | None = None  # the multivariate or residual Q
    meta_regression: MetaRegression | None = None
    effect_models: EffectModels | None = None
    funnel: Funnel | None = None  # of the overall effect
    distribution: Distribution | None = None  # of an ordinal outcome, in the sites' trials

    @property
    def profile_rows(self) -> CohortDefinition:
        """What a profile must give."""
        return self.effect_models.rows if self.effect_models else CohortDefinition()

    def controls(self) -> Mapping[str, tuple[int, int]]:
        return {
            name: (each.events_control, each.n - each.treated)
            for name, each in self.trials.items()
            if each.treated and each.events_control is not None
        }

    def control_risk(self, trial: str | None) -> float | None:
        if not self.horizon:
            return super().control_risk(trial)
        return self.survival.chance(self.horizon, self.measure) if self.survival else None


def predict(result: Result, covariates: Floats, trial: str | None) -> tuple[Floats, Floats, float]:
    """The effect, its variance, and the multiple of its standard error that gives 95% limits."""
    models = result.effect_models
    if models is None:
        raise InputError(
            "Cannot predict: no trial could estimate the effect by every moderator. See the "
            "analysis's warnings, and use fewer moderators or broader levels."
        )
    line = models.trials.get(models.pooled.get(trial or "", trial or ""), models.new_setting)
    columns, known = models.rows.expand(covariates), np.isin(models.rows.terms, models.terms)
    design = np.column_stack([np.ones(len(columns)), columns[:, known] - line.origin])
    # A level that no trial could estimate has no effect to give.
    design[(columns[:, ~known] != 0).any(axis=1)] = np.nan
    variance = np.einsum("ij,ij->i", design @ line.covariance, design)
    multiple = np.nan if line.df is not None and line.df < 1 else critical_value(line.df)
    return design @ line.coefficients, variance, multiple
