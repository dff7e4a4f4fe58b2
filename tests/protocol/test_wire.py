import hashlib

from trialweave_protocol.variables import Range


def test_a_digest_has_one_spelling_and_no_defaults():
    assert Range(max=1e16).digest() == hashlib.sha256(b'{"max":1e+16}').hexdigest()


def test_a_remembered_digest_changes_nothing_else():
    first = Range(min=1)
    assert first.digest() != first.model_copy(update={"min": 2.0}).digest()
    assert (first, dict(first)) == (Range(min=1), {"min": 1, "max": None})
    assert first.to_bytes() == b'{"min":1.0}'
