"""Cross-products, from which the coordinator fits one model to all trials' rows.

The columns are always treatment; treatment × each moderating term less its mean in the trial; and
every term. One that is withheld, or is not in the model, is constant, so its products are zero.
"""

from trialweave_protocol.operations.base import MaskedRequest, Participants, Request
from trialweave_protocol.operations.regress import FAMILY
from trialweave_protocol.wire import Array, Wire


class Point(Wire):
    """Where to expand the likelihood. Without one, a trial expands at its own rough estimate."""

    coefficients: Array
    bread: Array | None  # their inverse information in the whole fit, for leverages


class Products(Wire):
    within: Array  # of the columns and, last, the working outcome, about their weighted means
    meat: Array | None
    # The total weight and those means, where the model has a random intercept.
    weight: float
    level: Array | None


class Summaries(Wire):
    participants: Participants
    # "overall" has no interactions. "differences" is linear, for predicting risk differences.
    models: dict[str, Products]
    means: dict[str, float] = {}  # of the moderating terms
    unadjusted_for: tuple[str, ...] = ()
    clusters: int | None = None


class CrossProducts(Request[Summaries]):
    operation = "cross-products"
    answer = Summaries
    family = FAMILY
    discloses = (
        "The number of people analysed in each arm, with losses as a band, and of any clusters; "
        "the moderators' means; and the sums of squares and products of treatment, covariates and "
        "outcome. For a binary or survival outcome these are scores and information, coarsened, "
        "at coefficients that the site has checked. No event time leaves."
    )

    robust: bool = False
    points: dict[str, Point] = {}


class PooledProducts(MaskedRequest):
    """The sum holds a `Tally`, and then `within` and `meat` of each of `model_names`."""

    operation = "pooled-products"
    family = FAMILY
    discloses = (
        "Nothing that can be read by itself. Added to the other members' shares, it gives the "
        "pool's number of people in each arm, its moderators' means, and its coarsened sums of "
        "squares and products, or scores and information, about each member's own means."
    )

    robust: bool = False
    points: dict[str, Point] = {}
