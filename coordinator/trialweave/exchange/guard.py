"""The guard in front of Flower's SuperLink.

A bare SuperLink lets anyone who reaches its port enrol keys and submit code. The guard opens only
the paths that trialweave uses, has the door check who calls them, limits the size of requests,
and holds empty pulls open so that nobody has to poll.
"""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, MutableMapping
from http import HTTPStatus
from typing import Any

from trialweave.exchange.authenticator import Authenticator, Refused
from trialweave_protocol.flower import LARGEST_BODY, REFUSAL_HEADER, Turned

Scope = MutableMapping[str, Any]
Event = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Event]]
Send = Callable[[Event], Awaitable[None]]
Application = Callable[[Scope, Receive, Send], Awaitable[None]]

HEALTH = "/health"
ATTACH = "/v1/fleet/activate-node"
SITE_PULL = "/v1/fleet/pull-messages"
SITE_PUSH = "/v1/fleet/push-messages"
ANALYST_PULL = "/v1/runtime/pull-messages"
ANALYST_PUSH = "/v1/runtime/push-messages"

# Both of Flower's `register-node` paths stay closed, since the manifest alone says who is enrolled.
SITE_PATHS = frozenset(
    {
        ATTACH,
        "/v1/fleet/deactivate-node",
        "/v1/fleet/send-node-heartbeat",
        SITE_PULL,
        SITE_PUSH,
    }
)
ANALYST_PATHS = frozenset(
    {
        "/v1/control/list-nodes",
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
# For every request but a push or an analyst's pull, which lists the messages that it awaits.
SMALL_BODY = 2**16
# An agent has two calls open at most: its heartbeat, and a pull or a push.
MOST_CALLS_OPEN = 4
# A body that stalls for this long has lost its sender.
STALL_SECONDS = 30.0


class Guard:
    """An ASGI application around the SuperLink's."""

    def __init__(self, superlink: Application, authenticator: Authenticator) -> None:
        self._superlink, self._authenticator = superlink, authenticator
        self._pushed = {path: asyncio.Event() for path in HOLD_SECONDS}
        self._calls_open: Counter[str] = Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._superlink(scope, receive, send)
            return
        try:
            response = await self._serve(scope, receive)
        except Refused as refusal:
            status, reason = self._authenticator.turn_away(refusal)
            response = _empty(status, (REFUSAL_HEADER.encode(), reason.encode()))
        for event in response:
            await send(event)

    async def _serve(self, scope: Scope, receive: Receive) -> list[Event]:
        method, path, headers = scope.get("method"), scope["path"], dict(scope["headers"])
        if (method, path) == ("GET", HEALTH):
            return _empty(HTTPStatus.OK)
        if method != "POST" or path not in SITE_PATHS | ANALYST_PATHS:
            raise Refused(Turned.CLOSED)
        # No body is read until its sender is known.
        most_bytes = LARGEST_BODY if path in (*WAKES, ANALYST_PULL) else SMALL_BODY
        if path in ANALYST_PATHS:
            self._authenticator.admit_analyst(headers)
            return await self._respond(scope, await _read_body(receive, most_bytes), receive)
        site = self._authenticator.admit_site(headers)
        if path == ATTACH:
            # An idle agent always has a pull open, and a dead one's closed with its connection.
            if self._calls_open[site]:
                raise Refused(Turned.IN_USE, site)
            self._authenticator.make_room_for(site)
        if self._calls_open[site] >= MOST_CALLS_OPEN:
            raise Refused(Turned.TOO_FAST, site)
        self._calls_open[site] += 1
        try:
            return await self._respond(scope, await _read_body(receive, most_bytes), receive)
        finally:
            self._calls_open[site] -= 1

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
        deadline, roll = clock() + HOLD_SECONDS[scope["path"]], self._authenticator.roll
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
            # A site that was removed meanwhile must come to the door again.
            if self._authenticator.roll is not roll:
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


def _empty(status: HTTPStatus, *headers: tuple[bytes, bytes]) -> list[Event]:
    return [
        {"type": "http.response.start", "status": status.value, "headers": headers},
        {"type": "http.response.body"},
    ]


async def _read_body(receive: Receive, most_bytes: int) -> bytes:
    # Bytes are counted as they come, since a chunked request declares no length.
    body = bytearray()
    while True:
        try:
            async with asyncio.timeout(STALL_SECONDS):
                event = await receive()
        except TimeoutError:
            raise Refused(Turned.CUT_SHORT) from None
        if event["type"] != "http.request":
            raise Refused(Turned.CUT_SHORT)
        body += event.get("body", b"")
        if len(body) > most_bytes:
            raise Refused(Turned.TOO_LARGE)
        if not event.get("more_body"):
            return bytes(body)
