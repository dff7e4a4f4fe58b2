"""The analyst's side against a scripted node, and the real node against the analyst's Grid."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from flwr.app import RecordDict
from flwr.common.serde import message_to_proto

from exchange.handlers import SECRET, obedient
from exchange.scripted import ScriptedNode
from trialweave.exchange import flower, guard
from trialweave.exchange import grid as connection
from trialweave.exchange.flower import FlowerExchange
from trialweave.exchange.grid import new_message
from trialweave_protocol.errors import InputError
from trialweave_protocol.flower import FAILURE, LARGEST_PAYLOAD, payload_of
from trialweave_site.serve import flower as site


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setitem(guard.HOLD_SECONDS, guard.ANALYST_PULL, 0.1)
    with ThreadPoolExecutor() as pool:
        yield pool


def ask(pool, exchange, payload=b"question"):
    return pool.submit(dict, exchange.deliver({"a": payload}))


def test_a_site_that_attaches_late_is_served(pool, grid, node):
    replies = ask(pool, FlowerExchange(grid, {"a": node.id}, wait_seconds=15))
    time.sleep(0.3)
    node.attach()
    node.reply(node.pull()[0], b"answer")
    assert replies.result() == {"a": b"answer"}


def test_a_message_lost_in_silence_is_sent_again(pool, grid, node):
    node.attach()
    replies = ask(pool, FlowerExchange(grid, {"a": node.id}, wait_seconds=15, resend_seconds=0.3))
    node.pull()
    [again] = node.pull()
    assert payload_of(again) == b"question"
    node.reply(again, b"answer")
    assert replies.result() == {"a": b"answer"}


def test_a_message_that_bounced_is_sent_again_when_the_site_returns(pool, grid, node):
    node.attach()
    exchange = FlowerExchange(grid, {"a": node.id}, wait_seconds=15)
    replies = ask(pool, exchange)
    node.pull()
    node.detach()
    time.sleep(0.7)
    node.attach()
    node.reply(node.pull()[0], b"answer")
    assert replies.result() == {"a": b"answer"}


def test_a_reply_lost_with_its_connection_is_asked_for_again(pool, grid, node):
    def cut_off(message_ids):
        while not type(grid).pull_messages(grid, message_ids):
            pass
        del grid.pull_messages
        raise ConnectionError("The connection broke.")

    grid.pull_messages = cut_off
    node.attach()
    replies = ask(pool, FlowerExchange(grid, {"a": node.id}, wait_seconds=15))
    node.reply(node.pull()[0], b"lost")
    node.reply(node.pull()[0], b"answer")
    assert replies.result() == {"a": b"answer"}


def test_the_wait_is_bounded_and_a_late_reply_is_not_taken_for_the_next(pool, grid, node):
    node.attach()
    exchange = FlowerExchange(grid, {"a": node.id}, wait_seconds=0.3)
    assert ask(pool, exchange, b"first").result(timeout=10) == {}
    node.reply(node.pull()[0], b"late")
    exchange.wait_seconds = 15
    replies = ask(pool, exchange, b"second")
    node.reply(node.pull()[0], b"timely")
    assert replies.result() == {"a": b"timely"}


def test_messages_too_large_for_one_push_go_in_several(pool, access, grid, monkeypatch):
    monkeypatch.setattr(guard, "LARGEST_BODY", 110_000)
    monkeypatch.setattr(flower, "LARGEST_PAYLOAD", 100_000)
    nodes = {name: ScriptedNode(access) for name in "abc"}
    exchange = FlowerExchange(grid, {name: nodes[name].attach() for name in nodes}, wait_seconds=15)
    replies = pool.submit(dict, exchange.deliver(dict.fromkeys(nodes, bytes(45_000))))
    for name, node in nodes.items():
        with node.client:
            node.reply(node.pull()[0], name.encode())
    assert replies.result() == {"a": b"a", "b": b"b", "c": b"c"}


def test_what_cannot_be_delivered_is_refused_before_anything_is_sent(grid):
    exchange = FlowerExchange(grid, {"a": 2}, wait_seconds=0)
    with pytest.raises(ValueError, match="'b' is not enrolled"):
        dict(exchange.deliver({"b": b""}))
    with pytest.raises(ValueError, match="carries at most"):
        dict(exchange.deliver({"a": bytes(LARGEST_PAYLOAD + 1)}))


def test_the_node_keeps_failures_to_itself_and_frees_its_lease(pool, access, grid, node, caplog):
    def handle(payload):
        if payload == b"stop":
            raise SystemExit
        return obedient("a")(payload)

    def reply_to(message):
        sent = grid.push_messages([message])
        replies = (reply for _ in range(100) for reply in grid.pull_messages(sent))
        return next(replies)

    attachment = site.Attachment(access.address, access.authority, node.key)
    serving = pool.submit(site.serve_node, attachment, handle)
    exchange = FlowerExchange(grid, {"a": node.id}, wait_seconds=15)
    try:
        assert dict(exchange.deliver({"a": b"hello"})) == {"a": b"a:hello"}
        malformed = new_message(grid, node.id, b"", 600)
        malformed.content = RecordDict()
        for message in (
            new_message(grid, node.id, b"raise", 600),
            new_message(grid, node.id, b"inflate %d" % (LARGEST_PAYLOAD + 1), 600),
            malformed,
        ):
            reply = reply_to(message)
            assert reply.error.reason == FAILURE
            assert SECRET.encode() not in message_to_proto(reply).SerializeToString()
        assert SECRET in caplog.text
    finally:
        grid.push_messages([new_message(grid, node.id, b"stop", 600)])
    assert isinstance(serving.exception(timeout=10), SystemExit)
    assert node.id not in grid.get_node_ids()


def test_a_bundle_that_is_offered_is_never_fetched(pool, access, node, monkeypatch):
    paths, serve = set(), guard.Guard._serve

    async def recording(self, scope, receive):
        paths.add(scope["path"])
        return await serve(self, scope, receive)

    monkeypatch.setattr(guard.Guard, "_serve", recording)
    project = connection.EMPTY_PROJECT.replace("unused:client", "exchange.handlers:broken")
    monkeypatch.setattr(connection, "EMPTY_PROJECT", project)
    attachment = site.Attachment(access.address, access.authority, node.key)
    serving = pool.submit(site.serve_node, attachment, lambda payload: payload or sys.exit())
    with connection.connect(access) as grid:
        assert grid.run.fab_hash
        exchange = FlowerExchange(grid, {"a": node.id}, wait_seconds=30)
        replies = dict(exchange.deliver({"a": b"hello"}))
        grid.push_messages([new_message(grid, node.id, b"", 600)])
        serving.exception(timeout=30)
    assert replies == {"a": b"hello"}
    assert guard.SITE_PUSH in paths
    assert paths <= guard.SITE_PATHS | guard.ANALYST_PATHS


def test_a_node_that_is_not_enrolled_gives_up(access):
    stranger = ScriptedNode(access, enrolled=False)
    with stranger.client, pytest.raises(InputError, match="never enrolled"):
        site.serve_node(site.Attachment(access.address, access.authority, stranger.key), bytes)
