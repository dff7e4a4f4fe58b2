"""How a federation stands: its link, its certificate and its sites."""

import ssl
from datetime import UTC, datetime
from pathlib import Path

import httpx

from trialweave.deployment.carrier import access_to
from trialweave.deployment.folder import CERTIFICATE, LINK, read_coordinator, read_expiry
from trialweave.exchange.grid import LinkError, Node, nodes_of, unreachable
from trialweave.exchange.guard import HEALTH
from trialweave_protocol.charter import LinkDetails

WARNING_DAYS = 30


def require_healthy(link: LinkDetails) -> None:
    """It needs no secret, so it can run beside the link."""
    trust = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trust.load_verify_locations(cadata=link.authority)
    try:
        response = httpx.get(f"https://{link.address}{HEALTH}", verify=trust)
    except httpx.TransportError as error:
        raise unreachable(link.address, error) from error
    if response.is_error:
        raise ConnectionError(f"The link at {link.address} has status {response.status_code}.")


def status(folder: Path) -> tuple[list[str], bool]:
    """Lines for the operator, and whether the link is up with every one of its sites attached."""
    charter, keys = read_coordinator(folder)
    lines = [f"Fingerprint: {charter.fingerprint}"]
    nodes: dict[str, Node] | None = {}
    if charter.link:
        try:
            nodes = nodes_of(access_to(charter, keys), charter.nodes)
            lines.append(f"The link at {charter.link.address} is up.")
        except (ConnectionError, LinkError) as error:
            nodes = None
            lines.append(str(error))
    # An analyst's copy of the folder has no certificate.
    if (certificate := folder / LINK / CERTIFICATE).exists():
        expiry = read_expiry(certificate)
        soon = (expiry - datetime.now(UTC)).days < WARNING_DAYS
        lines.append(f"Its certificate expires on {expiry:%Y-%m-%d}.{' Renew it now.' * soon}")
    width = max(map(len, charter.members.sites), default=0)
    for site in charter.members.sites:
        state = _state(nodes, site) if site in charter.nodes else "by mailbox"
        lines.append(f"{site:{width}}  {state}")
    return lines, nodes is not None and all(_state(nodes, s) == "attached" for s in charter.nodes)


def _state(nodes: dict[str, Node] | None, site: str) -> str:
    if nodes is None:
        return "unknown"
    if site not in nodes:
        return "missing from the link's copy of the manifest"
    return "attached" if nodes[site].attached else "not attached"
