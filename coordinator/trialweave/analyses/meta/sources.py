"""What the regression methods ask their trials, and what they say of who took part."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from trialweave.analyses.federation import Federation
from trialweave.analyses.follow_up import require_follow_up
from trialweave.analyses.meta.asymmetry import funnel_of
from trialweave.analyses.meta.levels import Distribution, level_table
from trialweave.analyses.meta.result import TrialRow, arm_events
from trialweave.analyses.results import Estimate, grouped, has_other_arms, nobody_left
from trialweave.analyses.steps import Failure, Steps, together
from trialweave_numerics.derivations.products import solutions, totalled
from trialweave_numerics.meta.evidence import TINY_ARM, Evidence
from trialweave_numerics.meta.newton import LONG_STRIDE
from trialweave_numerics.meta.solution import Solution
from trialweave_protocol.errors import Code
from trialweave_protocol.layout import OVERALL, comparable_terms, key_of
from trialweave_protocol.operations.products import Gauge, RegressionScores
from trialweave_protocol.operations.regress import Regress
from trialweave_protocol.operations.standing import SURELY_SOMEONE
from trialweave_protocol.plan.meta import Regression
from trialweave_protocol.plan.published import Study

# The last step, in standard errors. It is taken, so the error that remains is far smaller.
_EXACT_STEP, _QUASI_LIKELIHOOD_STEP = 1e-5, 0.01
_NOISY_STEP = 0.5  # blurred scores do not settle much further
_EXACT_STRIDE = 1e-3
_MOST_NOISY_STEPS = 3
_UNSETTLED = 1.5


def overall_effects(studies: Mapping[str, Study]) -> dict[str, tuple[float, float, int]]:
    """Each one's estimate, variance and size."""
    return {
        name: (each.estimates[OVERALL], each.covariance[place][place], each.n)
        for name, each in studies.items()
        for place, key in enumerate(each.estimates)
        if key == OVERALL
    }


