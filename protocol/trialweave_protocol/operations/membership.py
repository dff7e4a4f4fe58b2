"""Telling a target's people from the trials' by their covariates."""

from typing import Self

from pydantic import Field, model_validator

from trialweave_protocol.features import Features
from trialweave_protocol.operations.base import Request
from trialweave_protocol.operations.weigh import Numbers, require_one_per_term
from trialweave_protocol.wire import Array, Wire

MOST_NEWTON_ROUNDS = 20
SCORE_EDGES = (-4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4)


class MembershipScore(Wire):
    """On an intercept and the standardised terms."""

    score: Array
    information_root: Array  # coarsened


class ScoreMembership(Request[MembershipScore]):
    """One Newton round. People whose rows have no treatment are the target's."""

    operation = "score-membership"
    answer = MembershipScore
    reads_outcome = False
    discloses = (
        "One weighted sum per covariate, and their coarsened cross-products, for a logistic "
        "regression of being in the target. Where some combination of categories is rare, secret "
        "weights blur every combination's count."
    )

    scaling: Features
    coefficients: Numbers = Field(min_length=1)

    @model_validator(mode="after")
    def _fits_the_rows(self) -> Self:
        require_one_per_term(self.rows.terms, self.scaling, self.coefficients)
        return self


class Histogram(Wire):
    counts: tuple[int, ...]  # below, between and above SCORE_EDGES, in multiples of k


class Tally(Request[Histogram]):
    """The score is the constant, plus each term times its slope, plus its square times its bend."""

    operation = "tally"
    answer = Histogram
    reads_outcome = False
    discloses = (
        "How many people fall in each of 14 bands of a score for resembling the target, rounded to "
        "multiples of the smallest cell."
    )

    constant: float
    slopes: Array
    bends: Array

    @model_validator(mode="after")
    def _fits_the_rows(self) -> Self:
        if not self.slopes.shape == self.bends.shape == (len(self.rows.terms),):
            raise ValueError("the score needs a slope and a bend per term")
        return self
