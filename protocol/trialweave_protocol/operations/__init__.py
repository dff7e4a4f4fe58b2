"""Everything that a site can be asked. Each module says what its answers disclose."""

from typing import Any

from trialweave_protocol.operations.base import Request
from trialweave_protocol.operations.learn import Borrow, FitEffect
from trialweave_protocol.operations.regress import Regress, Score
from trialweave_protocol.operations.summarise import Evaluate, Summarise
from trialweave_protocol.operations.weigh import FitArms, Weigh

_ALL: tuple[type[Request[Any]], ...] = (
    Summarise,
    Regress,
    Score,
    FitEffect,
    Borrow,
    FitArms,
    Evaluate,
    Weigh,
)
REQUESTS = {request.operation: request for request in _ALL}
