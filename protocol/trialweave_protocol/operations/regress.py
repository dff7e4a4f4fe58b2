"""Each trial's own regressions of the outcome on treatment, moderators and adjusters."""

from typing import Annotated

from trialweave_protocol.captions import Caption, each_by_arm
from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.layout import (
    cells,
    effects_width,
    model_names,
    number_terms,
    visit_models,
)
from trialweave_protocol.operations.base import BlurredEstimates, BlurredMeans, FixedRequest
from trialweave_protocol.wire import Wire


def _counted(rows: CohortDefinition, _: str) -> list[str]:
    names = [f"{each} off its median" if each in rows.covariates else each for each in cells(rows)]
    return each_by_arm(rows, names)


class Regressions(Wire):
    """In the order of `layout`. An effect that was not estimated has a variance of zero."""

    # By model, the coefficients that involve treatment, at the trial's own means.
    effects: dict[str, BlurredEstimates] = {}
    counts: Annotated[tuple[int, ...], Caption("People", _counted)] = ()
    numbers: Annotated[
        BlurredMeans, Caption("Centred and scaled", lambda rows, _: number_terms(rows))
    ]
    # By model, all its cross-products, as `Expansion.summary` has them. Only ever under `open`.
    products: dict[str, BlurredEstimates] = {}
    # Of the event on each term, in a linear model. They serve the trials that lack a covariate.
    slopes: Annotated[
        BlurredEstimates | None, Caption("The event's slope on", lambda rows, _: rows.terms)
    ] = None


class Regress(FixedRequest[Regressions]):
    operation = "regress"
    briefly = "The treatment's effect and how it varies, with counts and means"
    answer = Regressions
    one_arm_answers = True
    discloses = (
        "The treatment's effect in this trial, with its variance; with 20 people for each, its "
        "interactions with the moderators, and for a binary outcome the same as risk differences; "
        "with 10 people for each, its effect at a repeated outcome's other visits; "
        "where an odds ratio's covariates are imputed, with 10 people for each, their slopes; "
        "each arm's number of people at each level; and each number's mean and standard "
        "deviation. All are blurred."
    )

    robust: bool

    @classmethod
    def most_descriptive(cls, rows: CohortDefinition) -> int:
        return rows.arms * len(cells(rows)) + 2 * len(number_terms(rows))

    @classmethod
    def most_about_outcome(cls, rows: CohortDefinition, room: int) -> int:
        return cls._effects(rows, room) + len(rows.terms) * cls.has_slopes(rows, room)

    @classmethod
    def _effects(cls, rows: CohortDefinition, room: int) -> int:
        further, visits = cls.models(rows, room)[1:], visit_models(rows)
        return sum(1 if name in visits else effects_width(rows) for name in further)

    @classmethod
    def has_slopes(cls, rows: CohortDefinition, room: int) -> bool:
        wanted = rows.imputes_covariates and rows.family == "logistic"
        return wanted and 0 < len(rows.terms) <= room - cls._effects(rows, room)

    @staticmethod
    def models(rows: CohortDefinition, room: int) -> list[str]:
        """A trial with too few people for its own interactions adds them to the masked total."""
        names = model_names(rows)[: None if 2 * effects_width(rows) <= room else 1]
        visits = visit_models(rows)
        left = room - 2 * effects_width(rows) * (len(names) > 1)
        return [*names, *visits] if len(visits) <= left else names
