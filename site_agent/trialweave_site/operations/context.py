"""All that an operation is given. It has no way to reach a key or the network."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from trialweave_protocol.operations.standing import Withheld
from trialweave_protocol.wire import Floats
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.cohort.dataset import Dataset
from trialweave_site.release.policy import Policy

Result = TypeVar("Result")


class Summands(NamedTuple):
    """What a masked operation returns; the gate masks it."""

    values: Floats
    columns: int  # of the design behind the values, which decides whether they are wide


@dataclass(frozen=True)
class Context:
    cohort: Cohort
    policy: Policy
    random: Callable[[str], np.random.Generator]  # a secret stream for each purpose
    memory: dict[Hashable, Any]
    withheld: list[str] = field(default_factory=list)  # parts refused, for the site's own log
    received: Sequence[Any] = ()  # the answers in the request's `models`, verified and parsed
    anchor: Withheld = field(default_factory=Withheld)  # in a masked sum, what the anchor withholds
    anchoring: bool = False  # whether this trial is that anchor
    # For the integrity checks: the cells as they were read, and streams that ignore the row set.
    dataset: Dataset | None = None
    lasting_random: Callable[..., np.random.Generator] | None = None

    def remember(self, compute: Callable[..., Result], *arguments: Hashable) -> Result:
        """`compute(self, *arguments)`, worked out once for this cohort. A restart forgets it."""
        key = compute, arguments
        if key not in self.memory:
            self.memory[key] = compute(self, *arguments)
        return self.memory[key]

    def seed(self, purpose: str) -> int:
        return int(self.random(purpose).integers(2**31))
