"""What is known of a regression: its cross-products, with rows scaled to unit noise."""

from dataclasses import dataclass
from typing import Self

from trialweave_protocol.wire import Floats


@dataclass(frozen=True)
class Moments:
    gram: Floats
    cross: Floats
    total: float
    freedom: float

    @classmethod
    def of(cls, products: Floats, freedom: float) -> Self:
        """From the cross-products of the design with the outcome as its last column."""
        return cls(products[:-1, :-1], products[-1, :-1], float(products[-1, -1]), freedom)

    @classmethod
    def of_rows(cls, design: Floats, outcome: Floats) -> Self:
        return cls(design.T @ design, outcome @ design, float(outcome @ outcome), len(outcome))

    def __add__(self, other: "Moments") -> "Moments":
        total, freedom = self.total + other.total, self.freedom + other.freedom
        return Moments(self.gram + other.gram, self.cross + other.cross, total, freedom)

    def combined(self, weights: Floats) -> "Moments":
        """For new columns, each a combination of these."""
        return Moments(
            weights.T @ self.gram @ weights, self.cross @ weights, self.total, self.freedom
        )

    def steadied(self, rows: float) -> "Moments":
        """With so many more rows of pure noise, for a noise level that is known that well."""
        return Moments(self.gram, self.cross, self.total + rows, self.freedom + rows)
