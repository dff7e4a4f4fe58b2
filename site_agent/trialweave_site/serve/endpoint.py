"""One local gRPC method, sealed bytes in and sealed bytes out, for a relay on a stock SuperNode."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from trialweave_protocol.charter import host_and_port
from trialweave_protocol.errors import InputError
from trialweave_protocol.flower import FAILURE, LARGEST_BODY
from trialweave_site.serve.health import STALE_SECONDS

SERVICE, METHOD = "trialweave.Agent", "Answer"
MOST_WAITING = 16

logger = logging.getLogger(__name__)


def serve_endpoint(
    address: str, handle: Callable[[bytes], bytes], note_contact: Callable[[], None]
) -> None:
    if not address.startswith("unix:") and host_and_port(address)[0] not in ("127.0.0.1", "::1"):
        raise InputError("The relay's endpoint must be local: give 127.0.0.1:PORT or unix:PATH.")

    def answer(envelope: bytes, call: Any) -> bytes:
        try:
            return handle(envelope)
        except Exception:
            # gRPC would send the exception's text, which can quote a patient's value.
            logger.exception("A message could not be answered.")
        return call.abort(grpc.StatusCode.INTERNAL, FAILURE)

    methods = {METHOD: grpc.unary_unary_rpc_method_handler(answer)}
    server = grpc.server(
        ThreadPoolExecutor(max_workers=1),
        [grpc.method_handlers_generic_handler(SERVICE, methods)],
        options=[("grpc.max_receive_message_length", LARGEST_BODY), ("grpc.so_reuseport", 0)],
        maximum_concurrent_rpcs=MOST_WAITING,
    )
    try:
        server.add_insecure_port(address)
    except RuntimeError:
        raise InputError(f"{address} is in use or out of bounds. Choose another.") from None
    server.start()
    logger.info("Listening for the relay on %s.", address)
    try:
        note_contact()
        while server.wait_for_termination(STALE_SECONDS / 4):
            note_contact()
    finally:
        server.stop(grace=None).wait()