class Sources:
    """An analysis's trials and published studies."""

    def __init__(self, options: Regression, federation: Federation) -> None:
        self.options, self.federation = options, federation
        self.studies: dict[str, Study] = options.published.studies if options.published else {}
        self.warnings = list(options.published.notes if options.published else ())
        self.distribution: Distribution | None = None
        roster = federation.roster
        for name in self.studies.keys() & roster.trials.keys():
            if options.trial_sites.includes(roster.trials[name].site):
                raise Failure(
                    f"{name!r} is both a trial here and a study in {options.table}, so it would "
                    "count twice. Remove its rows from the table, or rename it if it is another."
                )

    @property
    def evidence(self) -> Evidence:
        return Evidence.of(self.federation)

    def gather(self) -> Steps[dict[str, Solution]]:
        """The trials' rows, and then each model's solution from as few totals as will do."""
        yield from self.federation.ask(Regress)
        solved, self.distribution = yield from together(
            self._solved(), level_table(self.federation)
        )
        return dict(solved)

    def _solved(self) -> Steps[dict[str, Solution]]:
        federation = self.federation
        evidence, rows = self.evidence, self.evidence.rows
        if not evidence.comparing or not (evidence.answered or evidence.needs_gauge):
            raise nobody_left(self.left_out, "Check the plan's treatment codes and cohort filters.")
        if evidence.needs_gauge:
            yield from federation.add_up(Gauge)
        self._require_events()
        if not (models := totalled(federation)):
            require_follow_up(federation, evidence.permit)
            return {}
        most = self.options.rounds(rows) - evidence.needs_gauge
        # More steps than this would only follow the noise.
        most, moved = min(most, _MOST_NOISY_STEPS) if evidence.guarded else most, np.inf
        scored = [name for name, model in models.items() if not model.stack.own_fits]
        usual = self._usual_steps(most, any(each.stack.form.few for each in models.values()))
        longest = LONG_STRIDE if evidence.guarded else _EXACT_STRIDE
        for step in range(most):
            total = yield from federation.add_up(RegressionScores, step=step)
            solved = solutions(federation, step)
            before, moved = moved, max(each.moved.max() for each in solved.values())
            tolerance = self._tolerance()
            # Leverages come from the round before, so an exact sandwich needs that one close too.
            lagging = (
                evidence.method.robust and tolerance == _EXACT_STEP and before > 100 * tolerance
            )
            overblurred = any(each.overblurred for each in solved.values())
            if moved < tolerance and not (overblurred or (lagging and rows.family != "linear")):
                break
            if step + 1 >= usual and all(solved[name].stride < longest for name in scored):
                break
        require_follow_up(federation, evidence.permit, total.values[-2 * rows.arms :])
        if evidence.method.one_stage and rows.family != "linear" and moved > _UNSETTLED:
            self.warnings.append(
                f"The model had not settled: its last step moved a coefficient by {moved:.1f} "
                "standard errors. A level may have no events; try broader levels or fewer terms"
            )
        return solved

    def _usual_steps(self, most: int, few: bool) -> int:
        """Any more are taken only where a model of all trials started far from its slopes."""
        evidence = self.evidence
        tiny = few and any(
            each.sizes.min() < TINY_ARM or not each.answer for each in evidence.trials.values()
        )
        if not evidence.method.one_stage:
            return 1 + (tiny and not evidence.needs_gauge)
        return most - (evidence.rows.family == "linear" and not (evidence.needs_gauge or tiny))

    def _tolerance(self) -> float:
        evidence = self.evidence
        if evidence.guarded:
            return _NOISY_STEP
        if evidence.method.pooling != "common" or evidence.rows.model.intercept:
            return _QUASI_LIKELIHOOD_STEP
        return _EXACT_STEP

    def _require_events(self) -> None:
        evidence, rows = self.evidence, self.evidence.rows
        if rows.family == "linear" or rows.model.penalised:
            return
        events, sizes = evidence.totals
        fewest = min(events.min(), (sizes - events).min() if rows.family == "logistic" else np.inf)
        if not evidence.guarded and fewest <= 0 and rows.kind.is_whole:
            raise Failure(
                "In one arm everybody in every trial has a count of 0, or the lowest level, so the "
                'ratio has no finite estimate. Use type = "continuous", which gives a difference.'
            )
        if not evidence.guarded and fewest <= 0:
            raise Failure(
                "In one arm nobody in any trial has the event, or everybody has, so the ratio has "
                'no finite estimate. Use two-stage with penalty = "firth", or a difference.'
            )
        if evidence.guarded and fewest < SURELY_SOMEONE:
            self.warnings.append(
                "One arm may have almost no events, or almost no people without one, in all the "
                "trials together. The ratio is then only a rough guide; a difference is sounder"
            )

    @property
    def left_out(self) -> dict[str, str]:
        evidence, roster = self.evidence, self.federation.roster
        rows, sites = evidence.rows, self.options.trial_sites
        reasons = roster.absent(rows, sites)
        one_arm = Code.ONE_ARM.meaning if has_other_arms(rows) else "the site has one arm only"
        for name, overview in roster.overviews(rows, sites).items():
            sizes = overview.analysed(roster.standings[name].policy != "open")
            if not any(sizes) and (overview.exact or not evidence.comparing):
                reasons[name] = "it has nobody to analyse in either arm"
            elif name not in evidence.trials or not evidence.comparing:
                reasons[name] = Code.TOO_SMALL.meaning if all(sizes) else one_arm
        return dict(sorted(reasons.items()))

    def fields(self, estimates: Mapping[str, Mapping[str, Estimate]]) -> dict[str, Any]:
        """Those of a result that are about who took part. `estimates` are by trial."""
        evidence, roster, rows = self.evidence, self.federation.roster, self.evidence.rows
        trials, dropouts = {}, roster.dropouts(rows, evidence.trials)
        for name in evidence.answered:
            overview, exact, _, _ = evidence.trials[name]
            events, times = arm_events(rows, overview, not exact)
            trials[name] = TrialRow.of(
                roster.standings[name],
                rows,
                dropouts[name],
                estimates=estimates.get(name, {}),
                **dict(zip(("events_control", "events_treated"), events, strict=False)),
                **dict(zip(("exposure_control", "exposure_treated"), times, strict=False)),
                blurred_events=bool(events) and not (exact or overview.published),
                blurred_effect=not (exact or evidence.has_published_row(name)),
            )
        for name, study in self.studies.items():
            trials[name] = TrialRow(n=study.n, estimates=estimates.get(name, {}))
        # One-stage's rows may be shrunk towards each other, so the funnel has the trials' own.
        own = {
            name: (effects.values.item(), effects.covariance.item(), trials[name].n)
            for name in evidence.answered
            if (effects := evidence.effects(name, OVERALL))
        }
        small = [name for name in evidence.trials if name not in evidence.answered]
        people = roster.people(rows, evidence.trials) + sum(map(sum, dropouts.values()))
        return {
            "method": self.options.method,
            "measure": rows.measure,
            "horizon": self.options.horizon,
            "n": people + sum(s.n for s in self.studies.values()),
            "trials": trials,
            "distribution": self.distribution,
            "small_trials": sum(evidence.trials[name].compares for name in small),
            "published": list(self.studies),
            "funnel": funnel_of(own | overall_effects(self.studies), rows.measure),
            "sites_used": roster.sites_of(evidence.trials),
            "sites_pooled": roster.sites_of(small),
            "sites_left_out": self.left_out,
        }

    def notes(self, keys: Collection[str]) -> list[str]:
        """The warnings, given the keys that were estimated."""
        restored = grouped(
            (name, f"For want of a covariate, log odds ratios are multiplied by {factor:.2f} at")
            for name, factor in self.evidence.restored.items()
        )
        return [*self._unestimated(keys), *restored, *self.warnings]

    def _unestimated(self, keys: Collection[str]) -> Iterator[str]:
        evidence, rows = self.evidence, self.evidence.rows
        comparable = {
            term
            for name, answer in evidence.answered.items()
            for term, flag in zip(
                rows.moderating_terms,
                comparable_terms(rows, answer.counts, evidence.trials[name].exact),
                strict=True,
            )
            if flag
        }
        for place, name in enumerate(rows.moderators):
            terms = rows.terms_of([name])
            lacking = [term for term in terms if key_of(term) not in keys]
            others = [each for each in rows.moderators[:place] if each != name]
            if lacking != terms:
                for term in lacking:
                    yield f"Too few people or events show how the effect varies with {term}"
            elif comparable.isdisjoint(terms):
                yield (
                    f"No trial shows within itself how the effect varies with {name}. If each "
                    "trial has one value of it, use two-stage with `trial_moderators`; otherwise "
                    "its groups may be too small"
                )
            elif others:
                yield (
                    f"How the effect varies with {name} cannot be told apart from how it varies "
                    f"with {' and '.join(others)}: they are collinear, or the events are too few "
                    "for both. Keep one of them"
                )
            else:
                yield f"Too few people or events show how the effect varies with {name}"
