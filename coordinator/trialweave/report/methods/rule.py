"""Whom to treat: the rule in a chart and in words, and whether it did better than simpler ones."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from trialweave.analyses.results import Estimate, critical_value
from trialweave.report.calculator import Setting
from trialweave.report.competing import Excess
from trialweave.report.figures.decisions import DecisionTree, Node, QiniCurve
from trialweave.report.figures.intervals import interval_plot
from trialweave.report.formats import capitalised, listed, percent, significant
from trialweave.report.measures import Measure
from trialweave.report.parts import Part
from trialweave.report.report_section import ReportSection
from trialweave.report.tables import Table
from trialweave.report.trends import key_part
from trialweave_numerics.trees.boxes import binding
from trialweave_protocol.bases import Factor, Levels, Ramp

if TYPE_CHECKING:
    from trialweave.analyses.rule.result import Group, Leaf, Result

_RIVALS = {
    "gain_over_treating_all": "treating everyone",
    "gain_over_treating_none": "treating no one",
    "gain_over_treating_at_random": "treating as many at random",
}
_ALL, _NONE, _RANDOM = _RIVALS
_MOST_NAMED = 12  # covariates
_Group = TypeVar("_Group", bound="Group")


@dataclass
class RuleSection(ReportSection):
    result: "Result"

    def __post_init__(self) -> None:
        """Whatever is shown lies within what is possible."""
        result, bound = self.result, self.options.rows(self.plan).scale.bound
        most = bound + abs(self.options.threshold)
        shown = {
            "estimates": {
                key: _held(each, most if key in _RIVALS else bound)
                for key, each in result.estimates.items()
            },
            "leaves": [_if_telling(each, bound) for each in result.leaves],
            "calibration": [_if_telling(each, bound) for each in result.calibration],
            "qini": [e.model_copy(update={"gain": _held(e.gain, most)}) for e in result.qini],
            "qini_area": result.qini_area and _held(result.qini_area, bound),
        }
        self.result = result.model_copy(update=shown)

    @property
    def method(self) -> str:
        return "treatment rule"

    def label(self, key: str) -> str:
        return f"Gain over {_RIVALS[key]}" if key in _RIVALS else super().label(key)

    @property
    def distinct(self) -> dict[str, Estimate]:
        """Not the gain of treating everyone over treating everyone."""
        return {key: each for key, each in self.result.estimates.items() if each.se}

    def is_behind(self, excess: Excess, gain: int) -> bool:
        return not self._gives(excess.more) and super().is_behind(excess, gain)

    def _gives(self, arm: str) -> bool:
        """To anybody."""
        return any(leaf.treat == (arm == "treated") for leaf in self.result.leaves)

    @property
    def no_advice(self) -> str:
        if not any(self._gives(each.more) for each in self.excesses):
            return ""
        return (
            f"This analysis cannot say whom to give {self.words.treated}, since the arms differ in "
            "competing events, which a rule does not weigh."
        )

    def who_gains(self) -> list[str]:
        sentence = "Gains are averages over everyone, treated or not"
        if self.options.threshold:
            sentence += f", after taking off {self._least_benefit} for each person treated"
        *advice, gains = self._advice()
        if self.no_advice:
            first = f"Going by {self.quantity} alone, {advice[0][0].lower()}{advice[0][1:]}"
            advice[:1] = self.no_advice, first
        return [*advice, f"{gains} {sentence}."]

    def _advice(self) -> list[str]:
        result, treated = self.result, self.words.treated
        simpler = {"all": _ALL, "none": _NONE, "random": _RANDOM}.get(result.verdict, "")
        held_out = f"Among about {result.held_out:,} people who did not shape that choice"
        if len(result.leaves) == 1:
            other = _NONE if simpler == _ALL else _ALL
            group = "better left untreated" if simpler == _ALL else "worth treating"
            doubt = "" if result.estimates[other].lower > 0 else ", which is not a clear gain"
            return [
                f"No rule was found that does better than {_RIVALS[simpler]}: no group stood out "
                f"as {group}.",
                f"{held_out}, its gain was {self._gain(other)}{doubt}.",
            ]
        rival = _RANDOM if _RANDOM in result.estimates else _ALL
        gains = (
            f"It treats {percent(result.share_treated)} of people. {held_out}, its gain was "
            f"{self._gain(rival)}, and {self._gain(_NONE)}."
        )
        if not simpler:
            return [f"The rule is to give {treated} where {self.in_words}.", gains]
        return [
            f"No rule was clearly better than {_RIVALS[simpler]}.",
            f"The best one found would give {treated} where {self.in_words}.",
            gains,
        ]

    def _gain(self, key: str) -> str:
        return f"{self.measure.phrase(self.result.estimates[key])} over {_RIVALS[key]}"

    @property
    def _least_benefit(self) -> str:
        return self.measure.with_unit(significant(self.options.threshold * self.measure.factor))

    @property
    def in_words(self) -> str:
        treated = [self._group(leaf.box) for leaf in self.result.leaves if leaf.treat]
        return "; or where ".join(treated)

    def _group(self, box: Sequence[Factor]) -> str:
        return " and ".join(self._condition(factor) for factor in binding(box)) or "everyone"

    def _name(self, factor: Factor) -> str:
        return list(self.options.rows(self.plan).covariates)[factor.covariate]

    def _condition(self, factor: Factor, *, asked: bool = False) -> str:
        """A question leaves unknown values to a line of their own."""
        name, words = self._name(factor), self.words
        if isinstance(factor, Levels):
            levels = self.plan.covariates[name].level_names
            value = listed([words.level(name, levels[level]) for level in factor.levels], "or")
        else:
            assert isinstance(factor, Ramp)
            value = f"{'at most' if factor.falling else 'over'} {factor.low:.12g}"
            value += f" {unit}" if (unit := self.plan.covariates[name].unit) else ""
        if asked:
            return f"Is {words.covariate(name)} {value}?"
        unknown = " (or unknown)" * (name in self.result.incomplete and _takes_unknown(factor))
        return f"{words.covariate(name)} is {value}{unknown}"

    def key_figure(self) -> Part | None:
        result, measure = self.result, self.measure
        if len(result.leaves) == 1:
            return self._by_predicted_gain()
        rows = [
            [
                capitalised(self._group(leaf.box)),
                self._decision(leaf),
                percent(leaf.share),
                measure.value(leaf.predicted, measure.precision(result.estimates["overall"])),
                measure.cell(leaf.effect) if leaf.effect else "",
            ]
            for leaf in result.leaves
        ]
        headings = ["Group", "Decision", "People", "Predicted", "Observed (95% CI)"]
        tree = DecisionTree(list(self._nodes(result.leaves, 0, "")), Table.of(headings, rows))
        caption = (
            f"Follow the answers from the top. Each {measure.name} is of {self.words.treated} "
            f"against {self.words.control}, among the people who did not shape the rule."
        )
        caution = ""
        if result.verdict != "rule":
            caution = "This rule was not clearly better than a simpler course, and may be noise."
        return Part("Whom to treat", tree, caption, caution=f"{self.no_advice} {caution}".strip())

    def _by_predicted_gain(self) -> Part:
        """With no tree to draw, this shows whether anyone is seen to gain less than the rest."""
        ranked, everyone = (
            self.result.calibration[:: -self._planned_words.gain],
            self.result.estimates["overall"],
        )
        effects = {span: each.effect for span, each in _spans(ranked) if each.effect}
        groups = {"from most predicted gain to least": effects} if len(effects) > 1 else {}
        caption = "The groups are of people who did not shape the prediction. " * bool(groups)
        caption += "One may stand out by chance. " * bool(groups) + "Lines are 95% intervals."
        title = "The effect in different people"
        return key_part(title, {"Everyone": everyone}, groups, self.measure, caption)

    def _decision(self, leaf: "Leaf") -> str:
        return f"{'Give' if leaf.treat else 'Do not give'} {self.words.treated}"

    def _nodes(self, leaves: Sequence["Leaf"], depth: int, answer: str) -> Iterator[Node]:
        """Leaves come in the order of the tree, each question's yes before its no."""
        first = leaves[0]
        if len(leaves) == 1:
            detail = f"{percent(first.share)} of people"
            if first.effect:
                detail += f"; {self.measure.name} {self.measure.phrase(first.effect)}"
            else:
                detail += "; too few for an estimate"
            yield Node(depth, answer, self._decision(first), detail, first.treat)
            return
        asked = first.box[depth]
        unknown = f"If unknown, follow {'Yes' if _takes_unknown(asked) else 'No'}"
        yield Node(depth, answer, self._condition(asked, asked=True), unknown)
        for reply in "Yes", "No":
            branch = [leaf for leaf in leaves if (leaf.box[depth] == asked) == (reply == "Yes")]
            yield from self._nodes(branch, depth + 1, reply)

    def parts(self) -> Iterator[Part]:
        result, measure = self.result, self.measure
        if result.qini_area is None:
            return
        points = [(each.share, each.gain) for each in result.qini]
        curve = QiniCurve(points, (result.share_treated, result.estimates[_NONE]), measure)
        caption = (
            "Among the people who did not shape the model. On average the curve lies "
            f"{measure.phrase(result.qini_area)} above the line of treating at random."
        )
        yield Part("Gain by the share treated (Qini curve)", curve, caption)
        effects = {span: each.effect for span, each in _spans(result.calibration) if each.effect}
        predicted = [each.predicted for each in result.calibration if each.effect]
        caption = (
            "The people who did not shape the model, from its lowest predicted effect to its "
            "highest. It is the model that the calculator uses."
        )
        if slope := result.calibration_slope:
            caption += (
                f" The calibration slope is {Measure('slope').phrase(slope)}; 1 is ideal, and 0 "
                "means that the ranking is of no use."
            )
        if effects:
            plot = interval_plot("Ranking", effects, measure, predicted=predicted)
            yield Part("Calibration: observed against predicted effect", plot, caption)

    def methods(self) -> list[str]:
        options = self.options
        names = [self.words.covariate(name) for name in options.rows(self.plan).covariates]
        given = listed(names) if len(names) <= _MOST_NAMED else f"{len(names)} covariates"
        aim = f", net of {self._least_benefit} for each person treated" * bool(options.threshold)
        aim += f", with at most {percent(options.share)} treated" * (options.share < 1)
        return [
            "Each site divided its participants at random, and in secret, into two thirds for "
            "learning and one third for evaluation.",
            f"In the learning set we estimated conditional average treatment effects, as "
            f"{self.measure.name}s, given {given}, with a sparse Bayesian hierarchical model.",
            "We then searched for the decision tree of at most three levels, on round cut points, "
            f"with the greatest predicted benefit{aim}.",
            "In the evaluation set we estimated the tree's gain over treating everyone and no one, "
            "a Qini curve and the model's calibration, from augmented inverse-probability-weighted "
            "scores. Intervals allowed for the noise that protects participants.",
        ]

    def assumptions(self) -> list[str]:
        return [
            *super().assumptions(),
            "The rule is for people like these trials' own, and weighs this one outcome only.",
            "It was fixed before it was judged. Trying other options until one gains undoes that.",
        ]

    def settings(self) -> dict[str | None, Setting]:
        note = "This is the effect in the average trial. The chart gives the rule's decision."
        return {None: Setting([self.result.model], note=note)}


def _held(estimate: Estimate, bound: float) -> Estimate:
    values = {name: getattr(estimate, name) for name in ("estimate", "lower", "upper")}
    return estimate.model_copy(update={n: min(max(v, -bound), bound) for n, v in values.items()})


def _if_telling(group: _Group, bound: float) -> _Group:
    """An interval as wide as all that is possible says nothing, and neither does its middle."""
    effect = group.effect
    telling = effect and critical_value(effect.df) * effect.se < bound
    return group.model_copy(update={"effect": _held(effect, bound) if effect and telling else None})


def _spans(groups: Sequence["Group"]) -> Iterator[tuple[str, "Group"]]:
    """Each with the centiles that it covers."""
    reached = 0.0
    for group in groups:
        yield f"{100 * reached:.0f} to {percent(reached := reached + group.share)}", group


def _takes_unknown(factor: Factor) -> bool:
    return factor.blank if isinstance(factor, Levels) else bool(getattr(factor, "missing", 0))
