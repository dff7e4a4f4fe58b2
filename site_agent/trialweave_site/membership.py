"""A site's place in a federation: the file that it sends, and the one that it accepts."""

import re
from pathlib import Path

from trialweave_protocol.charter import ENROLMENT, MANIFEST, Charter, Enrolment
from trialweave_protocol.errors import InputError
from trialweave_protocol.keys import PrivateKeys
from trialweave_site.release.approval import revoke
from trialweave_site.site import ledger_of, site_keys
from trialweave_tables.keyfiles import rotate_keys
from trialweave_tables.stored import read_stored, write_public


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


def accept(state: Path, name: str, path: Path, fingerprint: str, by: str) -> Charter:
    charter = offered(path, name, site_keys(state))
    if not charter.has_fingerprint(fingerprint):
        raise InputError(
            f"{path} does not have that fingerprint, so it was not accepted. Check what you "
            "typed, then ask the operator for the file again."
        )
    join(state, charter, by)
    return charter


def join(state: Path, charter: Charter, by: str) -> None:
    with ledger_of(state).transaction() as book:
        members = ", ".join(charter.members.sites)
        book.audit.append("joined", detail=f"{charter.fingerprint}, by {by}, with {members}")
    write_public(state / MANIFEST, charter)


def rotate(state: Path, by: str) -> list[str]:
    """Replace the keys that others know, and return the titles of the plans that this ends.

    Their stored answers bear the old signature, and their masks would cancel only with old keys.
    """
    ledger = ledger_of(state)
    with ledger.transaction() as book:
        current = [code for code, approval in book.approvals().items() if approval.current]
        book.audit.append("keys rotated", detail=f"by {by}")
    titles = [revoke(ledger, code, by) for code in current]
    rotate_keys(state)
    return titles
