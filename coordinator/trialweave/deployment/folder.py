"""A federation's folder, and the operator's changes to it.

manifest.json   public; it goes to every site
keys.json       the coordinator's keys, which sign the manifest; in an analyst's folder, their own
authority.key   signs the link's certificates; only the operator needs it
link/           all that the link needs: its certificate, and a copy of the manifest
"""

from collections.abc import Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from trialweave.exchange import require_few_sites
from trialweave.exchange.certificates import expiry_of, new_authority, new_link_certificate
from trialweave_protocol.charter import MANIFEST, Charter, Enrolment, LinkDetails, host_and_port
from trialweave_protocol.errors import InputError
from trialweave_protocol.flower import token_digest
from trialweave_protocol.keys import MOST_ANALYSTS, OPERATOR, Manifest, PrivateKeys
from trialweave_protocol.sections import suggest
from trialweave_tables.keyfiles import KEYS, create_keys, read_keys, rotate_keys
from trialweave_tables.stored import read_stored, write_public, write_whole

AUTHORITY_KEY = "authority.key"
LINK = "link"
CERTIFICATE = "link.pem"
_LONGEST_NAME = 100


def read_charter(folder: Path) -> Charter:
    if not (folder / MANIFEST).exists():
        raise InputError(
            f"{folder} has no {MANIFEST}. Give the folder that `trialweave federation init` made."
        )
    return read_stored(Charter, folder / MANIFEST, "a federation's manifest")


def read_coordinator(folder: Path) -> tuple[Charter, PrivateKeys]:
    charter, keys = read_charter(folder), read_keys(folder)
    if keys.public not in charter.members.askers.values():
        raise InputError(
            f"{folder / KEYS} is not the one that {MANIFEST} names: it was revoked or replaced. "
            "Get both from the operator."
        )
    return charter, keys


def _read_as_operator(folder: Path) -> Charter:
    charter = read_charter(folder)
    if read_keys(folder).public in charter.members.analysts.values():
        raise InputError(f"{folder} is an analyst's. Only the operator can change the federation.")
    return charter


def link_of(charter: Charter) -> LinkDetails:
    if charter.link is None:
        raise InputError(
            "This federation has no link. To give it one, run: "
            "trialweave federation rotate DIR --address HOST:PORT"
        )
    return charter.link


def read_expiry(certificate: Path) -> datetime:
    try:
        return expiry_of(certificate.read_bytes())
    except ValueError:
        raise damaged_certificate(certificate) from None


def damaged_certificate(path: Path) -> InputError:
    return InputError(f"{path} is damaged. Run: trialweave federation renew DIR")


def create(folder: Path, address: str | None, days: int) -> Charter:
    _require_reachable(address)
    _require_unused(folder)
    folder.mkdir(parents=True, exist_ok=True)
    keys = create_keys(folder)
    members = Manifest(format=1, coordinator=keys.public, sites={})
    link = _new_link(folder, address, keys, days)
    return _save(folder, Charter(format=1, members=members, link=link))


def add(folder: Path, enrolments: Sequence[Enrolment], *, mailbox: bool, replace: bool) -> Charter:
    charter = _read_as_operator(folder)
    sites, nodes = dict(charter.members.sites), dict(charter.nodes)
    for new in enrolments:
        known = sites.get(new.name, new.keys), nodes.get(new.name, new.node)
        if known != (new.keys, new.node) and not replace:
            raise InputError(
                f"{new.name!r} is enrolled with other keys. If its steward confirms the new "
                f"fingerprint, {new.fingerprint}, add --replace."
            )
        for site, keys in sites.items():
            if site != new.name and (keys == new.keys or nodes.get(site) == new.node):
                raise InputError(
                    f"{new.name!r} has the same keys as {site!r}. Each site needs its own "
                    f"`trialweave-site init`; for a renamed one, remove {site!r} first."
                )
        # New keys do not move a site from the mailbox to the link.
        stays = known[0] != new.keys and new.name not in nodes
        sites[new.name], nodes[new.name] = new.keys, new.node
        if mailbox or stays or charter.link is None:
            del nodes[new.name]
        require_few_sites(sites)
    return _save(folder, _with(charter, {"sites": dict(sorted(sites.items()))}, nodes=nodes))


def remove(folder: Path, site: str) -> Charter:
    charter = _read_as_operator(folder)
    sites, nodes = dict(charter.members.sites), dict(charter.nodes)
    if site not in sites:
        raise InputError(f"There is no site {site!r}; {suggest(site, sites)}")
    del sites[site]
    nodes.pop(site, None)
    return _save(folder, _with(charter, {"sites": sites}, nodes=nodes))


