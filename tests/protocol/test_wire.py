import hashlib

from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.variables import Range


def test_a_digest_has_one_spelling_and_no_defaults():
    assert Range(max=1e16).digest() == hashlib.sha256(b'{"max":1e+16}').hexdigest()


def test_a_remembered_digest_changes_nothing_else():
    first = Range(min=1)
    assert first.digest() != first.model_copy(update={"min": 2.0}).digest()
    assert (first, dict(first)) == (Range(min=1), {"min": 1, "max": None})
    assert first.to_bytes() == b'{"min":1.0}'


def test_what_keys_a_cohorts_noise_outlasts_an_upgrade():
    """Another spelling of a number, or a new option's default, would draw the noise afresh."""
    rows = CohortDefinition(cohort={"age": Range(min=1e-7, max=1e16)})
    assert rows.definition == '{"cohort":{"age":{"min":1e-07,"max":1e+16}}} []'
