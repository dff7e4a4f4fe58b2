"""How each covariate lies in a trial. Pooled, that gives the axes on which terms are named."""

from typing import Annotated, ClassVar, Generic, Self

from pydantic import model_validator

from trialweave_protocol.axes import Axis
from trialweave_protocol.bases import Factor
from trialweave_protocol.captions import Caption, covariate_names
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.operations.base import Answer, BlurredMeans, FixedRequest
from trialweave_protocol.wire import Wire

MOST_SPLITS = 40  # of one number's range


class Marginal(Wire):
    """Blurred counts. A number's points are not sent, since they follow from these figures."""

    missing: tuple[int]
    levels: tuple[int, ...] = ()
    moments: Annotated[BlurredMeans | None, Caption("")] = None
    fractional: Annotated[tuple[int], Caption("People whose value is not whole")] = (0,)
    # For each point: the people of its cell below it, and at it.
    splits: Annotated[tuple[int, ...], Caption("People below, and at, round points")] = ()


class Marginals(Wire):
    people: tuple[int]
    marginals: Annotated[tuple[Marginal, ...], Caption("", covariate_names)]


class Describe(FixedRequest[Marginals]):
    operation = "describe"
    briefly = "How each covariate is distributed"
    answer = Marginals
    portion = 0.0
    of_everyone = True
    discloses = (
        "For each covariate, blurred numbers of people who lack it, who have each level, or who "
        "lie below and at some round points; and a number's blurred mean and standard deviation. "
        "Nothing about the outcome."
    )

    @classmethod
    def most_descriptive(cls, rows: CohortDefinition) -> int:
        return 1 + sum(1 + (levels or 3 + 2 * MOST_SPLITS) for levels in rows.levels)

    @classmethod
    def most_about_outcome(cls, rows: CohortDefinition, room: int) -> int:
        return 0


class OnAxes(FixedRequest[Answer], Generic[Answer]):
    """A fixed request in terms of the public axes, from which both sides build the same shapes."""

    derived: ClassVar[tuple[str, ...]] = ("axes",)
    follows: ClassVar[tuple[str, ...]] = (Describe.operation,)
    of_everyone = True

    axes: tuple[Axis, ...]

    @model_validator(mode="after")
    def _one_axis_each(self) -> Self:
        if [axis.levels for axis in self.axes] != self.rows.levels:
            raise ValueError("each covariate needs an axis of its own kind")
        return self

    def names(self, factor: Factor) -> bool:
        return factor.covariate < len(self.axes) and self.axes[factor.covariate].names(factor)
