"""Outcomes in transport: the models, their averages in the target, and the weighted trials.

Arrays by arm have the control first.
"""

from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import PositiveFloat

from trialweave_protocol.captions import Caption, arm_names, each_by_arm
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.features import Features
from trialweave_protocol.operations.base import BlurredEstimates, FixedRequest
from trialweave_protocol.operations.membership import Ratio
from trialweave_protocol.operations.summarise import SHARED, PopulationTotal, Recipe, Relations
from trialweave_protocol.wire import Array, Floats, Wire

ESTIMATORS = ("unadjusted", "doubly_robust", "imputation", "weighting")
TO_EFFECT = np.array([[1.0, -1.0], [0.0, 1.0]])  # from the arms to the control and the effect

# Each of these figures is one more look at an arm's events, and the headline does not rest on
# them, so they are blurred by more than one person.
_SCORE_PARTS, _SECONDARY_PARTS = 2.0, 1.5


class ArmModels(Wire):
    """A regression for each arm on some columns of the design, fitted to all the trials."""

    columns: tuple[int, ...]
    coefficients: Array  # columns × arms
    logistic: bool


class FitArms(PopulationTotal):
    """One step of Newton's method. By arm: the score, the information, and squared residuals.

    Of a wide model, each arm has only the first row of its information. The other `products` come
    last, for both arms together, and in the first step alone.
    """

    operation = "fit-arms"
    briefly = "Totals for a regression of the outcome in each arm"
    derived = (*SHARED, "models", "part", "products")
    follows = ("summarise", "relate", "fit-arms")
    discloses = (
        "Nothing that can be read by itself. Added to the other sites' shares, with noise: the "
        "totals behind one regression of the outcome in each arm, over all the trials. Beyond "
        "four, it has at most one coefficient per 24 people."
    )

    models: ArmModels
    part: PositiveFloat  # in the residuals
    products: Literal["by-arm", "together", "none"] = "by-arm"

    def parts(self) -> Floats:
        reach = self.features.reach[list(self.models.columns)]
        first, second = self.features.pairs(self.models.columns)
        scale = 4 if self.models.logistic else 1
        paired = reach[first] * reach[second] / scale
        information = np.append(reach / scale, paired[: len(paired) * (self.products == "by-arm")])
        squares = _square_part(self.rows, self.part)
        own = np.concatenate([_SCORE_PARTS * self.part * reach, information, [squares]])
        shares = 2 * self.chance, 2 * (1 - self.chance)
        together = max(shares) * paired[: len(paired) * (self.products == "together")]
        return np.concatenate([*np.outer(shares, own), together])

    def residual_part(self) -> float:
        return self.part

    def about_outcome(self) -> int:
        return self.models.coefficients.size


class Averages(NamedTuple):
    """Sums over the target. Values are the control's and the effect, less the request's centres."""

    people: Floats
    values: Floats
    gradients: Floats  # arms × the models' columns: of the modelled means, by their coefficients
    # Under squared weights, the cross-products of 1, the modelled values and the linearised ones.
    products: Floats


class AverageArms(PopulationTotal):
    operation = "average-arms"
    briefly = "The outcome that the trials' models predict for your people"
    derived = (*SHARED, "models", "centres", "slopes", "membership")
    follows = ("summarise", "weigh-alone", "relate", "tilt", "fit-arms")
    discloses = (
        "Nothing about this site's outcomes. With noise, and added to any other site of the "
        "target: the average of the trials' outcome models over its people, and their spread."
    )

    models: ArmModels
    centres: Array  # about what the models average to
    slopes: Array  # design × arms: how the weighted means move with the target's
    membership: tuple[float, ...] = ()  # the log odds behind logistic weights

    def shapes(self) -> Averages:
        reach, models = self.features.reach, self.models
        own = reach[list(models.columns)]
        modelled = np.linalg.norm((own[:, None] * models.coefficients @ TO_EFFECT)[1:], axis=0)
        if models.logistic:
            # Unequal intercepts make the difference in risk vary with the risk itself.
            apart = min(abs(np.diff(models.coefficients[0])[0]), 1)
            modelled = np.minimum((modelled + np.array([0, apart * modelled[0]])) / 4, 1)
        linearised = np.linalg.norm((reach[:, None] * self.slopes @ TO_EFFECT)[1:], axis=0)
        values = np.append(modelled, linearised)
        values = np.append(1, np.maximum(values, 1e-3 * values.max() or 1e-9))
        part = self.weight_part
        return Averages(
            np.array([part]),
            part * values[1:3],
            part * np.tile(own, (2, 1)) / (4 if models.logistic else 1),
            part**2 * np.outer(values, values),
        )

    def parts(self) -> Floats:
        return flattened(self.shapes())

    def read(self, figures: Floats) -> Averages:
        return Averages(*shaped(figures, self.shapes()))


class Weighed(NamedTuple):
    """Sums over the trials. Those by arm divide a weight by the chance of the person's arm."""

    people: Floats  # their number, their weights and their squared weights
    arms: Floats  # by arm, the weights and their squares
    terms: Floats  # arms × terms, weighted
    # By arm, less the request's centres: the unadjusted, doubly robust and weighted outcomes.
    outcomes: Floats
    variances: Floats  # for each estimator, of the control, of the treated, and between them
    disagreements: Floats  # variances of the doubly robust effect less each of the other two
    follow_up: Floats  # with a horizon, of the `small` trials, for `falls_short`
    trials: Floats  # the weights of each listed trial
    learners: Floats  # the people of trials with a super learner, and each candidate's part of them


