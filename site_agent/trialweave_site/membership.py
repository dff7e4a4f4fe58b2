"""A site's place in a federation: the file that it sends, and the one that it accepts."""

import re
from contextlib import suppress
from pathlib import Path

from trialweave_protocol.charter import ENROLMENT, MANIFEST, Charter, Enrolment
from trialweave_protocol.envelopes import read
from trialweave_protocol.errors import InputError
from trialweave_protocol.keys import Manifest, PrivateKeys
from trialweave_site.release.approval import revoke
from trialweave_site.release.ledger import LedgerTransaction
from trialweave_site.site import ledger_of, site_keys
from trialweave_tables.keyfiles import rotate_keys
from trialweave_tables.stored import read_stored, write_public

UPDATE = "manifest.update.json"  # the latest that came with a query


def enrolment_name(site: str) -> str:
    """For the copy that is sent, since the operator gets one from every site."""
    stem = re.sub(r"[^\w-]+", "-", site).strip("-")[:50] or "site"
    return f"{stem}.{ENROLMENT}"


def write_enrolment(state: Path, name: str) -> Enrolment:
    enrolment = Enrolment.of(name, site_keys(state))
    for file in (ENROLMENT, enrolment_name(name)):
        write_public(state / file, enrolment)
    return enrolment


def offered(path: Path, name: str, keys: PrivateKeys) -> Charter:
    """A manifest that lists this site, under its own name alone."""
    charter = read_stored(Charter, path, "a federation's manifest")
    if [site for site, each in charter.members.sites.items() if each == keys.public] != [name]:
        raise InputError(
            f"{path} does not list {name!r} with this site's keys. Run `trialweave-site enrol`, "
            f"send {enrolment_name(name)} to the operator, and join the manifest that comes back."
        )
    return charter


def joined(state: Path, name: str, keys: PrivateKeys) -> Charter:
    if not (state / MANIFEST).exists():
        raise InputError(
            f"This site has not joined a federation. Send {state / ENROLMENT} to the operator, "
            "then run: trialweave-site join MANIFEST"
        )
    return offered(state / MANIFEST, name, keys)


def keep_update(state: Path, charter: Charter, text: str, transaction: LedgerTransaction) -> None:
    """Keep a manifest for the steward, if the operator signed it and it is the latest yet."""
    update, waiting = read(Charter, text), waiting_update(state, charter)
    if update.follows(charter) and not (
        waiting and waiting.members.revision >= update.members.revision
    ):
        told = " ".join([f"{update.fingerprint}.", *changes(charter, update)])
        transaction.audit.append("manifest received", detail=told)
        write_public(state / UPDATE, update)


def waiting_update(state: Path, charter: Charter) -> Charter | None:
    if not (state / UPDATE).exists():
        return None
    cure = "Delete it, and ask the operator to send the manifest again"
    update = read_stored(Charter, state / UPDATE, "a federation's manifest", cure)
    return update if update.follows(charter) else None


def news(state: Path, name: str) -> list[str]:
    """What the manifest that awaits the steward would change. Its fingerprint is left unsaid,
    since the steward must hear that from the operator."""
    with suppress(InputError):
        charter = joined(state, name, site_keys(state))
        if update := waiting_update(state, charter):
            return ["The operator has sent a new manifest.", *changes(charter, update)]
    return []


def changes(old: Charter, new: Charter) -> list[str]:
    told = []
    for kind, before, after in [
        ("site", old.members.sites, new.members.sites),
        ("analyst", old.members.analysts, new.members.analysts),
    ]:
        for name in sorted({*before, *after}):
            if before.get(name) != after.get(name):
                verb = (
                    "leaves" if name not in after else "has new keys" if name in before else "joins"
                )
                told.append(f"The {kind} {name} {verb}.")
    if (old.link, old.members.coordinator) != (new.link, new.members.coordinator):
        told.append("The link's address or the operator's keys are new.")
    return told


def in_force(state: Path, charter: Charter) -> Manifest:
    """Only the steward can let anyone in, but the operator alone can shut an analyst out."""
    members, update = charter.members, waiting_update(state, charter)
    if update is None:
        return members
    kept = {
        n: keys for n, keys in members.analysts.items() if update.members.analysts.get(n) == keys
    }
    return members.model_copy(update={"analysts": kept})


def accept(state: Path, name: str, path: Path | None, fingerprint: str, by: str) -> Charter:
    """With no file, the manifest that waits."""
    if path is None and not news(state, name):
        raise InputError("No new manifest has come. Give the operator's manifest.json.")
    path = path or state / UPDATE
    charter = offered(path, name, site_keys(state))
    if not charter.has_fingerprint(fingerprint):
        raise InputError(
            f"{path} does not have that fingerprint, so it was not accepted. Check what you "
            "typed, then ask the operator for the file again."
        )
    join(state, charter, by)
    return charter


def join(state: Path, charter: Charter, by: str) -> None:
    with ledger_of(state).transaction() as transaction:
        members = ", ".join(charter.members.sites)
        if analysts := ", ".join(charter.members.analysts):
            members += f", and the analysts {analysts}"
        transaction.audit.append("joined", detail=f"{charter.fingerprint}, by {by}, with {members}")
    write_public(state / MANIFEST, charter)


def rotate(state: Path, by: str) -> list[str]:
    """Replace the keys that others know, and return the titles of the plans that this ends.

    Their stored answers bear the old signature, and their masks would cancel only with old keys.
    """
    ledger = ledger_of(state)
    with ledger.transaction() as transaction:
        current = [code for code, approval in transaction.approvals().items() if approval.current]
        transaction.audit.append("keys rotated", detail=f"by {by}")
    titles = [revoke(ledger, code, by) for code in current]
    rotate_keys(state)
    return titles
