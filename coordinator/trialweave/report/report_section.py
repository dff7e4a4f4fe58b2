"""What there is to say about any analysis. A method's own account extends it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import zip_longest
from typing import NamedTuple

from trialweave.analyses.results import Estimate, Interval
from trialweave.checks.results import Checks
from trialweave.report.calculator import Setting
from trialweave.report.competing import Excess, excesses
from trialweave.report.figures.forest import forest_plot
from trialweave.report.formats import capitalised, counted, p_clause, significant
from trialweave.report.measures import Measure
from trialweave.report.missing import assumption, tipping_sentence
from trialweave.report.parts import Part, extra
from trialweave.report.sentences import Sentences
from trialweave.report.survival import CurvesAccount
from trialweave.report.variables import outcome_definition
from trialweave.report.words import Words, is_clear
from trialweave_protocol.sections import spelt
from trialweave_protocol.variables import Covariate

LEVEL, _STRONG = 0.05, 0.01
_NOTABLE = 0.05  # people with no outcome, for each one who has it
_SOONER_IS_BETTER = (
    "This takes the event to be a good one, such as recovery, as the plan says. If it is not, "
    'write better = "lower".'
)
_NO_GOOD_WAY = (
    "That does not say which arm is better, since this measure counts a good event and competing "
    'events alike. For a verdict, use measure = "cumulative-incidence-difference".'
)
_MOST_EXCESSES = 4


def evidence(p: float) -> str:
    """Graded, so that p = 0.049 and p = 0.051 do not read as opposites."""
    if p >= 2 * LEVEL:
        return "no evidence"
    return "weak evidence" if p >= LEVEL else "some evidence" if p >= _STRONG else "evidence"


def _if_narrow(estimate: Estimate) -> str:
    if not (is_clear(estimate) and estimate.p >= _STRONG):
        return ""
    return f" That is {evidence(estimate.p)}, but not strong ({p_clause(estimate.p)})."


class Term(NamedTuple):
    variable: str
    covariate: Covariate
    level: str | None


class Interaction(NamedTuple):
    p: float
    estimate: Estimate | None = None  # none where several terms were tested together
    by_trial: Sequence[float] = ()  # from each trial's own rows


@dataclass
class ReportSection(Sentences):
    checks: Checks = field(default_factory=Checks)

    @cached_property
    def words(self) -> Words:
        """Nothing is a gain while an arm that may be ahead has clearly more competing events."""
        words = self._planned_words
        doubted = frozenset(self._arm(each.more) for each in self.excesses)
        judged = all(self.is_behind(each, words.gain) for each in self.excesses)
        return replace(words, gain=words.gain * judged, doubted=doubted)

    @cached_property
    def excesses(self) -> list[Excess]:
        return excesses(self.result, self.checks, self.outcome)

    def _arm(self, name: str) -> str:
        """In words, from its name in the results."""
        words = self._planned_words
        return words.treated if name == "treated" else words.control

    def is_behind(self, excess: Excess, gain: int) -> bool:
        """Whether the arm with more competing events clearly does worse in the outcome too."""
        effect = self.result.estimates.get(self.headline or "")
        gain *= 1 if excess.more == "treated" else -1
        return bool(effect and is_clear(effect) and gain * effect.estimate < 0)

    @property
    def arms(self) -> tuple[str, str] | None:
        """The names of the treated arm and the control, where the analysis chose them."""
        if not (self.plan.treatment and self.options.compare):
            return None
        treated, control = (spelt(name, self.plan.treatment.named) for name in self.options.compare)
        return treated, control

    @property
    def outcome_definition(self) -> str:
        """A published table's outcome need not be the plan's."""
        return outcome_definition(self.outcome) if self.outcome and self.result.sites_used else ""

    @cached_property
    def survival(self) -> CurvesAccount | None:
        return CurvesAccount.of(self)

    @cached_property
    def terms(self) -> dict[str, Term]:
        """By the names that regressions give their columns."""
        return {
            term: Term(name, covariate, level)
            for name, covariate in self.plan.covariates.items()
            for term, level in zip_longest(covariate.terms(name), covariate.level_names[1:])
        }

    @property
    def method(self) -> str:
        return self.result.method

    @property
    def description(self) -> str:
        """The method, and how many people and sites it drew on."""
        result = self.result
        sites = len(result.sites_used)
        published = (extra(result, "published") or []) if sites else []
        people, trials = self.at_sites if sites else result.n, len(result.trials) - len(published)
        parts = [counted(people, "person", "people")] if people else []
        if (lacking := extra(result, "n_without_outcome") or 0) > _NOTABLE * people > 0:
            parts.append(f"(and about {lacking:,} with no outcome)")
        # Trials are worth counting apart only where sites hold several, or there are no sites.
        if trials > sites:
            parts.append(("in " if parts else "") + counted(trials, "trial"))
        if sites:
            parts.append(("at " if parts else "") + counted(sites, "site"))
        if published:
            parts.append(f"and {counted(len(published), 'published trial')}")
        arms = " against ".join(map(self.words.arm, self.arms or ()))
        method = f"{self.method} of {arms}" if arms else self.method
        return f"{method}, {' '.join(parts)}" if parts else method

    @property
    def at_sites(self) -> int:
        """The people analysed, less those of published trials."""
        result = self.result
        return result.n - sum(result.trials[name].n for name in extra(result, "published") or ())

    @property
    def byline(self) -> str:
        """What a figure is of, once it is apart from the report."""
        return f"Analysis {self.name}: {self.description}. {self.outcome_definition}".strip()

    @property
    def headline(self) -> str | None:
        """The key of the estimate that the findings open with."""
        keys = self.result.estimates
        return "overall" if "overall" in keys else next(iter(keys), None)

    @property
    def distinct(self) -> dict[str, Estimate]:
        """The estimates to show. With no moderator, `treatment` is `overall` over again."""
        estimates = dict(self.result.estimates)
        overall, treatment = estimates.get("overall"), estimates.get("treatment")
        if overall and treatment and not any(map(self.is_change, estimates)):
            gaps = overall.lower - treatment.lower, overall.upper - treatment.upper
            if max(map(abs, gaps)) <= 1e-3 * overall.se:
                del estimates["treatment"]
        return estimates

    def is_central(self, key: str) -> bool:
        """Whether the findings rest on this estimate, so that its plot is never folded away."""
        return key == self.headline

    def label(self, key: str) -> str:
        if key == "overall":
            return "Overall effect"
        return capitalised(key.replace("_", " "))

    def step(self, term: str) -> str:
        """The difference between people that a term's coefficient is for."""
        if term not in self.terms:
            return f"per unit of {term}"
        variable, covariate, level = self.terms[term]
        name = self.words.covariate(variable)
        if level is not None:
            own, first = (self.words.level(variable, e) for e in (level, covariate.level_names[0]))
            return f"for {name} = {own} against {first}"
        if covariate.scale == 1:
            return f"per {covariate.unit or 'unit'} of {name}"
        return f"per {significant(covariate.scale, 6)} {covariate.unit or 'units'} of {name}"

    def is_change(self, key: str) -> bool:
        """Whether an estimate is of a change in the effect, rather than of an effect."""
        return False

    def weights(self, key: str) -> dict[str, float]:
        """Each trial's share in an estimate, where the result says."""
        own = {name: extra(trial, "weight") for name, trial in self.result.trials.items()}
        given = extra(self.result.estimates[key], "weights")
        return given or {name: weight for name, weight in own.items() if weight is not None}

    def findings(self) -> list[str]:
        """Sentences for a reader in a hurry, who reads the first as a headline."""
        if self.headline is None:
            return []
        sentences = [
            sentence
            for setting, estimate in self.effects(self.headline).items()
            for sentence in (
                self.effect(estimate, setting) + _if_narrow(estimate),
                *self.spread(estimate),
            )
        ]
        sentences += self.survival.findings() if self.survival else []
        return [*self.who_gains(), *sentences, *self.variation()]

    def who_gains(self) -> list[str]:
        """How the effect differs between people, only where the evidence bears that out."""
        return []

    def all_findings(self) -> list[str]:
        """With what qualifies the first beside it, and how far they rest on missing outcomes."""
        sentences = [*self.findings(), *tipping_sentence(self.result, self.words)]
        sentences[1:1] = self.competing_findings()
        if (outcome := self.words.of_outcome) and outcome.mixes_good_and_bad(self.result.measure):
            sentences.insert(1, _NO_GOOD_WAY)
        elif outcome and outcome.status and outcome.better == "higher":
            # Whoever meant "the longer the better" would otherwise get every verdict the wrong way.
            sentences.insert(1 + bool(self.excesses), _SOONER_IS_BETTER)
        return sentences

    def competing_findings(self) -> list[str]:
        sentences = [
            f"More people had a competing event with {self._arm(each.more)} than with "
            f"{self._arm(each.fewer)}: {each.figures()}."
            for each in self.excesses[:_MOST_EXCESSES]
        ]
        if rest := self.excesses[_MOST_EXCESSES:]:
            sentences.append(f"They also differ in {counted(len(rest), 'other pair')} of arms.")
        if self._planned_words.gain and not self.words.gain:
            sentences.append(
                "Only a person's first event counts, so more of one kind can mean fewer of the "
                "other, and no arm is called better. Weigh the two together."
            )
        return [" ".join(sentences)] if sentences else []

    def key_figure(self) -> Part | None:
        """Shown with the findings, in place of any of the method's parts with its title."""
        return None

    def effects(self, headline: str) -> dict[str, Estimate]:
        """Those that the findings state, by the words that open each."""
        return {self.setting: self.result.estimates[headline]}

    @property
    def setting(self) -> str:
        return "Overall"

    def variation(self) -> list[str]:
        """What is left to say of whether the effect differs between people."""
        return []

    def spread(self, estimate: Estimate) -> list[str]:
        """Whether it differs between trials."""
        p: float | None = extra(estimate, "q_p")
        if p is None or p >= LEVEL:
            return []
        prediction: Interval | None = extra(estimate, "prediction")
        sentence = f"The trials differ by more than chance would suggest ({p_clause(p)})"
        if prediction:
            span = self.measure.with_unit(self.measure.span(prediction))
            sentence += f"; in a new one, the {self.measure.name} could be {span}"
        return [f"{sentence}."]

    def forests(self) -> Iterator[Part]:
        """One for each estimate that any trial has too."""
        result = self.result
        for key in sorted(self.distinct, key=lambda key: key != self.headline):
            if any(key in trial.estimates for trial in result.trials.values()):
                change = self.label(key) if self.is_change(key) else None
                plot = forest_plot(result, key, self.measure, self.weights(key), change)
                title = f"{self.label(key)}: forest plot"
                yield Part(title, plot, self.forest_caption(key), closed=not self.is_central(key))

    def forest_caption(self, key: str) -> str:
        return "Each trial's estimate and 95% interval; an arrow marks one that runs off the axis."

    def parts(self) -> Iterator[Part]:
        """The method's own figures and tables."""
        yield from ()

    def methods(self) -> list[str]:
        """Sentences for a paper, true to what ran."""
        return [f"We used the {self.method} method."]

    def assumptions(self) -> list[str]:
        lines = ["Treatment was randomised within each trial."]
        if self.result.sites_used:
            lines += [
                "Each variable means the same at every site.",
                assumption(self.options.rows(self.plan), self.options.missing_outcomes),
                f"Groups by {self.options.cluster} are independent of each other."
                if self.options.cluster
                else "People were randomised one by one, and their outcomes are independent.",
            ]
            if self.at_horizon:
                given = ", given the covariates" * bool(self.options.rows(self.plan).covariates)
                lines.append(f"Within an arm, censoring is unrelated to prognosis{given}.")
            if extra(self.outcome, "exposure"):
                lines.append(
                    "A person's rate is steady, and unrelated to how long they were followed."
                )
        return lines

    def interaction(self, term: str) -> Interaction | None:
        """How the effect changes with one of the plan's modifiers, where that was tested."""
        return None

    def interaction_facts(self) -> list[str]:
        """What a reader must know of all the interactions to judge them."""
        return []

    def settings(self) -> dict[str | None, Setting]:
        """What `predict` evaluates for each site, and under None for a profile with no site."""
        return {}

    @property
    def profile_measure(self) -> Measure:
        """Of what `predict` gives."""
        return self.measure
