"""The hierarchical learner's fixed requests. Whatever it asks after them is steered."""

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveFloat

from trialweave_protocol.bases import Term
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.models import PortableModel
from trialweave_protocol.operations.base import BlurredEstimates, Sum, TotalRequest
from trialweave_protocol.operations.describe import OnAxes
from trialweave_protocol.policies import OVERALL_FIGURES
from trialweave_protocol.wire import Floats, Wire

MOST_CROSSED = 160
CLIPS = (1.5, 2.5, 4.0)  # in a trial's residual standard deviations
TAIL_FIGURES = 3
OWN_PORTION = 0.4  # of the room: one term for 25 people


class OwnFit(Wire):
    average: BlurredEstimates
    prognosis: PortableModel  # the mean outcome, without the contrast times the effect
    effect: PortableModel


class FitOwn(OnAxes[OwnFit]):
    operation = "fit-own"
    briefly = "The average effect, and a small regression of the outcome"
    answer = OwnFit
    portion = OWN_PORTION
    discloses = (
        "The trial's average effect, and a regression of its outcome on at most one public term "
        "per 25 people, chosen and fitted after every outcome has been secretly shifted."
    )

    @classmethod
    def most_about_outcome(cls, rows: CohortDefinition, room: int) -> int:
        return min(room + OVERALL_FIGURES, 100)


class SumModeration(OnAxes[Sum], TotalRequest):
    """Columns are the terms, each in its unit, times twice the contrast.

    The sum holds the scores of the first `tested` and their variances; the residuals' squares, and
    what lies beyond the first of the `CLIPS`, in all and times the contrast; the number of outcomes
    below zero; `sized` totals of the residuals' sizes, in all and then by the first terms; and the
    lower triangle of all columns' cross-products. Residuals are in units of `part`.
    """

    operation = "sum-moderation"
    briefly = "How strongly each covariate modifies the effect"
    derived = ("axes", "terms", "tested", "sized", "part")
    discloses = (
        "Nothing that can be read by itself. Added to the other sites' shares, it gives how the "
        "covariates go together in all trials, and how strongly each of a list of terms that the "
        "plan fixes, at most one per 22 people, modifies the effect. Of a measurement, it "
        "gives how each changes the spread, and how many values are below zero. Each figure is "
        "blurred by about one person's part."
    )

    terms: tuple[Term, ...] = Field(max_length=MOST_CROSSED)
    tested: NonNegativeInt
    sized: NonNegativeInt = 0
    part: PositiveFloat  # one person's, in the outcome

    def parts(self) -> Floats:
        crossed = len(self.terms) * (len(self.terms) + 1) // 2
        return np.ones(self.about_outcome() + crossed)

    def about_outcome(self) -> int:
        return 2 * self.tested + 1 + TAIL_FIGURES + self.sized
