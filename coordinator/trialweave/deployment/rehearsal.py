"""The set-up of a federation whose parties are all containers on one machine.

One process acts for the operator and for every steward, which suits a rehearsal and nothing else.
"""

import os
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from trialweave.deployment import folder as operator
from trialweave.exchange import require_named_sites
from trialweave.running import read_plan, table_files
from trialweave_protocol.charter import MANIFEST, Charter
from trialweave_protocol.errors import InputError
from trialweave_protocol.plan import Plan
from trialweave_site import membership
from trialweave_site.drafting import draft_settings
from trialweave_site.release.approval import approve
from trialweave_site.settings import SETTINGS
from trialweave_site.simulated import find_sites
from trialweave_site.site import Site, set_up
from trialweave_tables.keyfiles import KEYS

FEDERATION, SITES, RESULTS = "federation", "sites", "results"
STEWARD = "the rehearsal"
APPROVAL_DAYS = 30


class Party(NamedTuple):
    name: str
    source: Path  # its data file, or its folder
    service: str  # its name in the few characters that Docker allows


def parties(plan: Plan, plan_file: Path, local: Path) -> list[Party]:
    sources = find_sites(local, table_files(plan_file, plan))
    require_named_sites(plan, sources)
    found: dict[str, Party] = {}
    for name, source in sorted(sources.items()):
        service = f"site-{re.sub('[^a-z0-9]+', '-', name.lower())[:40]}".rstrip("-")
        if service in found:
            service += f"--{len(found)}"
        found[service] = Party(name, source, service)
    return list(found.values())


def set_up_everyone(
    plan_file: Path, local: Path, out: Path, address: str, user: str, days: int
) -> Charter:
    """Keys and ledgers that exist are kept, so that a second `docker compose up` resumes."""
    if not (owner := re.fullmatch(r"(\d+):(\d+)", user)):
        raise InputError(f"{user!r} is not a user. Give UID:GID, as in 1000:1000.")
    plan, federation = read_plan(plan_file), out / FEDERATION
    states = {party: out / SITES / party.service for party in parties(plan, plan_file, local)}
    if not (federation / MANIFEST).exists():
        operator.create(federation, address, days)
    for gone in operator.read_charter(federation).members.sites.keys() - {p.name for p in states}:
        operator.remove(federation, gone)
    enrolments = [
        membership.write_enrolment(state if (state / KEYS).exists() else set_up(state), party.name)
        for party, state in states.items()
    ]
    charter = operator.add(federation, enrolments, mailbox=False, replace=True)
    expires = datetime.now(UTC) + timedelta(days=APPROVAL_DAYS)
    for (name, source, _), state in states.items():
        if source.is_file():
            (state / SETTINGS).write_text(draft_settings(state, name, source), encoding="utf-8")
        membership.join(state, charter, STEWARD)
        site = Site.open(state if source.is_file() else source, state)
        approve(site, plan.contract(), STEWARD, expires)
    (out / RESULTS).mkdir(exist_ok=True)
    # Docker makes a missing mount point as root, and no other container runs as root.
    for path in (out, *out.rglob("*")):
        os.chown(path, int(owner[1]), int(owner[2]), follow_symlinks=False)
    return charter
