"""A journal of format 1. Its finished analyses are shown as they were recorded."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from trialweave.checks.results import Checks, Group
from trialweave.results import Results
from trialweave.rounds.journal import Journal
from trialweave.rounds.records import as_recorded
from trialweave.rounds.releases import Release, releases
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.errors import InputError
from trialweave_protocol.harmonisation import Harmonisation
from trialweave_protocol.messages import Statement, Trial
from trialweave_protocol.roster import by_name


def recorded_results(journal: Journal) -> Results:
    plan, records = journal.plan(), journal.records()
    if plan.analyses.keys() - records.keys():
        raise InputError(
            f"{journal.folder.parent} holds a run that trialweave 0.1.0 did not finish. Sites no "
            "longer answer that version's questions, so run the plan in a new output folder."
        )
    signed = by_name(journal.standings())
    standings = {s.trial.site: json.loads(s.answer) for s in signed.values() if s.answer}
    return Results(
        plan=plan,
        version=next(iter(records.values())).version,
        recorded_format=1,
        plan_hash=journal.contract().plan_hash,
        rounds=journal.rounds,
        policies={site: each["policy"] for site, each in standings.items()},
        analyses={name: as_recorded(records[name]) for name in plan.analyses},
        checks={
            name: _sized(Checks.model_validate(checks), records[name].result.get("trials", {}))
            for name in plan.analyses
            if (checks := records[name].checks) is not None
        },
        released=list(_releases(journal, signed)),
        harmonised={
            site: {name: Harmonisation(**how) for name, how in each["harmonised"].items()}
            for site, each in standings.items()
            if each.get("harmonised")
        },
        simulated=journal.simulated,
    )


def _sized(checks: Checks, trials: Mapping[str, Any]) -> Checks:
    """The record has rough sizes, and the results had the analysis's own where it gave them."""

    def sized(group: Group) -> Group:
        own = trials.get(group.trial, {})
        if "treated" not in own or group.arm == "all":
            return group
        n = own["treated"] if group.arm == "treated" else own["n"] - own["treated"]
        return group.model_copy(update={"n": n, "exact": True})

    return checks.model_copy(update={"baseline": list(map(sized, checks.baseline))})


def _releases(journal: Journal, signed: Mapping[str, Statement]) -> Iterator[Release]:
    """With what that version's rules withheld or altered."""
    contract, answered = journal.contract(), list(journal.answered())
    rows = {permit.rows.digest(): permit.rows for permit in contract.permits}
    groups: dict[tuple[Trial, str], list[Statement]] = defaultdict(list)
    for _, each in answered:
        groups[each.trial, each.operation] += [each] * bool(each.answer)
    for release in releases(answered, signed, contract):
        group = [] if release.masked else groups[signed[release.trial].trial, release.operation]
        answers = [(rows.get(each.rows), json.loads(each.answer)) for each in group]
        altered = (
            n for _, each in answers for n in each.get("participants", {}).get("altered", [])
        )
        withheld = (term for each in answers for term in _withheld(release.operation, *each))
        found = {"withheld": list(dict.fromkeys(withheld)), "altered": list(dict.fromkeys(altered))}
        yield release.model_copy(update=found)


def _withheld(
    operation: str, rows: CohortDefinition | None, answer: Mapping[str, Any]
) -> list[str]:
    terms = [term for term in answer.get("withheld", []) if isinstance(term, str)]
    if operation == "regress" and rows:
        given = answer.get("moderated", {}).get("terms", [])
        terms += answer.get("unadjusted_for", [])
        terms += [f"treatment:{term}" for term in rows.moderating_terms if term not in given]
    return terms
