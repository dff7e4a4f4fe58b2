"""A contract in plain words: what may leave, about whom, and to whom."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from operator import or_

from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.operations import requests, standing
from trialweave_protocol.permits import Contract, Permit, Sites
from trialweave_protocol.variables import Range


def disclosures(contract: Contract) -> Iterator[str]:
    """Lines of text, for all sites."""
    permits = contract.permits + contract.checks
    yield from readings(permits, by_site=True)
    yield ""
    yield from (f"  - {each}" for each in answers(permits))


def readings(permits: Sequence[Permit], by_site: bool = False) -> Iterator[str]:
    """A sentence for each set of variables and people, with the analyses that read it."""
    analyses: dict[str, dict[str, None]] = defaultdict(dict)
    for permit in permits:
        where = f" at {_sites(permit.sites)}" * by_site
        read = f"{', '.join(permit.rows.columns)}, for {_people(permit.rows)}{where}"
        analyses[read][permit.analysis] = None
    for read, names in analyses.items():
        yield f"{listed(names)} read{'s' * (len(names) == 1)} {read}."


def answers(permits: Sequence[Permit]) -> Iterator[str]:
    """A paragraph for each kind of answer, however many analyses ask for it."""
    yield f"{standing.DISCLOSES} (Once, to the coordinator and the plan's other sites.)"
    kinds: dict[str, list[Permit]] = defaultdict(list)
    for permit in permits:
        kinds[permit.operation].append(permit)
    everyone = {permit.analysis for permit in permits}
    for same in kinds.values():
        calls, names = sum(each.calls for each in same), dict.fromkeys(e.analysis for e in same)
        others = reduce(or_, (each.recipients for each in same))
        masked = {each.masked for each in same}
        terms = [
            "Once" if calls == 1 else f"Up to {calls} times",
            *[f"for {listed(names)}"] * (names.keys() != everyone),
            *["masked" if all(masked) else "masked or not"] * any(masked),
            "to the coordinator" + ("" if others.only == () else f" and {_sites(others)}"),
        ]
        yield f"{same[0].kind.discloses} ({', '.join(terms)}.)"


def briefly(operation: str) -> str:
    """An operation that no longer exists, as in an old log, keeps its name."""
    if operation == standing.STANDING:
        return standing.BRIEFLY
    kind = requests().get(operation)
    return (kind.briefly or kind.discloses).rstrip(".") if kind else operation


def listed(words: Iterable[str]) -> str:
    *rest, last = words
    return f"{', '.join(rest)} and {last}" if rest else last


def _sites(sites: Sites) -> str:
    named = "every site" if sites.only is None else ", ".join(sites.only)
    return f"{named} but {', '.join(sites.without)}" if sites.without else named


def described(rows: CohortDefinition) -> str:
    """Who is in a cohort."""
    needed = f" with {', '.join(rows.covariates)}" if rows.complete and rows.covariates else ""
    return f"“{_people(rows)}{needed}”"


def _people(rows: CohortDefinition) -> str:
    filters = [
        f"{column} is from {_bound(allowed.min)} to {_bound(allowed.max)}"
        if isinstance(allowed, Range)
        else f"{column} is {' or '.join(map(str, allowed))}"
        for column, allowed in rows.cohort.items()
    ]
    return f"people whose {' and '.join(filters)}" if filters else "everyone"


def _bound(bound: float | None) -> str:
    return "any value" if bound is None else f"{bound:g}"
