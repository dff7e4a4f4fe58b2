"""What left each site."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from trialweave.report.formats import number
from trialweave.report.parts import LONG, Part
from trialweave.report.tables import Table
from trialweave.rounds.releases import Release
from trialweave_protocol.operations import requests, standing

_KINDS = "What each kind of answer holds"


def disclosures(released: Sequence[Release], policies: Mapping[str, str]) -> Iterator[Part]:
    if not released:
        return
    sites, operations = defaultdict(list), defaultdict(set)
    for each in released:
        sites[each.site].append(each)
        if each.answers:
            operations[each.operation].add(each.site)

    rows = [[name, policies.get(name, ""), *_site(own)] for name, own in sites.items()]
    headings = ["Site", "Policy", "Answers", "Sent in the clear", "Sent masked", "Refused"]
    caption = (
        "Each kind of answer that the site signed, with how many numbers it held in all. The "
        f"table “{_KINDS}” explains the kinds. A masked number cannot be read until it is added to "
        "the other sites' shares."
    )
    yield Part("Released by each site", Table.of(headings, rows), caption, len(rows) > LONG)

    meanings = {name: kind.discloses for name, kind in requests().items()}
    meanings[standing.STANDING] = standing.DISCLOSES
    earlier = "See the documentation of the version that made these results."
    rows = [
        [name, number(len(own)), meanings.get(name, earlier)] for name, own in operations.items()
    ]
    yield Part(_KINDS, Table(["Operation", "Sites", "What leaves"], rows), closed=True)
    yield from _suppressed(released)


def _site(releases: Sequence[Release]) -> list[str]:
    sent: dict[bool, dict[str, int]] = {False: defaultdict(int), True: defaultdict(int)}
    for each in releases:
        if each.answers:
            sent[each.masked][each.operation] += each.values
    refused = (f"{each.operation} ({reason})" for each in releases for reason in each.refusals)
    return [
        number(sum(each.answers for each in releases)),
        *(_joined(f"{name} ({count:,})" for name, count in own.items()) for own in sent.values()),
        _joined(refused),
    ]


def _suppressed(released: Sequence[Release]) -> Iterator[Part]:
    """Only results of format 1 have any."""
    trials = defaultdict(list)
    for each in released:
        for term in each.withheld:
            trials[f"{term} was left out of an answer to {each.operation}"].append(each.trial)
        for name in each.altered:
            trials[f"Rare or extreme values of {name} were replaced"].append(each.trial)
    if rows := [[what, _joined(names)] for what, names in sorted(trials.items())]:
        yield Part(
            "Withheld and altered", Table(["Change", "Trials"], rows), closed=len(rows) > LONG
        )


def _joined(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names))
