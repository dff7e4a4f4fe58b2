"""A contract in plain words: what may leave, about whom, and to whom."""

from collections.abc import Iterator

from trialweave_protocol.operations import standing
from trialweave_protocol.permits import Contract, Permit, Sites
from trialweave_protocol.variables import Range, Rows


def disclosures(contract: Contract, site: str | None = None) -> Iterator[str]:
    """Lines of text, for one site or for all."""
    permits = contract.permits + contract.checks if site is None else contract.permits_of(site)
    order = list(dict.fromkeys((each.analysis, each.rows.digest()) for each in permits))
    yield f"On approval, to the coordinator and the plan's other sites: {standing.DISCLOSES}"
    last = None
    for permit in sorted(permits, key=lambda p: order.index((p.analysis, p.rows.digest()))):
        if last != (permit.analysis, permit.rows):
            last = permit.analysis, permit.rows
            yield ""
            columns = ", ".join(permit.rows.columns)
            yield f"{permit.analysis} reads {columns}, for {_people(permit.rows)}."
        yield f"  - {_permit(permit, site)}"


def _permit(permit: Permit, site: str | None) -> str:
    source = "" if site else f" from {_sites(permit.sites)}"
    others = "" if permit.recipients.only == () else f" and {_sites(permit.recipients)}"
    times = "once" if permit.calls == 1 else f"up to {permit.calls} times"
    form = ", masked" if permit.masked else ""
    form += ", differentially private" if permit.steered else ""
    discloses = permit.kind.discloses
    return f"{permit.operation} ({times}{form}){source} to the coordinator{others}: {discloses}"


def _sites(sites: Sites) -> str:
    named = "every site" if sites.only is None else ", ".join(sites.only)
    return f"{named} but {', '.join(sites.without)}" if sites.without else named


def described(rows: Rows) -> str:
    """Who is in a cohort."""
    needed = f" with {', '.join(rows.covariates)}" if rows.complete and rows.covariates else ""
    return f"“{_people(rows)}{needed}”"


def _people(rows: Rows) -> str:
    filters = [
        f"{column} is from {_bound(allowed.min)} to {_bound(allowed.max)}"
        if isinstance(allowed, Range)
        else f"{column} is {' or '.join(map(str, allowed))}"
        for column, allowed in rows.cohort.items()
    ]
    return f"people whose {' and '.join(filters)}" if filters else "everyone"


def _bound(bound: float | None) -> str:
    return "any value" if bound is None else f"{bound:g}"
