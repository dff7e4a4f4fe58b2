"""Public functions of the terms, beyond the terms themselves, on which populations are matched."""

from collections.abc import Iterable
from functools import cache
from typing import Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, NonNegativeInt, model_validator

from trialweave_protocol.wire import Array, Floats, Wire

MOST_FEATURES = 100
# Per standard deviation. Beside a line and a square, the two waves add skew and tail weight.
_FREQUENCY = 1.5


class Feature(NamedTuple):
    """The product of two standardised terms, or a wave in the first."""

    kind: Literal["product", "sine", "cosine"]
    first: NonNegativeInt
    second: NonNegativeInt


class Features(Wire):
    centres: Array  # of each term
    scales: Array
    listed: tuple[Feature, ...] = Field(default=(), max_length=MOST_FEATURES)

    @model_validator(mode="after")
    def _fits_the_terms(self) -> Self:
        if self.centres.ndim != 1 or self.scales.shape != self.centres.shape:
            raise ValueError("each term needs a centre and a scale")
        if (self.scales <= 0).any() or any(max(f[1:]) >= len(self.scales) for f in self.listed):
            raise ValueError("scales must be positive, and features must be of the terms")
        return self

    def only(self, positions: Iterable[int]) -> Self:
        return self.model_copy(update={"listed": tuple(self.listed[each] for each in positions)})

    def standardised(self, columns: Floats) -> Floats:
        return (columns - self.centres) / self.scales

    def evaluate(self, columns: Floats) -> Floats:
        """A column per feature, from a column per term."""

        @cache
        def term(place: int) -> Floats:
            return (columns[:, place] - self.centres[place]) / self.scales[place]

        values = np.empty((len(columns), len(self.listed)), order="F")
        for column, (kind, first, second) in zip(values.T, self.listed, strict=True):
            if kind == "product":
                column[:] = term(first) * term(second)
            else:
                column[:] = (np.sin if kind == "sine" else np.cos)(_FREQUENCY * term(first))
        return values