def add_analyst(folder: Path, name: str, out: Path) -> Charter:
    """Write a folder with keys of the analyst's own, which sites know by this name."""
    charter = _read_as_operator(folder)
    if not (name.strip() == name and name.isprintable() and 0 < len(name) <= _LONGEST_NAME):
        raise InputError(f"An analyst's name has 1 to {_LONGEST_NAME} characters, on one line.")
    if name.casefold() in map(str.casefold, charter.members.askers):
        cure = "" if name.casefold() == OPERATOR else ", or remove that analyst first"
        raise InputError(f"The name {name!r} is taken. Choose another{cure}.")
    if len(charter.members.analysts) == MOST_ANALYSTS:
        raise InputError(f"A federation has at most {MOST_ANALYSTS} analysts. Remove one first.")
    _require_unused(out)
    out.mkdir(parents=True, exist_ok=True)
    keys = create_keys(out)
    analysts = charter.members.analysts | {name: keys.public}
    tokens = charter.tokens | {name: token_digest(keys.link_token.encode())}
    charter = _save(folder, _with(charter, {"analysts": analysts}, tokens=tokens))
    write_public(out / MANIFEST, charter)
    return charter


def remove_analyst(folder: Path, name: str) -> Charter:
    charter = _read_as_operator(folder)
    analysts, tokens = dict(charter.members.analysts), dict(charter.tokens)
    if name not in analysts:
        raise InputError(f"There is no analyst {name!r}; {suggest(name, analysts)}")
    del analysts[name], tokens[name]
    return _save(folder, _with(charter, {"analysts": analysts}, tokens=tokens))


def renew(folder: Path, days: int) -> None:
    """A new certificate from the same authority, which leaves the manifest as it is."""
    address = link_of(read_charter(folder)).address
    _issue(folder, address, days, (folder / AUTHORITY_KEY).read_bytes())


def rotate(folder: Path, address: str | None, days: int) -> Charter:
    """Replace the coordinator's keys, their token and the certificate authority."""
    charter = _read_as_operator(folder)
    _require_reachable(address)
    if address is None and charter.link:
        address = charter.link.address
    keys = rotate_keys(folder)
    link = _new_link(folder, address, keys, days)
    return _save(folder, _with(charter, {"coordinator": keys.public}, link=link))


def _require_unused(folder: Path) -> None:
    for path in (folder / KEYS, folder / MANIFEST):
        if path.exists():
            raise InputError(f"{path} exists, so this folder is in use. Nothing was changed.")


def _require_reachable(address: str | None) -> None:
    if address is not None and host_and_port(address)[0] in ("0.0.0.0", "::"):
        raise InputError(
            f"No site can connect to {address}. Give the name by which they reach this computer, "
            f"and later: trialweave federation serve DIR --listen {address}"
        )


def _new_link(
    folder: Path, address: str | None, keys: PrivateKeys, days: int
) -> LinkDetails | None:
    if address is None:
        return None
    authority = new_authority()
    write_whole(folder / AUTHORITY_KEY, authority.private, private=True)
    _issue(folder, address, days, authority.private)
    digest = token_digest(keys.link_token.encode())
    return LinkDetails(address=address, authority=authority.public.decode(), token_digest=digest)


def _issue(folder: Path, address: str, days: int, authority_key: bytes) -> None:
    host, _ = host_and_port(address)
    try:
        pem = new_link_certificate(host, timedelta(days=days), authority_key)
    except ValueError:
        raise InputError(f"{folder / AUTHORITY_KEY} is damaged. Restore it, or rotate.") from None
    (folder / LINK).mkdir(exist_ok=True)
    write_whole(folder / LINK / CERTIFICATE, pem, private=True)


def _with(charter: Charter, members: dict[str, Any], **fields: Any) -> Charter:
    """A change raises the revision, so that no earlier manifest can pass for a later one."""

    def at(revision: int) -> Charter:
        changed = Manifest.model_validate(dict(charter.members) | members | {"revision": revision})
        return charter.model_copy(update={"members": changed, **fields})

    revision = charter.members.revision
    return charter if at(revision).fingerprint == charter.fingerprint else at(revision + 1)


def _save(folder: Path, charter: Charter) -> Charter:
    charter = charter.signed_by(read_keys(folder))
    if charter.link:
        (folder / LINK).mkdir(exist_ok=True)
        write_public(folder / LINK / MANIFEST, charter)
    write_public(folder / MANIFEST, charter)
    return charter
