"""Masked totals from which a meta-analysis is fitted to all trials, however small."""

from typing import Literal

import numpy as np

from trialweave_protocol.layout import has_pseudo_values, number_terms
from trialweave_protocol.operations.base import TotalRequest
from trialweave_protocol.wire import Array, Floats, Wire

OCTAVES = np.arange(-23, 41)  # a size is in octave k if it is at least 2^(k − 1) and under 2^k
# One person's part in an entry of the information and in a sum of squares, if theirs in a score
# is 1 and if they lie two standard deviations out.
_INFORMATION_PART, _SQUARES_PART = 0.5, 4.0
_CLUSTER_MEAT_PART = 3.0
ROUGH_PART = 2.0  # in a product of two standardised columns


class Gauge(TotalRequest):
    """Scales and a starting point, where no trial is large enough to release its own.

    The figures are Mantel and Haenszel's two sums; each arm's events; each level's people; the
    people who have each covariate, where some may not; and for each number and a measured outcome,
    three rows by octave: the count of gaps between people of one trial, and the totals of the
    positive and of the negative values, in the octave's unit. A measurement then has such totals of
    the differences from a control in each later arm, and the number of those pairs. With `slopes`
    comes a rough regression in each trial's own standard deviations: the lower triangle of the
    cross-products of any later arms, the terms and the outcome, and with a link the terms' squares.
    """

    operation = "gauge"
    briefly = "Events, counts and rough scales, if most trials are tiny"
    derived = ("slopes",)
    discloses = (
        "Nothing that can be read by itself. It is asked only if most people are in very small "
        "trials. Added to the other members' shares, it gives blurred totals over all trials: "
        "events by arm, people by level and with each covariate, each number's size and spread "
        "within a factor of two, and a rough regression on the arm and the covariates."
    )

    slopes: bool = False

    @property
    def measured(self) -> int:
        kind = self.rows.kind
        return len(number_terms(self.rows)) + ((kind.has_scale and self.linear) or kind.is_whole)

    @property
    def linear(self) -> bool:
        return self.rows.family == "linear"

    @property
    def differences(self) -> int:
        return (self.rows.arms - 1) * (self.rows.kind.has_scale and self.linear)

    @property
    def gapped(self) -> list[str]:
        return [] if self.rows.complete else list(self.rows.modelled)

    @property
    def regressed(self) -> int:
        """The regression's columns. A linear one is within arms."""
        return (len(self.rows.terms) + (1 if self.linear else self.rows.arms)) * self.slopes

    def parts(self) -> Floats:
        levels = len(self.rows.terms) - len(number_terms(self.rows)) + len(self.gapped)
        by_octave = len(OCTAVES) * (3 * self.measured + 2 * self.differences)
        crossed = self.regressed * (self.regressed + 1) // 2
        crossed += len(self.rows.terms) * (self.slopes and not self.linear)
        counted = np.ones(2 + self.rows.arms + levels + by_octave + self.differences)
        return np.append(counted, np.full(crossed, ROUGH_PART))

    def about_outcome(self) -> int:
        return 2 + self.rows.arms + self.differences + max(self.regressed - 1, 0)


class Method(Wire):
    """The plan's choices, on which the model depends."""

    one_stage: bool
    pooling: Literal["reml", "dl", "common"]
    robust: bool
    within: bool = True  # whether interactions are kept to comparisons within trials
    joint: bool = False
    unstructured: bool = False
    trial_values: dict[str, dict[str, float]] = {}  # of trial-level moderators, by name and trial


class Form(Wire):
    """One model's terms, and how each trial enters it."""

    name: str
    across: tuple[str, ...] = ()  # the terms by whose means trials' effects are compared
    few: bool = False  # whether many trials have too few people or events for a fit of their own
    level: float = 0.0  # from which a random intercept is measured


class Point(Wire):
    """Where one model's likelihood is expanded, and the units of its figures."""

    form: Form
    coefficients: Array  # of the fixed effects
    covariance: Array  # theirs, for leverages
    between: Array  # of the random effects
    dispersion: float = 1.0
    basis: Array  # in which one person's part in each score is 1
    moment_parts: Array  # for each random effect, of Σu², Σuh and Σh²
    has_meat: bool
    has_squares: bool
    event_square: float = 0.0  # what one event adds to the sum of squares, however rare events are
    # Of counts: one overdispersion for all trials, a person's part in its score and information,
    # and whether the sums allow for the trials' own intercepts and effects.
    overdispersion: float = 0.0
    overdispersion_parts: tuple[float, ...] = ()
    restricted: bool = False
    own_slopes: bool = False  # whether each trial expands about its own, since none are known yet

    def parts(self, clustered: bool) -> list[Floats]:
        """In the order of the numerics' `Sums`."""
        width = len(self.coefficients)
        triangle = width * (width + 1) // 2
        return [
            np.ones(width),
            np.full(triangle, _INFORMATION_PART),
            np.full(triangle * self.has_meat, _CLUSTER_MEAT_PART if clustered else 1.0),
            np.array([max(_SQUARES_PART, self.event_square), 1.0] * self.has_squares),
            self.moment_parts.ravel(),
            np.array(self.overdispersion_parts),
            np.ones(width),
        ]


class RegressionScores(TotalRequest):
    """Each point's figures in turn, and at a horizon the small trials' follow-up."""

    operation = "regression-scores"
    briefly = "Totals for a regression, and how much the trials differ"
    derived = "means", "spreads", "points", "small", "restored"
    follows = "regress", "gauge", "regression-scores"
    discloses = (
        "Nothing that can be read by itself. Added to the other members' shares, it gives blurred "
        "totals over all trials: the regression's scores and information, and how much the trials "
        "differ. The coefficients follow from earlier answers, and no event time leaves."
    )

    method: Method
    means: dict[str, float]  # by term, over all trials
    spreads: dict[str, float]  # within a trial
    points: tuple[Point, ...]
    small: tuple[str, ...]  # trials whose follow-up is judged together
    restored: dict[str, float] = {}  # for a trial that lacks a covariate, its log odds' factor

    def parts(self) -> Floats:
        clustered = self.rows.cluster is not None
        follow_up = np.ones(2 * self.rows.arms * has_pseudo_values(self.rows))
        return np.concatenate(
            [*(p for each in self.points for p in each.parts(clustered)), follow_up]
        )

    def units(self) -> Floats:
        widths = [sum(map(len, each.parts(False))) for each in self.points]
        own = np.repeat([each.dispersion**0.5 for each in self.points], widths)
        return np.pad(own, (0, len(self.parts()) - len(own)), constant_values=1)

    def about_outcome(self) -> int:
        return sum(len(each.coefficients) for each in self.points)
