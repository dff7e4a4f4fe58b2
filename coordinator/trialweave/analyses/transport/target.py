"""The target, in words, and whether there is one."""

from collections.abc import Mapping

from trialweave.analyses.steps import Failure
from trialweave_protocol.plan.transport import Transport
from trialweave_protocol.variables import Range, Selection


def in_words(options: Transport) -> str:
    if options.table:
        return "the published population"
    sites, filters = options.people.sites, options.people.cohort
    where = " and ".join(f"{column} {_allowed(allowed)}" for column, allowed in filters.items())
    who = (", ".join(sites) if sites else "the sites' people") + f" with {where}" * bool(where)
    return who + f", weighted by {options.people.weights}" * bool(options.people.weights)


def _allowed(allowed: Selection) -> str:
    if not isinstance(allowed, Range):
        return " or ".join(map(str, allowed))
    ends = {"from": allowed.min, "up to": allowed.max}
    return " ".join(f"{word} {end:g}" for word, end in ends.items() if end is not None)


def cannot_answer(reasons: Mapping[str, str]) -> Failure:
    listed = "; ".join(f"{name}: {reason}" for name, reason in list(reasons.items())[:3])
    return Failure(
        f"The target cannot answer ({listed or 'the plan names no site for it'}). Check that its "
        "sites have every covariate, and enough people who pass its cohort filter."
    )
