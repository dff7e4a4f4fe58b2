"""Effect models: fitted on a trial's own rows, and combined with other trials' models."""

from typing import Literal

from trialweave_protocol.bases import Basis
from trialweave_protocol.models import PortableModel
from trialweave_protocol.operations.base import Participants, RelayRequest, Request
from trialweave_protocol.wire import Array, Wire

Learner = Literal["auto", "causal-forest", "s", "t", "x", "r", "dr", "bart-s", "bart-t", "linear"]


class LocalEffect(Wire):
    participants: Participants
    learner: str
    model: PortableModel
    average: float
    variance: float


class FitEffect(Request[LocalEffect]):
    operation = "fit-effect"
    answer = LocalEffect
    discloses = (
        "The number of people analysed in each arm, with losses as a band; the average effect and "
        "its variance; a small model of how the effect varies, with at most one term per 10 people."
    )

    learner: Learner


class BorrowedEffect(Wire):
    """Weights are of the trial's own model, then of those in the request."""

    model: PortableModel
    weights: Array
    regions: Basis
    region_weights: Array


class Borrow(RelayRequest[BorrowedEffect]):
    operation = "borrow"
    answer = BorrowedEffect
    relays = FitEffect
    discloses = (
        "A second small model, which blends this trial's model with other trials', and the share "
        "that each has in it, overall and in up to four broad groups of people."
    )

    learner: Learner
    ensemble: Literal["tan-forest", "tan-tree"]
