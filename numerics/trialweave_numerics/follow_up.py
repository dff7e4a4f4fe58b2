"""Which trials cannot show by themselves whether their follow-up reaches the horizon."""

from collections.abc import Mapping

from trialweave_protocol.layout import has_pseudo_values
from trialweave_protocol.operations.standing import SURELY_SOMEONE, Overview
from trialweave_protocol.permits import Permit
from trialweave_protocol.record import Record

NEARLY_ALL, _NOTABLE_SHARE = 0.8, 0.05  # of the people
_FEWEST_TRIALS = 3  # one or two never fail the others
# People in an arm. Fewer seldom have enough censored to raise a doubt, so those that do would be
# picked for having nobody left.
_SMALL_ARM = 10


def judged_together(record: Record, permit: Permit) -> list[str]:
    """The small trials and those in doubt, if they matter. A lone trial has its own verdict."""
    overviews = record.roster.answering(permit)
    if not has_pseudo_values(permit.rows) or len(overviews) < 2:
        return []
    names = [name for name, each in overviews.items() if _cannot_show(each)]
    least = _NOTABLE_SHARE if len(names) >= _FEWEST_TRIALS else NEARLY_ALL
    return names if share_of(names, overviews) > least else []


def share_of(names: list[str], overviews: Mapping[str, Overview]) -> float:
    people = {name: sum(each.people) for name, each in overviews.items()}
    return sum(people[name] for name in names) / max(sum(people.values()), 1)


def _cannot_show(overview: Overview) -> bool:
    # Exact counts are cut where blurred ones are, or only trials with nobody left would be picked.
    few = any(each < SURELY_SOMEONE for each in overview.follow_up[: len(overview.people)])
    return few or overview.few_followed or not overview.large or min(overview.people) < _SMALL_ARM
