"""A finished analysis keeps its result, whatever a later version would make of its answers."""

from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from typing import Any

from trialweave.analyses.results import AnalysisResult, Failed
from trialweave.checks.results import Checks
from trialweave.rounds.journal import Record
from trialweave.stored_results import parse_result
from trialweave_protocol.errors import InputError
from trialweave_protocol.wire import close

Outcome = AnalysisResult | Failed


def record_of(outcome: Outcome, checks: Checks | None = None) -> Record:
    result = outcome.model_dump(mode="json", exclude_none=True)
    found = None if checks is None else checks.model_dump(mode="json", exclude_none=True)
    return Record(version=version("trialweave"), result=result, checks=found)


def recalled(record: Record, replay: Callable[[], Outcome]) -> Outcome:
    """The replayed result if it is the recorded one or mends a failure, and else the record."""
    # These are raised where a later version asks other questions, or needs other permits.
    with suppress(InputError, RuntimeError):
        outcome = replay()
        if record.failed or _agree(record.result, record_of(outcome).result):
            return outcome
    return as_recorded(record)


def as_recorded(record: Record) -> Outcome:
    note = (
        f"Shown as trialweave {record.version} recorded it, since this version does not reproduce "
        "it from the journal. To analyse afresh, run the plan in a new output folder"
    )
    return parse_result(record.result | {"warnings": [*record.result["warnings"], note]})


def _agree(recorded: dict[str, Any], replayed: dict[str, Any]) -> bool:
    # A later version may add keys, and reword its warnings.
    return all(close(recorded[key], replayed.get(key)) for key in recorded.keys() - {"warnings"})
