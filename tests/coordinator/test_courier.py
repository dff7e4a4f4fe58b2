"""What the analyst is told of a reply that is the site's own, but of no use."""

import pytest

from trialweave.rounds.courier import Courier
from trialweave_protocol.envelopes import mark_of, seal
from trialweave_protocol.keys import Manifest, PrivateKeys
from trialweave_protocol.messages import Query, Reply

OURS, THEIRS = PrivateKeys.generate(), PrivateKeys.generate()


class LaterReply(Reply):
    novelty: int


class Site:
    def __init__(self, respond):
        self.respond, self.asked = respond, 0

    def deliver(self, messages):
        self.asked += 1
        yield "a", self.respond(mark_of(messages["a"]))


@pytest.mark.parametrize(
    ("respond", "words", "attempts"),
    [
        (lambda mark: seal(Reply(envelope=mark), THEIRS, OURS.public), "another request", 5),
        (
            lambda mark: seal(LaterReply(envelope=mark, novelty=1), THEIRS, OURS.public),
            "upgrade",
            1,
        ),
        (lambda _: b"trialweave/2\n...", "upgrade", 1),
        (lambda _: bytes(120_000_001), "limit of 120 MB", 1),
    ],
    ids=["empty", "a later field", "a later format", "too large"],
)
def test_the_site_is_awaited_with_the_reason(respond, words, attempts):
    site = Site(respond)
    courier = Courier(
        site, OURS, Manifest(format=1, coordinator=OURS.public, sites={"a": THEIRS.public})
    )
    assert not list(courier.deliver({"a": Query(contract="0")}))
    assert words in courier.why_silent("a")
    assert site.asked == attempts
