"""The order of a regression's columns and of a pool's sums, on which both sides rely."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np

from trialweave_protocol.operations.products import PooledProducts
from trialweave_protocol.operations.regress import Score
from trialweave_protocol.operations.standing import Withheld
from trialweave_protocol.permits import Permit
from trialweave_protocol.variables import Rows
from trialweave_protocol.wire import Flags, Floats

OVERALL, MODERATED, DIFFERENCES = "overall", "moderated", "differences"


def pooled_rows(permits: Iterable[Permit]) -> dict[str, Rows]:
    """The rows of the regressions that pool small trials, by their digest."""
    operations = Score.operation, PooledProducts.operation
    return {each.rows.digest(): each.rows for each in permits if each.operation in operations}


def width_of(rows: Rows) -> int:
    """Treatment, its interaction with each moderating term, and each term."""
    return 1 + len(rows.moderating_terms) + len(rows.terms)


def main_columns(rows: Rows) -> Flags:
    return np.arange(width_of(rows)) > len(rows.moderating_terms)


def kept_columns(rows: Rows, withheld: Withheld, moderated: bool) -> Flags:
    interactions = [moderated and t not in withheld.interactions for t in rows.moderating_terms]
    return np.array([True, *interactions, *(term not in withheld.main for term in rows.terms)])


def has_differences(rows: Rows) -> bool:
    """Whether a linear model is fitted too, since predictions are risk differences."""
    return rows.binary and rows.family != "linear"


def model_names(rows: Rows, first_round: bool) -> list[str]:
    moderated = [MODERATED] * bool(rows.moderators)
    return [OVERALL, *moderated, *[DIFFERENCES] * (first_round and has_differences(rows))]


@dataclass(frozen=True)
class Tally:
    """What every one of a pool's sums begins with."""

    n: int
    treated: int
    trials: int  # that have rows
    clusters: int
    totals: Floats  # of the moderating terms; 0 for those that the anchor withholds

    def pack(self, *stacks: Floats) -> Floats:
        """Followed by one triangle of each of some stacked symmetric matrices."""
        counts = self.n, self.treated, self.trials, self.clusters
        triangles = (stack[..., np.tri(stack.shape[-1], dtype=bool)].ravel() for stack in stacks)
        return np.hstack([counts, self.totals, *triangles])

    @classmethod
    def unpack(cls, sums: Floats, rows: Rows) -> tuple[Self, Floats]:
        """And the matrices, in pairs: cross-products with the outcome, and a padded meat."""
        counts, totals, rest = np.split(sums, [4, 4 + len(rows.moderating_terms)])
        lower = np.tri(width_of(rows) + 1, dtype=bool)
        triangles = rest.reshape(-1, 2, np.count_nonzero(lower))
        pairs = np.empty((len(triangles), 2, *lower.shape))
        pairs[..., lower] = pairs.mT[..., lower] = triangles
        n, treated, trials, clusters = map(round, counts)
        return cls(n, treated, trials, clusters, totals), pairs

    def means(self, rows: Rows) -> dict[str, float]:
        return dict(zip(rows.moderating_terms, (self.totals / self.n).tolist(), strict=True))
