"""Effect models: fitted on a trial's own rows, and combined with other trials' models."""

from typing import Literal

from trialweave_protocol.bases import Basis
from trialweave_protocol.models import PortableModel
from trialweave_protocol.operations.base import Participants, RelayRequest, Request
from trialweave_protocol.wire import Array, Wire

Learner = Literal["auto", "causal-forest", "s", "t", "x", "r", "dr", "bart-s", "bart-t", "linear"]
Ensemble = Literal["tan-forest", "tan-tree", "stacking"]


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


class FitPooled(Request[LocalEffect]):
    """One learner on the rows of all the site's trials that could each answer `FitEffect`."""

    operation = "fit-pooled"
    answer = LocalEffect
    discloses = (
        "Only where one site holds all the trials: the number of people analysed in each arm, with "
        "losses as a band; the average effect and its variance; a small model of the effect, "
        "learnt from all the site's trials, with at most one term per 10 people that it describes."
    )

    learner: Learner
    indicator: bool  # whether the learner knows the trial; if not, one model describes them all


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
    ensemble: Ensemble
