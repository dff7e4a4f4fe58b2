"""Who was lost before their outcome was known. A steered sum weights by this released model."""

from pydantic import Field, PositiveFloat

from trialweave_protocol.bases import Combination, Curve, Factor, Levels, Ramp, Term
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.models import PortableModel
from trialweave_protocol.operations.base import BlurredEstimates
from trialweave_protocol.operations.describe import OnAxes
from trialweave_protocol.wire import Wire

PERIODS = 6  # into which the time to a horizon is cut
MOST_LOSS_TERMS = 14
ONWARD_TERMS = 4
# The model's covariates are the plan's, and after them these.
ARM, STAGE, LATEST = range(3)
_REACH = 5  # SDs of the outcome, within which an earlier visit's value counts in a straight line


def stages_of(rows: CohortDefinition) -> int:
    """At which someone can be lost: the periods to a horizon, or the visits to the chosen one."""
    if rows.model.horizon:
        return PERIODS
    return 1 + list(rows.visits).index(rows.outcome.at or "") if rows.outcome and rows.visits else 1


class Losses(Wire):
    """As a steered request has them."""

    hazard: Combination  # the log odds of being lost at a stage, for someone who has reached it
    # What an earlier visit adds to the expected outcome: the coefficients of 1, the arm, the share
    # of visits made, and how far the latest value is from that expectation.
    onward: tuple[float, float, float, float] = (0, 0, 0, 0)
    typical: PositiveFloat = 1.0  # inflation of the variance, which the residuals' scale has in it


class LossModels(Wire):
    hazard: PortableModel
    onward: BlurredEstimates | None = None


class FitLosses(OnAxes[LossModels]):
    operation = "fit-losses"
    briefly = "Who is censored or lacks the outcome, if many are"
    answer = LossModels
    derived = ("axes", "centre", "sd")
    portion = 0.3
    discloses = (
        f"Where people are censored or lack the outcome, a regression on at most {MOST_LOSS_TERMS} "
        "public terms of who was lost, by arm and period, which is chosen and fitted after "
        "everyone's being lost has been secretly shifted. For a repeated outcome, also "
        f"{ONWARD_TERMS} blurred figures on how earlier visits foretell it."
    )

    centre: float  # of the outcome
    sd: float = Field(gt=0)

    @classmethod
    def most_descriptive(cls, rows: CohortDefinition) -> int:
        return MOST_LOSS_TERMS * (stages_of(rows) == 1)

    @classmethod
    def most_about_outcome(cls, rows: CohortDefinition, room: int) -> int:
        """To be censored is to have had no event, and who leaves follows from earlier visits."""
        return min(room + ONWARD_TERMS, MOST_LOSS_TERMS + ONWARD_TERMS) * (stages_of(rows) > 1)

    @property
    def treated(self) -> Factor:
        return Levels(covariate=len(self.axes) + ARM, levels=(1,))

    def design_terms(self) -> tuple[list[Term], list[Term]]:
        """Those that are no covariate's: the first that there is room for, and the last."""
        last, stage = stages_of(self.rows) - 1, len(self.axes) + STAGE
        first: list[Term] = [(), (self.treated,)]
        if not last:
            return first, []
        starts = sorted({0, last // 3, (2 * last + 1) // 3} - {last})
        line, *bends = ((Ramp(covariate=stage, low=start, high=last),) for start in starts)
        if self.rows.model.horizon:
            return [*first, line], [*bends, (self.treated, *line)]
        ends = self.centre - _REACH * self.sd, self.centre + _REACH * self.sd
        latest = Curve(covariate=len(self.axes) + LATEST, knots=ends, heights=(-1, 1))
        seen = (Ramp(covariate=stage, low=0, high=1),)
        return [*first, seen, (latest,)], [(self.treated, latest), *[line] * (last > 1)]

    def names(self, factor: Factor) -> bool:
        own = (each for terms in self.design_terms() for term in terms for each in term)
        return super().names(factor) or factor in own
