"""Ways to carry sealed bytes to the sites and back, behind one interface."""

from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, Protocol

from trialweave_protocol.errors import InputError
from trialweave_protocol.keys import MOST_SITES
from trialweave_protocol.sections import suggest

if TYPE_CHECKING:
    from trialweave_protocol.plan import Plan


class Exchange(Protocol):
    def deliver(self, messages: Mapping[str, bytes]) -> Iterator[tuple[str, bytes]]:
        """Send each named site its message, and yield (site, reply) as replies arrive.

        The wait is bounded: a site that stays silent is simply never yielded. A message may be
        sent more than once, since a site answers a repeat from its ledger.
        """
        ...


def require_few_sites(sites: Collection[str]) -> None:
    if len(sites) > MOST_SITES:
        raise InputError(
            f"{len(sites):,} sites are more than the limit of {MOST_SITES:,}. "
            "Combine small ones, such as a trial's centres, into one site."
        )


def require_named_sites(plan: "Plan", sites: Collection[str]) -> None:
    require_few_sites(sites)
    for analysis, options in plan.analyses.items():
        for site in set(options.named_sites) - set(sites):
            raise InputError(
                f"analyses.{analysis}: there is no site {site!r}; {suggest(site, sites)}"
            )
