"""What each site released and withheld."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from trialweave.report.formats import number
from trialweave.report.parts import LONG, Part
from trialweave.report.tables import Table
from trialweave.rounds.releases import Release
from trialweave_protocol.operations import requests, standing


def disclosures(released: Sequence[Release], policies: Mapping[str, str]) -> Iterator[Part]:
    if not released:
        return
    sites, operations, suppressed = defaultdict(list), defaultdict(set), defaultdict(list)
    for each in released:
        sites[each.site].append(each)
        if each.answers:
            operations[each.operation].add(each.site)
        actions = {
            "Withheld": each.withheld,
            "Replaced rare or extreme values of": each.altered,
            "Refused": [f"{each.operation} ({reason})" for reason in each.refusals],
        }
        for action, subjects in actions.items():
            for subject in subjects:
                suppressed[f"{action} {subject}"].append(each.trial)

    rows = [_site(name, policies.get(name, ""), own) for name, own in sites.items()]
    headings = ["Site", "Policy", "Answers", "Numbers in the clear", "Masked numbers"]
    caption = (
        "A masked number cannot be read until it is added to other sites' shares. The counts come "
        "from the sites' signed answers."
    )
    table = Table([*headings, "Terms withheld", "Refusals"], rows)
    yield Part("Released by each site", table, caption, len(rows) > LONG)

    rows = [[what, _joined(trials)] for what, trials in sorted(suppressed.items())]
    table = Table(["Suppression", "Trials"], rows or [["None", ""]])
    yield Part("Withheld, altered and refused", table, closed=len(rows) > LONG)

    kinds = requests()
    rows = [
        [name, number(len(own)), kinds[name].discloses if name in kinds else standing.DISCLOSES]
        for name, own in operations.items()
    ]
    table = Table(["Operation", "Sites", "What leaves"], rows)
    yield Part("What each kind of answer holds", table, closed=True)


def _site(name: str, policy: str, releases: Sequence[Release]) -> list[str]:
    counts = [
        sum(each.answers for each in releases),
        sum(each.values for each in releases if not each.masked),
        sum(each.values for each in releases if each.masked),
        len({term for each in releases for term in each.withheld}),
        sum(len(each.refusals) for each in releases),
    ]
    return [name, policy, *map(number, counts)]


def _joined(names: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(names))
