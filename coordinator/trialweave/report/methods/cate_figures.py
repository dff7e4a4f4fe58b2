"""What the figures of the effect's variation hold. templates/methods/cate.html draws them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from trialweave.analyses.results import Estimate
from trialweave.report.axes import Axis
from trialweave.report.forest import Line
from trialweave.report.formats import significant
from trialweave.report.measures import Measure

if TYPE_CHECKING:
    from trialweave.analyses.cate.findings import Curve

_LETTERS = 26  # that fit under one panel


@dataclass(frozen=True)
class Strip:
    """Estimates on one axis, each with a label and a note."""

    axis: Axis
    lines: list[Line]

    @classmethod
    def of(cls, rows: Sequence[tuple[str, str, Estimate]], measure: Measure) -> Self:
        ends = [end for *_, estimate in rows for end in (estimate.lower, estimate.upper)]
        decimals = max(measure.precision(estimate) for *_, estimate in rows)
        lines = [
            Line(
                "trial",
                label,
                estimate,
                measure.point(estimate, decimals),
                measure.span(estimate, decimals),
                weight=note,
            )
            for label, note, estimate in rows
        ]
        return cls(Axis.covering(ends, measure), lines)


@dataclass(frozen=True)
class Panel:
    """One covariate's curve. Positions are percentages from the left and from the top."""

    name: str
    joined: bool  # a number's points are joined, and a category's stand apart
    points: list[tuple[float, float, float, float]]  # x, and y of the effect and of its limits
    ticks: list[tuple[float, str]]

    @classmethod
    def of(cls, name: str, curve: "Curve", effects: Axis) -> Self:
        numbers = [value for value in curve.at if not isinstance(value, str)]
        if joined := len(numbers) > 2:
            axis = Axis(numbers[0], numbers[-1], Measure(name))
            places, ticks = [axis.position(value) for value in numbers], axis.ticks
            ticks = ticks[:: 1 + (sum(len(label) + 1 for _, label in ticks) > _LETTERS)]
        else:
            places = [round(100 * (i + 0.5) / len(curve.at), 2) for i in range(len(curve.at))]
            labels = [at if isinstance(at, str) else significant(at) for at in curve.at]
            room = max(_LETTERS // len(labels), 2)
            short = [text if len(text) <= room else f"{text[: room - 1]}…" for text in labels]
            ticks = list(zip(places, short, strict=True))
        effect, lower, upper = (
            [round(100 - effects.position(value), 2) for value in values]
            for values in (curve.effect, curve.lower, curve.upper)
        )
        return cls(name, joined, list(zip(places, effect, lower, upper, strict=True)), ticks)

    @property
    def line(self) -> str:
        return " ".join(f"{x},{y}" for x, y, _, _ in self.points)

    @property
    def band(self) -> str:
        lower = [f"{x},{y}" for x, _, y, _ in self.points]
        return " ".join(lower + [f"{x},{y}" for x, _, _, y in reversed(self.points)])
