"""Beside the SuperLink: send each request in a mailbox to its site's node, and file the reply."""

import base64
import json
import time
from collections.abc import Iterator
from pathlib import Path

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.serverapp import Grid, ServerApp

from trialweave_relay import RECORD

PAUSE_SECONDS = 0.5
RETRY_SECONDS = 10.0
# After this, Flower reports an unanswered message as lost, and it is sent again.
LIFETIME_SECONDS = 1800.0

app = ServerApp()


class Relay:
    def __init__(self, grid: Grid, mailbox: Path) -> None:
        self._grid, self._mailbox = grid, mailbox
        self._sites: dict[int, str] = {}
        # By message: the node that is asked for its site's name, or the request that is on its way.
        self._asked: dict[str, int | Path] = {}
        self._retry_at: dict[int | Path, float] = {}

    def step(self) -> int:
        """Send what is due, and return the number of replies filed."""
        online = set(self._grid.get_node_ids())
        for node in filter(self._is_due, online - self._sites.keys()):
            self._send(node, node, "query.site", ConfigRecord())
        nodes = {site: node for node, site in self._sites.items() if node in online}
        for request, site, envelope in self._requests():
            if site in nodes:
                record = ConfigRecord({"envelope": envelope})
                self._send(request, nodes[site], "query.relay", record)
        replies = self._grid.pull_messages(list(self._asked)) if self._asked else []
        return sum(map(self._take, replies))

    def _is_due(self, subject: int | Path) -> bool:
        return (
            subject not in self._asked.values()
            and self._retry_at.get(subject, 0.0) <= time.monotonic()
        )

    def _requests(self) -> Iterator[tuple[Path, str, bytes]]:
        for request in filter(self._is_due, self._mailbox.glob("*.request")):
            if request.with_suffix(".reply").exists():
                continue
            try:
                letter = json.loads(request.read_bytes())
                if letter["format"] == 1:
                    yield request, letter["site"], base64.urlsafe_b64decode(letter["envelope"])
            except (FileNotFoundError, ValueError, KeyError, TypeError):
                # The analyst has just collected it, or it is still being copied in.
                continue

    def _send(self, subject: int | Path, node: int, kind: str, record: ConfigRecord) -> None:
        message = Message(RecordDict({RECORD: record}), node, kind, ttl=LIFETIME_SECONDS)
        for message_id in filter(None, self._grid.push_messages([message])):
            self._asked[message_id] = subject

    def _take(self, reply: Message) -> bool:
        subject = self._asked.pop(reply.metadata.reply_to_message_id)
        if reply.has_error():
            print(f"{subject} got no answer. Check the site's agent and its node's settings.")
            self._retry_at[subject] = time.monotonic() + RETRY_SECONDS
            return False
        record = reply.content.config_records[RECORD]
        if isinstance(subject, int):
            self._sites[subject] = str(record["site"])
            return False
        assert isinstance(record["envelope"], bytes)
        envelope = base64.urlsafe_b64encode(record["envelope"]).decode()
        letter = {"format": 1, "site": self._sites[reply.metadata.src_node_id]}
        # The analyst must never find half a reply.
        draft = subject.with_suffix(".part")
        draft.write_text(json.dumps(letter | {"envelope": envelope}))
        draft.replace(subject.with_suffix(".reply"))
        return True


@app.main()
def main(grid: Grid, context: Context) -> None:
    mailbox = Path(str(context.run_config["mailbox"]))
    if not mailbox.is_absolute():
        raise ValueError("Give the mailbox's absolute path: --run-config \"mailbox='/path'\"")
    relay, last_reply = Relay(grid, mailbox), time.monotonic()
    while time.monotonic() - last_reply < float(context.run_config["idle-seconds"]):
        if relay.step():
            last_reply = time.monotonic()
        time.sleep(PAUSE_SECONDS)
