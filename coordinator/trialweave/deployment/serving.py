"""The link as a service, which follows its manifest without a restart."""

import logging
import socket
import ssl
from datetime import UTC, datetime
from pathlib import Path

from trialweave.deployment.folder import (
    CERTIFICATE,
    LINK,
    damaged_certificate,
    link_of,
    read_charter,
    read_expiry,
)
from trialweave.exchange.authenticator import Roll
from trialweave.exchange.link import Link
from trialweave_protocol.charter import MANIFEST, host_and_port
from trialweave_protocol.errors import InputError
from trialweave_tables.logs import log_as_json
from trialweave_tables.stored import stamps

logger = logging.getLogger(__name__)


class _FollowedRoll:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._read()

    def __call__(self) -> Roll:
        try:
            if stamps([self._folder / MANIFEST]) != self._stamps:
                self._read()
        except (InputError, OSError):
            # Half a copied file must not shut every site out.
            logger.warning("The manifest cannot be read, so the last one still holds.")
        return self._roll

    def _read(self) -> None:
        self._stamps = stamps([self._folder / MANIFEST])
        charter = read_charter(self._folder)
        self._roll = Roll(link_of(charter).token_digest, charter.nodes, [*charter.tokens.values()])
        logger.info("The manifest is %(fingerprint)s.", {"fingerprint": charter.fingerprint})


def link_folder(federation: Path) -> Path:
    """On the link's own host, it is all that the federation's folder holds."""
    if not (federation / LINK).is_dir():
        link_of(read_charter(federation))
    return federation / LINK


def serve(federation: Path, listen: str | None) -> None:
    folder = link_folder(federation)
    address, certificate = link_of(read_charter(folder)).address, folder / CERTIFICATE
    host, port = host_and_port(listen or address)
    log_as_json()
    expiry = read_expiry(certificate)
    try:
        link = Link(certificate, _FollowedRoll(folder))
    except ssl.SSLError:
        raise damaged_certificate(certificate) from None
    if expiry < datetime.now(UTC):
        raise InputError(
            f"{certificate} expired on {expiry:%Y-%m-%d}. Run: trialweave federation renew DIR"
        )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise InputError(
            f"The link cannot listen on {listen or address}: {error.strerror}. Stop whatever has "
            f"the port, or give this computer's own address, as in --listen 0.0.0.0:{port}."
        ) from None
    with listener:
        fields = {"address": listen or address, "certificate_expires": f"{expiry:%Y-%m-%d}"}
        logger.info("The link is listening on %(address)s.", fields)
        link.serve(listener)
