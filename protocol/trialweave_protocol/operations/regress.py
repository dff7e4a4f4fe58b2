"""Regressions of the outcome on treatment, moderators and adjusters."""

from trialweave_protocol.operations.base import MaskedRequest, Participants, Request
from trialweave_protocol.wire import Array, Wire

FAMILY = "regression"


class Effects(Wire):
    """The treatment's coefficients in one model. The other coefficients stay at the site."""

    terms: tuple[str, ...]  # that interact with treatment; first comes the effect at their means
    coefficients: Array
    covariance: Array


class Regressions(Wire):
    participants: Participants
    overall: Effects
    moderated: Effects | None = None
    differences: Effects | None = None  # in risk, beside odds or risk ratios, for predictions
    means: dict[str, float] = {}  # of the terms in `moderated`, and of trial-level moderators
    unadjusted_for: tuple[str, ...] = ()
    clusters: int | None = None


class Regress(Request[Regressions]):
    operation = "regress"
    answer = Regressions
    family = FAMILY
    discloses = (
        "The number of people analysed in each arm, with losses as a band, and of any clusters; "
        "the treatment's effect and its interactions with the moderators, with their covariance, "
        "and for a binary outcome also as risk differences; the moderators' means."
    )

    robust: bool


class Score(MaskedRequest):
    """The sum holds a `Tally`, the shares of `small_trials`, and for odds or risk ratios those of
    a linear model too."""

    operation = "score"
    family = FAMILY
    discloses = (
        "Nothing that can be read by itself. Added to the other members' shares, it gives the "
        "pool's number of people in each arm, its moderators' means, and its regression's scores "
        "and information, coarsened, at a few fixed values of the treatment's effect."
    )
