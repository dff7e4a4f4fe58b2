"""What an outcome's class draws on to make up people, on whom a plan can be tried."""

from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
from numpy.random import Generator

from trialweave_protocol.wire import Floats

if TYPE_CHECKING:
    from trialweave_protocol.variables import Selection

Columns = dict[str, Any]  # by name, an array with a value for each person


class Synthetic(Protocol):
    random: Generator
    signal: Floats  # what each person's covariates and arm add to their outcome, in about an SD

    def horizon(self, column: str) -> float:
        """The latest at which an analysis reads this time, or 0."""

    def measured(self, column: str, scores: Floats) -> Floats:
        """Standard scores on the scale that the plan suggests for the outcome."""

    def among(self, allowed: "Selection | None") -> Any:
        """One of these values for each person."""

    def with_losses(self, values: Any) -> Any:
        """With a few blanks."""


def rounded(values: Floats) -> Floats:
    """To about four digits of their spread. Three decimals could be read as thousands."""
    digits = 3 - int(np.floor(np.log10(values.std())))
    return values.round(digits + (digits == 3))
