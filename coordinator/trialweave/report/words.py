"""The trial's own words for its outcome, arms and covariates, and who is better off.

All are users' text. Pages, figures, files and the terminal each escape it as they write it.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from trialweave.report.formats import capitalised, listed, significant
from trialweave.report.measures import Estimated, Interval
from trialweave_protocol.outcomes.count import exposure_unit
from trialweave_protocol.plan import Plan
from trialweave_protocol.plan.meta import Aggregate
from trialweave_protocol.plan.network import Network
from trialweave_protocol.sections import spelt
from trialweave_protocol.variables import Outcome
from trialweave_protocol.wording import by_name


@dataclass(frozen=True)
class Words:
    plan: Plan
    of_outcome: Outcome | None
    pair: tuple[str, str] | None  # the names in the plan of the treated arm and the control
    gain: int  # 1 where an effect above zero is good, -1 where it is bad, 0 if that is not said
    doubted: frozenset[str] = frozenset()  # in words, arms with clearly more competing events

    @classmethod
    def of(cls, plan: Plan, analysis: str, measure: str) -> Self:
        """`measure` is named as in results.json."""
        options, treatment, pair = plan.analyses[analysis], plan.treatment, None
        outcome = options.outcome or plan.outcome
        if treatment and isinstance(options, Aggregate):
            # A published table need not be of the outcome and arms that the sites have.
            outcome, treatment = options.outcome, None
        arms = list(treatment.named) if treatment else []
        if len(arms) == 2:
            pair = arms[1], arms[0]
        if arms and options.compare:
            treated, control = (spelt(name, arms) for name in options.compare)
            pair = treated, control
        gain = outcome.gain(measure) if outcome else 0
        mixed = outcome and outcome.mixes_good_and_bad(measure)
        if isinstance(options, Network) and options.better and not mixed:
            gain = 1 if options.better == "higher" else -1
        return cls(plan, outcome, pair, gain)

    @property
    def outcome(self) -> str:
        """For a binary or survival outcome, its event."""
        outcome = self.of_outcome
        if outcome is None:
            return "the outcome"
        named = outcome.any_of or outcome.event is None
        return outcome.label or (outcome.column if named else "the event")

    @property
    def exposure(self) -> str:
        """What a count's time at risk is given in."""
        outcome = self.of_outcome
        assert outcome
        return f"time at risk (1 = {exposure_unit(outcome).replace('unit of', 'one unit of')})"

    def outcome_level(self, name: str) -> str:
        outcome = self.of_outcome
        assert outcome
        codes = dict(zip(outcome.level_names, outcome.levels, strict=True))
        return by_name(outcome.labels or {}, codes, "level").get(name, name)

    def arm(self, name: str) -> str:
        treatment = self.plan.treatment
        if treatment is None:
            return name
        unlabelled = name if treatment.arms else {"treated": "treatment"}.get(name, name)
        return (treatment.labels or {}).get(name, unlabelled)

    @property
    def treated(self) -> str:
        return self.arm(self.pair[0]) if self.pair else "treatment"

    @property
    def control(self) -> str:
        return self.arm(self.pair[1]) if self.pair else "control"

    def covariate(self, name: str) -> str:
        covariate = self.plan.covariates.get(name)
        return (covariate and covariate.label) or name

    def covariates(self, names: Iterable[str]) -> str:
        return listed([*map(self.covariate, names)])

    def level(self, name: str, level: str) -> str:
        covariate = self.plan.covariates.get(name)
        plain = f"≥{level[2:]}" if level.startswith(">=") else level
        return ((covariate and covariate.labels) or {}).get(level, plain)

    def group(self, name: str, level: str) -> str:
        """People at one level of a category: `sex: women`."""
        return f"{self.covariate(name)}: {self.level(name, level)}"

    def amount(self, name: str, value: float) -> str:
        """A number with its covariate's unit."""
        covariate = self.plan.covariates.get(name)
        unit = covariate and covariate.unit
        return f"{significant(value, 5)} {unit}" if unit else significant(value, 5)

    def term(self, term: str) -> str:
        """A regression's column, such as `SEX[M]`."""
        for name, covariate in self.plan.covariates.items():
            for level in covariate.level_names:
                if term == f"{name}[{level}]":
                    return self.group(name, level)
        return self.covariate(term)

    def relabelled(self, text: str) -> str:
        """A warning, with words for any key such as `SEX[M]`."""
        names = "|".join(map(re.escape, self.plan.covariates))
        if not names:
            return text
        keys = rf"(?<!\w)({names})\[([^\]]+)\]"
        return re.sub(
            keys, lambda key: f"{self.covariate(key[1])} = {self.level(*key.groups())}", text
        )

    def condition(self, text: str) -> str:
        """One of a tree's, such as `AGE > 70` or `SEX is M`."""
        for name in sorted(self.plan.covariates, key=len, reverse=True):
            before, found, rest = text.partition(f"{name} ")
            if found and before in ("", "("):
                if rest.startswith("is "):
                    levels = [self.level(name, each) for each in rest[3:].split(" or ")]
                    rest = f"is {' or '.join(levels)}"
                return f"{before}{self.covariate(name)} {rest}"
        return text

    @property
    def named(self) -> bool:
        """Whether the arms have names of their own."""
        return (self.treated, self.control) != ("treatment", "control")

    @property
    def arms(self) -> tuple[str, str]:
        """As headings, the treated first."""
        return capitalised(self.treated) if self.named else "Treated", capitalised(self.control)

    def sides(self, treated: str | None = None, control: str | None = None) -> tuple[str, str]:
        """What lies left and right of no effect."""
        treated, control = treated or self.treated, control or self.control
        if not self.gain:
            return f"Lower with {treated}", f"Higher with {treated}"
        left, right = (treated, control)[:: -self.gain]
        return f"Favours {left}", f"Favours {right}"

    def better_arm(self, effect: float) -> str | None:
        """With which arm people are better off, given treated minus control."""
        if not self.gain * effect:
            return None
        arm = self.treated if self.gain * effect > 0 else self.control
        return None if arm in self.doubted else arm

    def verdict(self, effect: Estimated) -> str:
        """What the 95% interval bears out, to follow "people" or a group's name."""
        if not is_clear(effect):
            return f"show no clear difference between {self.treated} and {self.control}"
        if better := self.better_arm(effect.estimate):
            other = self.control if self.gain * effect.estimate > 0 else self.treated
            return f"do better with {better} than with {other}"
        way = "higher" if effect.estimate > 0 else "lower"
        return f"have a {way} outcome with {self.treated} than with {self.control}"


def is_clear(effect: Interval) -> bool:
    return not effect.lower <= 0 <= effect.upper
