"""How each fixed request follows from signed answers. Coordinator and site run the same code.

A derivation is a function of the record, the permit and the step. It has the operation's name, in
the module named like the request's, and returns the request's `derived` fields. A member may have
lied in its answers, so it holds its numbers within limits that depend on no site's rows.
"""

from importlib import import_module
from typing import Any

from trialweave_protocol.operations import function_name, module_name
from trialweave_protocol.operations.base import FixedRequest
from trialweave_protocol.permits import Permit
from trialweave_protocol.record import Record


def derive(record: Record, permit: Permit, step: int = 0) -> Any:
    """The only request that a permit allows at this step."""
    if (key := ("request", permit.key, permit.sites, step)) not in record.memory:
        fields = {}
        if issubclass(permit.kind, FixedRequest) and permit.kind.derived:
            module = import_module(f"{__name__}.{module_name(permit.operation)}")
            fields = getattr(module, function_name(permit.operation))(record, permit, step)
        record.memory[key] = permit.request(step, **fields)
    return record.memory[key]
