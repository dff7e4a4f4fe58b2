"""Flower's undocumented behaviour that the exchange relies on. Read failures here first when
moving to a new version. Importing the two adapters checks the non-public names themselves.
"""

import os
import subprocess
import sys
import time
from datetime import timedelta

import httpx
import pytest
from flwr.common import constant as common
from flwr.supercore import date
from flwr.supercore.corestate import in_memory_corestate

from exchange.scripted import ScriptedNode
from trialweave.exchange import authenticator, guard
from trialweave.exchange import grid as connection
from trialweave.exchange.grid import connect, is_from_link, new_message
from trialweave_protocol.flower import payload_of
from trialweave_site.serve import launch


@pytest.fixture(autouse=True)
def _no_holds(monkeypatch):
    for path in guard.HOLD_SECONDS:
        monkeypatch.setitem(guard.HOLD_SECONDS, path, 0.0)


def send(grid, node, payload=b"question"):
    return grid.push_messages([new_message(grid, node.id, payload, 600)])


def test_inline_content_passes_through_and_is_handed_out_once(grid, node):
    assert node.attach() == node.id
    sent = send(grid, node, bytes(range(256)))
    [message] = node.pull()
    assert payload_of(message) == bytes(range(256))
    assert node.pull() == []
    node.reply(message, b"")
    [reply] = grid.pull_messages(sent)
    assert [reply.metadata.reply_to_message_id] == sent
    assert payload_of(reply) == b""
    assert not is_from_link(reply)
    # So an analyst whose pull was cut off learns of the loss from the next one.
    [again] = grid.pull_messages(sent)
    assert is_from_link(again)


def test_an_inline_message_outlives_its_upload_session(grid, node, monkeypatch):
    node.attach()
    with monkeypatch.context() as patch:
        patch.setattr(in_memory_corestate, "OBJECT_PUSH_SESSION_TTL_SECONDS", -1)
        sent = send(grid, node)
        node.reply(node.pull()[0], b"answer")
    assert [payload_of(reply) for reply in grid.pull_messages(sent)] == [b"answer"]


def test_a_message_for_a_node_that_never_attached_gets_an_empty_id(grid, node):
    assert node.id not in grid.get_node_ids()
    assert send(grid, node) == [""]


def test_the_link_answers_for_an_offline_node(grid, node):
    node.attach()
    sent = send(grid, node)
    node.detach()
    [reply] = grid.pull_messages(sent)
    assert is_from_link(reply)
    assert [reply.metadata.reply_to_message_id] == sent


def test_attaching_again_ends_the_lease_and_reports_the_message_in_hand_as_lost(grid, node):
    node.attach(launch.HEARTBEAT_SECONDS)
    sent = send(grid, node)
    node.pull()
    assert node.attach() == node.id
    [reply] = grid.pull_messages(sent)
    assert is_from_link(reply)


def test_the_door_allows_the_clocks_that_flower_does():
    assert authenticator.LEAST_AGE_SECONDS == -common.SYSTEM_TIME_TOLERANCE
    assert (
        authenticator.MOST_AGE_SECONDS == common.TIMESTAMP_TOLERANCE + common.SYSTEM_TIME_TOLERANCE
    )


def test_a_stranger_can_neither_attach_nor_pull_for_a_site(access, grid, node):
    node.attach()
    send(grid, node)
    stranger = ScriptedNode(access, enrolled=False)
    stranger.id = node.id
    with stranger.client:
        with pytest.raises(httpx.HTTPStatusError):
            stranger.attach()
        with pytest.raises(httpx.HTTPStatusError, match="401"):
            stranger.pull()
    assert len(node.pull()) == 1


def test_one_process_can_hold_two_runs(access, grid, node):
    node.attach()
    with connect(access) as other:
        assert other.run.run_id != grid.run.run_id
        assert all(send(grid, node) + send(other, node))


def test_heartbeats_keep_a_run_alive_and_silence_ends_it(access, monkeypatch):
    lease = common.HEARTBEAT_PATIENCE * common.HEARTBEAT_DEFAULT_INTERVAL
    assert lease >= 3 * connection.HEARTBEAT_SECONDS

    def advance_to(seconds):
        monkeypatch.setattr(
            in_memory_corestate, "now", lambda: date.now() + timedelta(seconds=seconds)
        )

    with connect(access) as silent:
        monkeypatch.setattr(connection, "HEARTBEAT_SECONDS", 0.02)
        with connect(access) as beating:
            advance_to(lease * 0.4)
            time.sleep(0.7)
            advance_to(lease * 1.1)
            beating.get_node_ids()
            with pytest.raises(connection.LinkError, match="connect again"):
                silent.get_node_ids()


@pytest.mark.parametrize(
    "module",
    ["trialweave.exchange.grid", "trialweave.exchange.link", "trialweave_site.serve.flower"],
)
def test_the_switches_are_set_before_flower_is_imported(module):
    # The script leaves as Flower's import begins, so none of Flower runs without the switches.
    script = f"""
import os, sys
def leave(event, arguments):
    if event == "import" and arguments[0].startswith("flwr"):
        print(os.getenv("FLWR_TELEMETRY_ENABLED"), os.getenv("FLWR_DISABLE_UPDATE_CHECK"))
        sys.exit()
sys.addaudithook(leave)
import {module}
"""
    environment = {name: value for name, value in os.environ.items() if "FLWR_" not in name}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment)
    assert printed.split() == [b"0", b"1"]


def test_flower_reads_the_switches():
    from flwr.supercore import constant, telemetry

    assert telemetry.FLWR_TELEMETRY_ENABLED == "0"
    assert os.environ[constant.FLWR_DISABLE_UPDATE_CHECK] == "1"
    assert constant.FLWR_SUPERGRID_API_URL == "disabled://none"
