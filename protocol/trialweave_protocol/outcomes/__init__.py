"""One class for each type of outcome. It supplies what differs, so nothing else asks the type."""

from trialweave_protocol.outcomes.base import OutcomeKind
from trialweave_protocol.outcomes.binary import Binary
from trialweave_protocol.outcomes.continuous import Continuous
from trialweave_protocol.outcomes.count import Count
from trialweave_protocol.outcomes.ordinal import Ordinal
from trialweave_protocol.outcomes.repeated import Repeated
from trialweave_protocol.outcomes.survival import Survival

KINDS: dict[str, OutcomeKind] = {
    "continuous": Continuous(),
    "binary": Binary(),
    "survival": Survival(),
    "ordinal": Ordinal(),
    "count": Count(),
    "repeated": Repeated(),
}
