"""Effect models: fitted on a trial's own rows, and combined with other trials' models."""

from typing import Literal

from pydantic import PositiveFloat

from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.models import PortableModel
from trialweave_protocol.operations.base import BlurredEstimates, BlurredMeans
from trialweave_protocol.operations.describe import Describe, OnAxes
from trialweave_protocol.wire import Wire

Learner = Literal["auto", "causal-forest", "s", "t", "x", "r", "dr", "bart-s", "bart-t", "linear"]
Ensemble = Literal["tan-forest", "tan-tree", "stacking"]

MOST_TERMS = 60
MOST_LENDERS = 50
MOST_REGIONS = 4
_BLURRED = "Each figure is blurred by about one person's part."


class LocalEffect(Wire):
    average: BlurredEstimates
    model: PortableModel


class FitEffect(OnAxes[LocalEffect]):
    operation = "fit-effect"
    briefly = "The average effect, and a small model of who benefits"
    answer = LocalEffect
    portion = 0.5
    discloses = (
        "The average effect, and a small model of how the effect varies, with about one term per "
        "20 people at most. Its terms are on round points, and chosen from blurred outcomes. "
        f"{_BLURRED}"
    )

    learner: Learner

    @classmethod
    def most_about_outcome(cls, rows: CohortDefinition, room: int) -> int:
        return min(room, MOST_TERMS)


class FitLines(OnAxes[LocalEffect]):
    operation = "fit-lines"
    briefly = "The average effect, and its slope on each covariate"
    answer = LocalEffect
    discloses = (
        "The average effect, and its slope on each covariate, with about one slope per 10 people "
        f"at most; roughly how much of the effect's variation the slopes miss. {_BLURRED}"
    )

    @classmethod
    def most_about_outcome(cls, rows: CohortDefinition, room: int) -> int:
        return min(room, len(rows.terms) + 3 * len(rows.covariates))


class PooledEffect(Wire):
    average: BlurredEstimates
    model: PortableModel | None = None  # one for all trials comes with the first trial's answer


class FitPooled(OnAxes[PooledEffect]):
    operation = "fit-pooled"
    briefly = "The average effect, and a small model from all your trials"
    answer = PooledEffect
    portion = 0.5
    whole_site = True
    discloses = (
        "Only where one site holds all the trials: the trial's average effect, and a small model "
        "of the effect, learnt from all the site's trials that could answer alone, with about one "
        f"term per 20 people that it describes. {_BLURRED}"
    )

    learner: Learner
    indicator: bool  # whether the learner knows the trial; if not, one model describes them all

    @classmethod
    def most_about_outcome(cls, rows: CohortDefinition, room: int) -> int:
        return min(room, MOST_TERMS)


class BorrowedEffect(Wire):
    """Weights and shares are of the trial's own model, then of its lenders' in their order."""

    # Under stacking, the mixture. Under Tan's ensembles, how far the trial moves to the ensemble.
    weights: BlurredEstimates
    blend: PortableModel | None = None  # none where it hardly differs from the trial's own model
    regions: PortableModel | None = None  # disjoint boxes, with the share of the people in each
    shares: tuple[BlurredMeans, ...] = ()  # in each region


class Borrow(OnAxes[BorrowedEffect]):
    operation = "borrow"
    briefly = "A small model that blends yours with other trials'"
    answer = BorrowedEffect
    derived = ("axes", "models", "limit")
    follows = (Describe.operation, FitEffect.operation)
    portion = 0.5
    discloses = (
        "A second small model, which blends this trial's model with other trials', and the share "
        f"that each has in it, overall or in up to four broad groups of people. {_BLURRED}"
    )

    learner: Learner
    ensemble: Ensemble
    models: dict[str, PortableModel]  # by trial, the largest first
    limit: PositiveFloat  # no model's effect counts for more

    def lending(self, borrower: str) -> list[str]:
        """The borrower, then its lenders."""
        return [borrower, *[name for name in self.models if name != borrower][:MOST_LENDERS]]

    @classmethod
    def most_descriptive(cls, rows: CohortDefinition) -> int:
        return MOST_TERMS + MOST_REGIONS * (1 + 2 * (MOST_LENDERS + 1))

    @classmethod
    def most_about_outcome(cls, rows: CohortDefinition, room: int) -> int:
        return min(room, MOST_LENDERS)
