"""A trial's part in transport: its outcome models, and its rows weighted to a target."""

from typing import Generic, Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from trialweave_protocol.bases import Basis
from trialweave_protocol.features import Features
from trialweave_protocol.operations.base import Answer, MaskedRequest, Participants, Request
from trialweave_protocol.wire import Array, Floats, Wire

MOST_FOLDS = 20

Numbers = tuple[float, ...]  # for an optional field, as an array cannot be compared with a default
Candidate = Literal["linear", "ridge", "splines", "forest", "boosting", "lasso", "neighbours"]


class Level(NamedTuple):
    """A subgroup: one level of a category that the rows name among their moderators."""

    covariate: str
    level: NonNegativeInt


class ModelRequest(Request[Answer], Generic[Answer]):
    """A request that rests on the trial's outcome models. With no learners they are regressions."""

    folds: int = Field(ge=1, le=MOST_FOLDS)
    learners: tuple[Candidate, ...] = Field(default=(), max_length=7)
    # Of a survival outcome: the time event-free up to the horizon, not the chance of reaching it.
    restricted_mean: bool = False


class ArmModels(Wire):
    """A model per arm: an intercept, and coefficients of the terms, the products and the basis."""

    logistic: bool
    treated: Array
    control: Array
    withheld: tuple[str, ...] = ()  # terms whose coefficients are fixed at 0
    products: Features | None = None
    basis: Basis | None = None
    shares: tuple[float, ...] = ()  # of the super learner's candidates

    @property
    def linear(self) -> bool:
        return not (self.logistic or self.products or self.basis)


class FitArms(ModelRequest[ArmModels]):
    operation = "fit-arms"
    answer = ArmModels
    discloses = (
        "One small model of the outcome in each arm: a regression's coefficients, or a copy of the "
        "super learner with at most one coefficient per 10 people, and its candidates' shares."
    )


class Contrast(Wire):
    """Two means. Variances are from this trial's sampling alone."""

    treated: float
    control: float
    variance: float  # of the difference
    arm_variances: Array
    df: PositiveInt
    # On the target's means of the terms and features, which carry the target's sampling error.
    slopes: Array  # of the difference
    control_slopes: Array

    @property
    def covariance(self) -> Floats:
        between = (self.arm_variances.sum() - self.variance) / 2
        return np.where(np.eye(2, dtype=bool), self.arm_variances, between)


class Trend(Wire):
    """How each arm's mean changes along the terms and features, by an unweighted regression."""

    slopes: Array  # columns × (treated, control)
    root: Array  # coarsened; root.T @ root holds the columns' centred cross-products
    shift: Array  # how far the weights moved the columns' means, coarsened


class Weighing(Wire):
    participants: Participants
    unadjusted: Contrast
    weighted: Contrast
    # What imputation and the doubly robust estimate add to the target's average of the released
    # models. Unless `relayed`, there is no such average and these are the whole estimates.
    imputed: Contrast
    residual: Contrast
    relayed: bool
    reaches: bool  # if not, every contrast is for a population with the means in `reached`
    reached: Numbers = ()  # coarsened; none where the weights match the target's exactly
    trend: Trend | None = None
    effective_size: int
    effective_arms: tuple[int, int]
    mass: float = 0.0  # of logistic weights: the number of target people that they stand for


class Weigh(ModelRequest[Weighing]):
    operation = "weigh"
    answer = Weighing
    discloses = (
        "The number of people analysed in each arm, with losses as a band; each arm's mean "
        "outcome, plain and weighted to the target, with variances and slopes; the weights' "
        "effective sample size; and, coarsened, the weighted covariate means and the covariates' "
        "covariance. The same for each of the plan's subgroups. No weight leaves."
    )

    target_means: Array  # of the terms, then of the features
    target_size: PositiveInt = 1
    features: Features | None = None
    tuned: bool = False  # whether held-out loss decides how closely the features are matched
    membership: Numbers = ()  # logistic coefficients, to use instead of balancing
    by_arm: bool = False  # each arm is weighted to the target by itself
    relayed: bool = True  # whether the target averages this trial's models
    partial: bool = False  # the trial may stop short of the target, and tells its trend
    within: Level | None = None

    @model_validator(mode="after")
    def _fits_the_rows(self) -> Self:
        terms, features = len(self.rows.terms), self.features
        if self.target_means.shape != (terms + len(features.listed if features else ()),):
            raise ValueError("the target needs one mean per term and feature")
        require_one_per_term(self.rows.terms, features, self.membership)
        return self


class SumArms(MaskedRequest):
    """Four pairs, by arm: the people; then, each person counted inversely to their arm's share of
    the trial, the outcomes, their squares, and those inverse shares."""

    operation = "sum-arms"
    discloses = (
        "Only if the trial has too few events to answer alone, or anchors trials that have: its "
        "share of a masked sum of each arm's size, outcomes and squared outcomes. The anchor adds "
        "secret noise."
    )

    restricted_mean: bool = False


def require_one_per_term(terms: list[str], features: Features | None, membership: Numbers) -> None:
    if features and len(features.centres) != len(terms):
        raise ValueError("the features need one centre per term")
    if len(membership) not in (0, 1 + len(terms)):
        raise ValueError("membership needs an intercept and one coefficient per term")
