import asyncio
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from unittest.mock import Mock

import httpx
import pytest
from fastapi.routing import iter_route_contexts
from flwr.superlink.main import create_app
from flwr.supernode import node_auth_http_interceptor

from exchange.scripted import ScriptedNode
from trialweave.exchange import authenticator, guard
from trialweave.exchange.certificates import new_authority
from trialweave.exchange.grid import LinkError, new_message, nodes_of
from trialweave_protocol.errors import InputError
from trialweave_protocol.flower import LARGEST_BODY, payload_of
from trialweave_site.serve.flower import Attachment, serve_node

TOKEN = {"authorization": "Bearer analyst-token"}


@pytest.fixture(autouse=True)
def _ample_allowance(monkeypatch):
    monkeypatch.setattr(authenticator, "CALLS_PER_SECOND", 1e6)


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
    closed = routes.keys() - opened - {guard.HEALTH}
    assert {"/v1/fleet/register-node", "/v1/control/register-node", "/v1/fleet/get-fab"} <= closed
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
def test_every_open_path_needs_a_credential(client, offered):
    headers = {"authorization": offered} if offered else {}
    for path in guard.SITE_PATHS | guard.ANALYST_PATHS:
        assert is_from_guard(client.post(path, headers=headers), 401), path


def test_a_wrong_token_is_explained(access):
    with pytest.raises(LinkError, match="does not accept this analyst"):
        nodes_of(replace(access, token="wrong"), {})


def test_a_public_key_is_no_use_without_its_private_half(access, node):
    other = ScriptedNode(access, enrolled=False)
    other.client._interceptors[0]._public_key_bytes = other.public_key = node.public_key
    node_id = node.attach()
    with other.client, pytest.raises(httpx.HTTPStatusError, match="401"):
        other.attach()
    assert nodes_of(access, {"a": node.public_key.decode()}) == {"a": (node_id, True)}


def test_another_authority_is_not_trusted_by_either_side(access, node):
    other = new_authority().public
    with pytest.raises(LinkError, match="not from the certificate authority"):
        nodes_of(replace(access, authority=other), {})
    with pytest.raises(InputError, match="not from the certificate authority"):
        serve_node(Attachment(access.address, other, node.key), bytes)


@pytest.mark.parametrize(("seconds", "words"), [(120, "ahead of"), (-900, "behind")])
def test_a_site_is_told_that_its_clock_is_wrong(access, node, monkeypatch, seconds, words):
    skewed = datetime.now(UTC) + timedelta(seconds=seconds)
    monkeypatch.setattr(node_auth_http_interceptor, "now", lambda: skewed)
    monkeypatch.setattr("trialweave_protocol.flower.datetime", Mock(now=lambda _: skewed))
    with pytest.raises(InputError, match=rf"clock is \d\d\d s {words}"):
        serve_node(Attachment(access.address, access.authority, node.key), bytes)


def test_an_analyst_is_told_that_their_clock_is_wrong(access, monkeypatch):
    skewed = datetime.now(UTC) - timedelta(hours=1)
    monkeypatch.setattr("trialweave_protocol.flower.datetime", Mock(now=lambda _: skewed))
    with pytest.raises(LinkError, match=r"clock is 3\d\d\d s behind"):
        nodes_of(access, {})


def test_an_oversized_body_is_refused_though_it_declares_no_length(client):
    chunks = iter([bytes(2**20)] * (LARGEST_BODY // 2**20) + [b"x"])
    assert is_from_guard(client.post(guard.ANALYST_PUSH, content=chunks, headers=TOKEN), 413)
    small = client.post("/v1/control/start-run", content=bytes(2**17), headers=TOKEN)
    assert is_from_guard(small, 413)


def test_a_caller_that_floods_the_link_holds_up_nobody_else(access, client, node, monkeypatch):
    monkeypatch.setattr(authenticator, "CALLS_PER_SECOND", 0.0)
    monkeypatch.setattr(authenticator, "BURST", 3.0)
    assert [client.post(guard.SITE_PULL).status_code for _ in range(4)][-1] == 429
    for _ in range(3):
        node.attach()
    with pytest.raises(httpx.HTTPStatusError, match="429"):
        node.attach()
    other = ScriptedNode(access)
    with other.client:
        assert other.attach() == other.id


def test_a_second_agent_cannot_displace_one_that_is_waiting(access, grid, node):
    node.attach()
    with ThreadPoolExecutor() as pool:
        pull = pool.submit(node.pull)
        time.sleep(1)
        with pytest.raises(InputError, match="already has an agent"):
            serve_node(Attachment(access.address, access.authority, node.key), bytes)
        grid.push_messages([new_message(grid, node.id, b"wake", 600)])
        assert pull.result(timeout=20)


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

        scope = {"type": "http", "method": "POST", "path": path, "headers": []}
        await guarded(scope, receive, asyncio.Queue().put)

    async def superlink(scope, receive, send):
        asked.append(scope["path"])
        if pushes_during_pull and len(asked) == 1:
            await call(guard.ANALYST_PUSH)
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b""})

    async def both():
        await asyncio.gather(call(guard.SITE_PULL, leaves), call(guard.ANALYST_PUSH))

    guarded = guard.Guard(superlink, Mock())
    asyncio.run(call(guard.SITE_PULL, leaves) if pushes_during_pull else both())
    return asked.count(guard.SITE_PULL)


@pytest.mark.parametrize("pushes_during_pull", [False, True])
@pytest.mark.parametrize(("leaves", "pulls"), [(False, 2), (True, 1)])
def test_a_push_repeats_a_held_pull_unless_the_site_has_left(
    monkeypatch, leaves, pulls, pushes_during_pull
):
    monkeypatch.setitem(guard.HOLD_SECONDS, guard.SITE_PULL, 0.4)
    assert count_pulls(leaves=leaves, pushes_during_pull=pushes_during_pull) == pulls
