"""Moments of the covariates, and of other sites' models over them."""

import numpy as np

from trialweave_protocol.operations.base import Participants, RelayRequest, Request
from trialweave_protocol.operations.weigh import FitArms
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
    """The covariance is of the rows' terms followed by each model's effect."""

    n: int
    withheld: tuple[int, ...] = ()  # models that single a person out; their figures read 0
    treated: Array  # each model's mean outcome under treatment
    control: Array
    deviations: Array
    correlation_root: Array  # coarsened, with at most one column per 10 people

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
        "For each trial's outcome model, its average prediction over this site's people, and the "
        "coarsened covariance of those predictions and the covariates."
    )