class Weigh(PopulationTotal):
    operation = "weigh"
    briefly = "The outcome and the covariates, weighted to the target"
    derived = (
        *SHARED,
        *("ratio", "models", "centres", "slopes", "gradients", "sensitivity"),
        *("parts_of_outcome", "sizes", "people", "several", "small"),
    )
    follows = (*AverageArms.follows, "average-arms")
    discloses = (
        "Nothing that can be read by itself. Added to the other sites' shares, with noise: six "
        "totals of the outcome over all the trials, plain and weighted to the target, with their "
        "variances; the weighted totals of the covariates; each large trial's total weight; and "
        "the super learner's average mixture. With a horizon, how many in the small trials were "
        "followed to it. No site's own model leaves."
    )

    ratio: Ratio
    models: ArmModels
    centres: Array  # the models' means in the target
    slopes: Array  # as for `AverageArms`
    gradients: Array  # of those means, as in `Averages`
    sensitivity: Array  # of both arms' coefficients to both arms' scores
    parts_of_outcome: tuple[PositiveFloat, PositiveFloat]  # of the outcome, and of its residual
    sizes: dict[str, int]  # of the large trials
    people: float  # about how many there are in all the trials
    several: bool  # whether there is more than one
    small: tuple[str, ...] = ()  # whose follow-up is judged together

    def shapes(self) -> Weighed:
        weight, (plain, residual) = self.ratio.part, self.parts_of_outcome
        by_arm = 1 / np.array([1 - self.chance, self.chance])
        ends = np.array([plain, weight * residual, weight * residual, weight * plain])
        products = np.append(by_arm**2, by_arm.prod() / 4)
        squares = np.array([_square_part(self.rows, each) for each in ends])
        secondary = [_SECONDARY_PARTS, 1, _SECONDARY_PARTS]
        # One person can shift a trial's mixture, by about this share.
        mixture = max([*self.sizes.values(), 20]) / 20
        return Weighed(
            np.array([1, weight, 2 * weight**2]),
            np.array([weight * by_arm, 2 * (weight * by_arm) ** 2]),
            np.outer(weight * by_arm, self.features.reaches),
            np.outer(secondary * ends[[0, 1, 3]], by_arm),
            np.outer(squares, products),
            squares[2:] * by_arm.max() ** 2,
            np.ones(4 * self.rows.kind.has_follow_up),
            np.full(len(self.sizes), weight),
            np.full(1 + len(self.recipe.learners), mixture),
        )

    def parts(self) -> Floats:
        return flattened(self.shapes())

    def read(self, figures: Floats) -> Weighed:
        return Weighed(*shaped(figures, self.shapes()))

    def residual_part(self) -> float:
        return self.parts_of_outcome[1]

    def about_outcome(self) -> int:
        return 6 + 4 * self.rows.kind.has_follow_up


class Alone(Wire):
    # By arm, for as many of the `ESTIMATORS` as there is room for. The target is taken as known.
    means: Annotated[
        BlurredEstimates,
        Caption("Mean outcome", lambda rows, _: each_by_arm(rows, ESTIMATORS), leading=True),
    ]
    effective: Annotated[
        tuple[int, ...], Caption("Effective size", lambda rows, _: [*arm_names(rows), "everyone"])
    ]
    # The weighted means' largest gap, in people who would close it.
    shortfall: Annotated[tuple[int, ...], Caption("Largest gap to the target, in people")]

    @property
    def estimators(self) -> tuple[str, ...]:
        return ESTIMATORS[: len(self.means.values) // 2]


class WeighAlone(FixedRequest[Alone]):
    operation = "weigh-alone"
    briefly = "Each arm's mean outcome, plain and weighted to the target"
    answer = Alone
    of_everyone = True
    derived = ("features", "relations", "target_means")
    follows = ("summarise",)
    portion = 0.4
    discloses = (
        "Blurred, to compare the trials: each arm's mean outcome, plain and carried to the "
        "target, with their covariance (four means, or eight from 100 people); the weights' "
        "effective sizes; and how near to the target they came."
    )

    recipe: Recipe
    features: Features
    relations: Relations | None = None
    target_means: Array  # of the design

    @classmethod
    def most_descriptive(cls, rows: CohortDefinition) -> int:
        return 4

    @classmethod
    def most_about_outcome(cls, rows: CohortDefinition, room: int) -> int:
        return 4


def flattened(arrays: tuple[Floats, ...]) -> Floats:
    return np.concatenate([np.ravel(each) for each in arrays])


def shaped(figures: Floats, like: tuple[Floats, ...]) -> list[Floats]:
    pieces = np.split(figures, np.cumsum([each.size for each in like])[:-1])
    return [piece.reshape(each.shape) for piece, each in zip(pieces, like, strict=True)]


def _square_part(rows: CohortDefinition, part: float) -> float:
    """A sum of squares of events counts those events again, so it gets more noise."""
    return (3 if rows.kind.has_events else 1) * part**2
