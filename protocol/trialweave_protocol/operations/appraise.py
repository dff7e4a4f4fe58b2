"""Checks of effect models: a small model from each trial, then effects in groups that it ranks."""

from typing import Self

from pydantic import NonNegativeFloat, model_validator

from trialweave_protocol.axes import Share
from trialweave_protocol.bases import Combination
from trialweave_protocol.models import PortableModel
from trialweave_protocol.operations.base import Request
from trialweave_protocol.operations.surfaces import OnAxes
from trialweave_protocol.wire import Array, Wire

GROUPS = 4


class Sketches(Wire):
    """The models carry no covariance: they only rank other trials' people."""

    effect: PortableModel
    baseline: PortableModel  # the outcome without treatment
    noise: NonNegativeFloat  # the residual variance
    shares: tuple[tuple[Share, ...], ...]  # per covariate, of each level and then of the missing


class Sketch(OnAxes[Sketches]):
    operation = "sketch"
    answer = Sketches
    discloses = (
        "Two small models, of the effect and of the outcome without treatment, with at most one "
        "public term per 10 people and secret noise in the coefficients; the residual variance, "
        "to two digits; the rough share of each category and of missing values."
    )


class Strata(Wire):
    """Equal groups in ascending order of a score. Each array has one value per group."""

    predicted: Array  # the mean score
    effects: Array
    variances: Array
    controls: Array  # the mean outcome without treatment

    @model_validator(mode="after")
    def _one_per_group(self) -> Self:
        if any(values.shape != (GROUPS,) for _, values in self):
            raise ValueError(f"there must be {GROUPS} groups")
        return self


class Stratified(Wire):
    """A ranking is left out where it would give some group too few people of an arm."""

    by_effect: Strata | None = None
    by_baseline: Strata | None = None


class Scores(Wire):
    effect: Combination
    baseline: Combination


class Stratify(Request[Stratified]):
    operation = "stratify"
    answer = Stratified
    discloses = (
        "For each quarter of the trial, ranked by predicted effect and again by predicted outcome: "
        "the mean prediction, the effect, its variance and the controls' mean outcome. Each has "
        "secret noise as large as any one person's part. No count or cut point leaves."
    )

    scores: Scores | None = None  # if None, each part of the trial is ranked by the earlier parts

    @model_validator(mode="after")
    def _of_the_covariates(self) -> Self:
        terms = (*self.scores.effect.terms, *self.scores.baseline.terms) if self.scores else ()
        if any(f.covariate >= len(self.rows.covariates) for term in terms for f in term):
            raise ValueError("a score must be a function of the rows' covariates")
        return self
