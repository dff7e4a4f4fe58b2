"""Regressions of the outcome on treatment, moderators and adjusters."""

from trialweave_protocol.operations.base import MaskedRequest, Participants, Request
from trialweave_protocol.wire import Array, Wire


class Effects(Wire):
    """The treatment's coefficients in one model. The other coefficients stay at the site."""

    terms: tuple[str, ...]  # that interact with treatment, whose own coefficient comes first
    coefficients: Array
    covariance: Array


class Regressions(Wire):
    participants: Participants
    overall: Effects
    moderated: Effects | None = None
    means: dict[str, float] = {}  # of the numeric moderators in `moderated`
    unadjusted_for: tuple[str, ...] = ()


class Regress(Request[Regressions]):
    operation = "regress"
    answer = Regressions
    family = "regression"
    discloses = (
        "The number of people analysed in each arm, with losses as a band; the treatment's effect "
        "and its interactions with the moderators, with their covariance; the moderators' means."
    )

    robust: bool


class Score(MaskedRequest):
    """The sum holds n, the treated, the trials with rows, each moderator term's total, and then a
    quadratic summary of each model that `Regress` would fit."""

    operation = "score"
    family = "regression"
    discloses = (
        "Nothing that can be read by itself. Added to the other members' shares, it gives the "
        "pool's number of people in each arm, its moderators' means, and its regressions' scores "
        "and information."
    )
