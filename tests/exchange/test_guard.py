import asyncio
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta

import httpx
import pytest
from fastapi.routing import iter_route_contexts
from flwr.superlink.main import create_app

from trialweave.exchange import guard
from trialweave.exchange.certificates import new_link_certificate
from trialweave.exchange.grid import LinkError, enrol, new_message
from trialweave_protocol.flower import LARGEST_BODY, payload_of

TOKEN = {"authorization": "Bearer analyst-token"}


@pytest.fixture(scope="module")
def client(access):
    trust = ssl.create_default_context(cadata=access.authority.decode())
    with httpx.Client(base_url=f"https://{access.address}", verify=trust, timeout=30) as client:
        yield client


def is_from_guard(response, status):
    # Flower's own refusals have a body.
    return (response.status_code, response.content) == (status, b"")


def test_every_other_route_of_the_superlink_is_closed_even_to_the_analyst(client):
    routes = {route.path: route.methods for route in iter_route_contexts(create_app().routes)}
    opened = guard.SITE_PATHS | guard.ANALYST_PATHS
    assert opened <= routes.keys()
    closed = routes.keys() - opened
    assert {"/v1/fleet/register-node", "/v1/fleet/get-fab", "/docs"} <= closed
    for path in closed:
        for method in routes[path]:
            assert is_from_guard(client.request(method, path, headers=TOKEN), 404), path


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("GET", "/v1/fleet/pull-messages"),
        ("POST", "/v1/control/start-run/"),
        ("POST", "/v1//control/start-run"),
        ("POST", "/v1/fleet/pull-messages/%2e%2e/register-node"),
    ],
)
def test_near_misses_of_an_open_path_are_closed(client, method, path):
    assert is_from_guard(client.request(method, path, headers=TOKEN), 404)


@pytest.mark.parametrize("offered", [None, "Bearer", "Bearer analyst-toke", "analyst-token"])
def test_everything_outside_the_fleet_needs_the_token(client, offered):
    headers = {"authorization": offered} if offered else {}
    for path in guard.SITE_PATHS | guard.ANALYST_PATHS:
        refused = is_from_guard(client.post(path, headers=headers), 401)
        assert refused != path.startswith("/v1/fleet/"), path


def test_a_wrong_token_is_explained(access):
    with pytest.raises(LinkError, match="Check the token"):
        enrol(replace(access, token="wrong"), {"site": b""})


def test_an_empty_token_is_refused():
    with pytest.raises(ValueError, match="empty"):
        guard.Guard(create_app, "")


def test_a_link_with_another_certificate_is_not_trusted(access):
    other = new_link_certificate("127.0.0.1", timedelta(days=1))
    with pytest.raises(ConnectionError, match="CERTIFICATE_VERIFY_FAILED"):
        enrol(replace(access, authority=other.public), {"site": b""})


def test_an_oversized_body_is_refused_though_it_declares_no_length(client):
    chunks = iter([bytes(2**20)] * (LARGEST_BODY // 2**20) + [b"x"])
    assert is_from_guard(client.post(guard.SITE_PUSH, content=chunks), 413)


def test_a_pull_is_held_until_a_message_comes(grid, node):
    node.attach()
    with ThreadPoolExecutor() as pool:
        pull = pool.submit(node.pull)
        time.sleep(0.3)
        assert not pull.done()
        grid.push_messages([new_message(grid, node.id, b"wake", 600)])
        assert [payload_of(message) for message in pull.result(timeout=10)] == [b"wake"]


def count_pulls(*, leaves, pushes_during_pull=False):
    """How often a SuperLink with nothing to give is asked, for one site's pull and one push."""
    asked = []

    async def call(path, leaves=False):
        events = [{"type": "http.disconnect"}] * leaves + [{"type": "http.request"}]

        async def receive():
            return events.pop() if events else await asyncio.Future()

        headers = [(b"authorization", b"Bearer token")]
        scope = {"type": "http", "method": "POST", "path": path, "headers": headers}
        await guarded(scope, receive, asyncio.Queue().put)

    async def superlink(scope, receive, send):
        asked.append(scope["path"])
        if pushes_during_pull and len(asked) == 1:
            await call(guard.ANALYST_PUSH)
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b""})

    async def both():
        await asyncio.gather(call(guard.SITE_PULL, leaves), call(guard.ANALYST_PUSH))

    guarded = guard.Guard(superlink, "token")
    asyncio.run(call(guard.SITE_PULL, leaves) if pushes_during_pull else both())
    return asked.count(guard.SITE_PULL)


@pytest.mark.parametrize("pushes_during_pull", [False, True])
@pytest.mark.parametrize(("leaves", "pulls"), [(False, 2), (True, 1)])
def test_a_push_repeats_a_held_pull_unless_the_site_has_left(
    monkeypatch, leaves, pulls, pushes_during_pull
):
    monkeypatch.setitem(guard.HOLD_SECONDS, guard.SITE_PULL, 0.4)
    assert count_pulls(leaves=leaves, pushes_during_pull=pushes_during_pull) == pulls
