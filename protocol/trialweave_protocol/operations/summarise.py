"""Each population's means, from which transport takes its scales, and what its sums share."""

from typing import Annotated, Literal, NamedTuple

from pydantic import NonNegativeInt, PositiveFloat

from trialweave_protocol.captions import Caption, number_names
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.features import Features
from trialweave_protocol.operations.base import BlurredMeans, FixedRequest, TotalRequest
from trialweave_protocol.wire import Array, Wire

MOST_FOLDS = 20
VALIDATION_FOLDS = 5

Candidate = Literal["linear", "ridge", "splines", "forest", "boosting", "lasso", "neighbours"]
WeightsMethod = Literal["entropy", "logistic", "flexible", "learned"]
Pooling = Literal["auto", "common", "reml"]


class Summary(Wire):
    """A target's sampling weights, if it has any, are in the means and the levels' counts."""

    numbers: BlurredMeans  # in their own units
    varied: Annotated[tuple[int, ...], Caption("People not at the median", number_names)]
    levels: Annotated[tuple[int, ...], Caption("People")]
    missing: Annotated[tuple[int, ...], Caption("People who lack")]
    weights: BlurredMeans | None = None


class Summarise(FixedRequest[Summary]):
    operation = "summarise"
    briefly = "The covariates' means and counts"
    answer = Summary
    of_everyone = True
    portion = 0.0
    discloses = (
        "Blurred: each number's mean and standard deviation, and how many people are not at its "
        "median; how many have each level, and lack each covariate. Of any sampling weights, the "
        "mean and standard deviation."
    )

    @classmethod
    def most_descriptive(cls, rows: CohortDefinition) -> int:
        return 2 + sum(1 + (levels or 3) for levels in rows.levels)

    @classmethod
    def most_about_outcome(cls, rows: CohortDefinition, room: int) -> int:
        return 0


class Level(NamedTuple):
    """A subgroup: one level of a category."""

    covariate: str
    level: NonNegativeInt


class Published(Wire):
    """A target that is known by a table, by term."""

    n: int
    means: tuple[float, ...]
    sds: tuple[float | None, ...]


class Recipe(Wire):
    """The plan's choices. With no learners the outcome models are plain regressions."""

    weights: WeightsMethod
    by_arm: bool  # whether each arm is weighted to the target by itself
    learners: tuple[Candidate, ...]
    folds: int
    pooling: Pooling
    table: Published | None = None

    @property
    def logistic(self) -> bool:
        return self.weights == "logistic"

    @property
    def tuned(self) -> bool:
        """Whether held-out loss chooses the density ratio."""
        return self.weights in ("flexible", "learned")

    @property
    def curved(self) -> bool:
        """Whether the weights match more of the target than its means."""
        return self.tuned or (not self.logistic and bool(self.learners))

    @property
    def cross_fitted(self) -> bool:
        """Whether a person's weight comes from a fit without their fold."""
        return self.weights == "learned" and self.folds > 1

    @property
    def fits(self) -> int:
        """Of the density ratio. Where there are several, each lacks one fold."""
        return self.folds if self.cross_fitted else VALIDATION_FOLDS if self.tuned else 1


class Relations(Wire):
    """How some standardised terms go together, for the sites that lack one of them."""

    terms: tuple[NonNegativeInt, ...]
    means: Array  # terms × terms: of the second, among the people who have the first
    covariance: Array  # within sites
    # By trial, the terms that hardly anyone has. Any that nobody has are borrowed too.
    lacked: dict[str, tuple[int, ...]] = {}


class PopulationTotal(TotalRequest):
    """A sum over the trials' people or the target's, or over one subgroup of them."""

    of_everyone = True
    recipe: Recipe
    within: Level | None = None

    features: Features
    # What each person of a trial counts for, where that is not 1.
    counts: dict[str, float] = {}
    relations: Relations | None = None
    chance: float = 0.5  # of treatment, over all the trials
    # A target's sampling weights are divided by their mean, and then one person has this part.
    mean_weight: PositiveFloat = 1.0
    weight_part: PositiveFloat = 1.0

    @property
    def of_target(self) -> bool:
        return self.rows.treatment is None

    def about_outcome(self) -> int:
        return 0


SHARED = ("features", "counts", "relations", "chance", "mean_weight", "weight_part")
