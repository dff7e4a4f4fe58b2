"""Ways to carry sealed bytes to the sites and back, behind one interface."""

from collections.abc import Iterator, Mapping
from typing import Protocol


class Exchange(Protocol):
    def deliver(self, messages: Mapping[str, bytes]) -> Iterator[tuple[str, bytes]]:
        """Send each named site its message, and yield (site, reply) as replies arrive.

        The wait is bounded: a site that stays silent is simply never yielded. A message may be
        sent more than once, since a site answers a repeat from its ledger.
        """
        ...
