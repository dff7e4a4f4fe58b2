"""The guard in front of Flower's SuperLink.

A bare SuperLink lets anyone who reaches its port enrol keys and submit code. The guard opens only
the paths that trialweave uses, keeps the analyst's behind a token, limits the size of requests,
and holds empty pulls open so that nobody has to poll.
"""

import asyncio
import hmac
from collections.abc import Awaitable, Callable, MutableMapping
from http import HTTPStatus
from typing import Any

from trialweave_protocol.flower import LARGEST_BODY

Scope = MutableMapping[str, Any]
Event = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Event]]
Send = Callable[[Event], Awaitable[None]]
Application = Callable[[Scope, Receive, Send], Awaitable[None]]

SITE_PULL = "/v1/fleet/pull-messages"
SITE_PUSH = "/v1/fleet/push-messages"
ANALYST_PULL = "/v1/runtime/pull-messages"
ANALYST_PUSH = "/v1/runtime/push-messages"

# Flower checks the node's signature on these. Its `register-node` for sites must stay closed:
# it would let a stranger enrol a key of their own.
SITE_PATHS = frozenset(
    {
        "/v1/fleet/activate-node",
        "/v1/fleet/deactivate-node",
        "/v1/fleet/send-node-heartbeat",
        SITE_PULL,
        SITE_PUSH,
    }
)
ANALYST_PATHS = frozenset(
    {
        "/v1/control/register-node",
        "/v1/control/start-run",
        "/v1/runtime/acquire-task",
        "/v1/runtime/pull-task-input",
        "/v1/runtime/send-task-heartbeat",
        "/v1/runtime/get-nodes",
        "/v1/runtime/push-task-output",
        ANALYST_PULL,
        ANALYST_PUSH,
    }
)

# A site's hold is under its client's 30 s timeout. The analyst's is short, because between pulls
# it looks for sites that have attached or died.
HOLD_SECONDS = {SITE_PULL: 20.0, ANALYST_PULL: 1.0}
WAKES = {ANALYST_PUSH: SITE_PULL, SITE_PUSH: ANALYST_PULL}


class Guard:
    """An ASGI application around the SuperLink's."""

    def __init__(self, superlink: Application, analyst_token: str) -> None:
        if not analyst_token:
            raise ValueError("The analyst's token must not be empty.")
        self._superlink = superlink
        self._authorization = f"Bearer {analyst_token}".encode()
        self._pushed = {path: asyncio.Event() for path in HOLD_SECONDS}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._superlink(scope, receive, send)
            return
        try:
            self._admit(scope)
            response = await self._respond(scope, await _read_body(receive), receive)
        except _Refused as refusal:
            response = [
                {"type": "http.response.start", "status": refusal.status.value},
                {"type": "http.response.body"},
            ]
        for event in response:
            await send(event)

    def _admit(self, scope: Scope) -> None:
        if scope.get("method") != "POST" or scope["path"] not in SITE_PATHS | ANALYST_PATHS:
            raise _Refused(HTTPStatus.NOT_FOUND)
        offered = dict(scope["headers"]).get(b"authorization", b"")
        if scope["path"] in ANALYST_PATHS and not hmac.compare_digest(offered, self._authorization):
            raise _Refused(HTTPStatus.UNAUTHORIZED)

    async def _respond(self, scope: Scope, body: bytes, receive: Receive) -> list[Event]:
        path = scope["path"]
        # With the body read, the only event left to receive is the client's departure.
        departure = asyncio.ensure_future(receive())
        try:
            if path in HOLD_SECONDS:
                return await self._hold(scope, body, departure)
            response = await self._ask(scope, body, departure)
        finally:
            departure.cancel()
        if path in WAKES and response[0]["status"] == HTTPStatus.OK:
            self._pushed[WAKES[path]].set()
            self._pushed[WAKES[path]] = asyncio.Event()
        return response

    async def _hold(
        self, scope: Scope, body: bytes, departure: asyncio.Future[Event]
    ) -> list[Event]:
        """Repeat a pull after each push, until it brings something or the hold is over."""
        clock = asyncio.get_running_loop().time
        deadline = clock() + HOLD_SECONDS[scope["path"]]
        while True:
            # Taken before asking, so that a push during the question is not missed.
            pushed = self._pushed[scope["path"]]
            response = await self._ask(scope, body, departure)
            if response[0]["status"] != HTTPStatus.OK or any(part.get("body") for part in response):
                return response
            waking = asyncio.create_task(pushed.wait())
            either: list[asyncio.Future[Any]] = [waking, departure]
            await asyncio.wait(
                either, timeout=deadline - clock(), return_when=asyncio.FIRST_COMPLETED
            )
            waking.cancel()
            # Flower hands a message out once. Asking for a client that has left would lose it.
            if departure.done() or not pushed.is_set() or clock() >= deadline:
                return response

    async def _ask(
        self, scope: Scope, body: bytes, departure: asyncio.Future[Event]
    ) -> list[Event]:
        """Put a request to the SuperLink and collect its response."""
        unread: list[Event] = [{"type": "http.request", "body": body}]
        response: list[Event] = []

        async def receive() -> Event:
            return unread.pop() if unread else await asyncio.shield(departure)

        async def send(event: Event) -> None:
            response.append(event)

        # Flower writes into the scope and its state, so each repeat gets its own.
        await self._superlink({**scope, "state": dict(scope.get("state", {}))}, receive, send)
        return response


class _Refused(Exception):
    def __init__(self, status: HTTPStatus) -> None:
        self.status = status


async def _read_body(receive: Receive) -> bytes:
    # Bytes are counted as they come, since a chunked request declares no length.
    body = bytearray()
    while True:
        event = await receive()
        if event["type"] != "http.request":
            raise _Refused(HTTPStatus.BAD_REQUEST)
        body += event.get("body", b"")
        if len(body) > LARGEST_BODY:
            raise _Refused(HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
        if not event.get("more_body"):
            return bytes(body)
