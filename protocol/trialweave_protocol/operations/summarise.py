"""Moments of the covariates, and of other sites' models over them."""

from typing import Self

import numpy as np
from pydantic import model_validator

from trialweave_protocol.features import Features
from trialweave_protocol.operations.base import Participants, RelayRequest, Request
from trialweave_protocol.operations.weigh import FitArms, Level, Numbers, require_one_per_term
from trialweave_protocol.wire import Array, Floats, Wire


class Summary(Wire):
    """Of the rows' terms, over the people who have each."""

    participants: Participants
    means: Array
    deviations: Array
    withheld: tuple[str, ...] = ()  # terms that too few people have; their moments read 0


class Summarise(Request[Summary]):
    operation = "summarise"
    answer = Summary
    reads_outcome = False
    discloses = (
        "The number of people analysed, each number's mean and standard deviation, and each "
        "category's shares."
    )


class Evaluation(Wire):
    """The covariance is of the terms, the features, each model's effect and each one's control."""

    n: int
    means: Array  # of the terms and, coarsened, of the features
    withheld_features: tuple[int, ...] = ()  # their figures read 0
    withheld: tuple[int, ...] = ()  # models that single a person out; their figures read 0
    treated: Array  # each model's mean outcome under treatment
    control: Array
    deviations: Array
    correlation_root: Array  # coarsened, with at most one column per 10 people
    shuffled: tuple[str, ...] = ()  # covariates whose link to the subgroup is hidden

    @property
    def covariance(self) -> Floats:
        correlation = self.correlation_root @ self.correlation_root.T
        np.fill_diagonal(correlation, 1)
        return correlation * np.outer(self.deviations, self.deviations)


class Evaluate(RelayRequest[Evaluation]):
    operation = "evaluate"
    answer = Evaluation
    relays = FitArms
    reads_outcome = False
    discloses = (
        "For each trial's outcome model, its average prediction over this site's people; coarsened "
        "averages of squares, products and waves of the covariates, at most one per 10 people; and "
        "the coarsened covariance of all these. The same, with the covariates' means, for each of "
        "the plan's subgroups."
    )

    features: Features | None = None
    membership: Numbers = ()  # if given, the features are that logistic model's scores
    within: Level | None = None

    @model_validator(mode="after")
    def _fits_the_rows(self) -> Self:
        require_one_per_term(self.rows.terms, self.features, self.membership)
        return self
