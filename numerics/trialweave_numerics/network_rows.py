"""A network's rows as the sites signed them, and the scales that follow from them.

A member may lie in its row, so scales are medians.
"""

from functools import cached_property

import numpy as np
from scipy.linalg import block_diag

from trialweave_numerics.derivations import derive
from trialweave_numerics.meta.gauging import Gauged, gauged
from trialweave_numerics.meta.term_scales import Described, TermScales
from trialweave_numerics.meta.whole_numbers import ArmMoments
from trialweave_numerics.network_interactions import TrialParts
from trialweave_numerics.networks import Contrasts, is_covariance
from trialweave_protocol.layout import (
    MODERATED,
    OVERALL,
    centres,
    comparable_terms,
    has_pseudo_values,
    number_terms,
    pseudo_part,
)
from trialweave_protocol.operations.arms import FEWEST_IN_AN_ARM, ArmScores, CompareArms
from trialweave_protocol.operations.products import Gauge
from trialweave_protocol.operations.standing import SURELY_SOMEONE
from trialweave_protocol.record import Record
from trialweave_protocol.regression_models import OF_ODDS
from trialweave_protocol.wire import Floats

LEAST_VARIANCE = 0.25  # of a person in any trial, in squared units
_MOST_LEFT_OUT = 0.05  # of a trial's people, in arms that are too small for its row
# A trial's own log ratio is drawn towards zero with fewer events an arm than this. Such trials
# count by their scores if they hold much of the events, and those of the same arms have enough.
_RARE_EVENTS, _MOST_RARE, _FEWEST_TOGETHER = 5, 0.2, 6


class SiteRows:
    """Arms go by their names in the plan."""

    def __init__(self, record: Record) -> None:
        self.record, self.permit, roster = record, record.permit(ArmScores), record.roster
        self.rows = rows = self.permit.rows
        assert rows.treatment
        self.arms = list(rows.treatment.named)
        self.answers, self.overviews = record.answers(CompareArms), roster.answering(self.permit)
        self.guarded = {name: roster.standings[name].policy != "open" for name in self.overviews}
        self.sizes = {
            name: np.array(each.analysed(self.guarded[name]))
            for name, each in self.overviews.items()
        }
        self.shown = {name: self.overviews[name].shown for name in self.answers}
        # Their own estimates would be too rough to weigh, so they count through their scores.
        summed = self.permit.small_trials and not (rows.cluster or has_pseudo_values(rows))
        self.small = [
            name
            for name, sizes in self.sizes.items()
            if summed and np.sum(sizes > 0) > 1
            if not self._has_row(name)
        ]
        self.contrasts: dict[str, Contrasts] = {}
        for name, answer in self.answers.items():
            own, arms = answer.effects.get(OVERALL), [self.arms[a] for a in self.shown[name]]
            if own and name not in self.small and is_covariance(own.covariance, len(arms) - 1):
                self.contrasts[name] = Contrasts(tuple(arms), own.values, own.covariance)

    def _has_row(self, name: str) -> bool:
        """Whether a row would hold next to all its people."""
        sizes, shown = self.sizes[name], self.shown.get(name, ())
        large = np.isin(range(len(sizes)), shown) & (sizes >= FEWEST_IN_AN_ARM)
        present = sizes >= (1 if self.overviews[name].exact else SURELY_SOMEONE)
        return bool(
            large.sum() > 1 and sizes[present & ~large].sum() <= _MOST_LEFT_OUT * sizes.sum()
        )

    @property
    def need_adjusting(self) -> bool:
        """Whether the small trials would bend the network if they were left unadjusted. An
        unadjusted odds or hazard ratio is another quantity."""
        people = sum(self.sizes[name].sum() for name in self.small)
        bends = self.rows.family in (*OF_ODDS, "cox")
        return bool(bends and people > _MOST_LEFT_OUT * self.in_all.sum())

    @cached_property
    def in_all(self) -> Floats:
        """The people in each arm."""
        return np.sum([np.zeros(len(self.arms)), *self.sizes.values()], axis=0)

    @property
    def needs_gauge(self) -> bool:
        """Whether so few people are in trials with rows that their scales will not do."""
        known = sum(self.people(name).sum() for name in self.contrasts)
        return bool(self.small and known < self.in_all.sum() / 4)

    @cached_property
    def gauge(self) -> Gauged | None:
        if not self.needs_gauge:
            return None
        permit = self.record.permit(Gauge)
        return gauged(derive(self.record, permit), self.record.total(permit), self.in_all.sum())

    @cached_property
    def rare(self) -> list[list[str]]:
        """Trials with few events, grouped by their arms."""
        rows, groups = self.rows, dict[tuple[int, ...], dict[str, float]]()
        if rows.family == "linear" or rows.cluster or rows.completes:
            return []
        events = {name: self._rarer_outcomes(name) for name in self.contrasts}
        for name, count in events.items():
            if count < _RARE_EVENTS * len(self.shown[name]):
                groups.setdefault(self.shown[name], {})[name] = count
        totals = {arms: sum(each.values()) for arms, each in groups.items()}
        if len(events) < 2 or sum(totals.values()) < _MOST_RARE * sum(events.values()):
            return []
        return [list(each) for arms, each in groups.items() if totals[arms] >= _FEWEST_TOGETHER]

    def _rarer_outcomes(self, name: str) -> float:
        """Its events, or its people without one if they are fewer and count alike."""
        overview, people = self.overviews[name], self.people(name)
        totals = np.array(overview.events or overview.means * self.sizes[name])
        events = float(totals[list(self.shown[name])].sum())
        if self.rows.outcome and self.rows.outcome.levels:
            # A level counts as its share of the way up its scale.
            events /= len(self.rows.outcome.levels) - 1
        return min(events, people.sum() - events) if self.rows.family in OF_ODDS else events

    @property
    def blurred(self) -> list[str]:
        """The trials whose rows a total would sharpen. A lone trial's it would only repeat."""
        rare = {name for each in self.rare for name in each}
        names = [name for name in self.contrasts if self.guarded[name] and name not in rare]
        return names if len(names) > 1 else []

    @property
    def blurs_interactions(self) -> bool:
        """A total sharpens even a lone trial's slopes, whose noise is the farthest people's."""
        slopes = set(self.rows.moderating_terms) & set(number_terms(self.rows))
        guarded = sum(self.guarded[name] for name in self.contrasts)
        return bool(self.rows.moderators) and guarded > (0 if slopes else 1)

    def people(self, name: str) -> Floats:
        return np.asarray(self.sizes[name][list(self.shown[name])], dtype=np.float64).clip(1)

    @cached_property
    def unit(self) -> float:
        """A typical trial's residual standard deviation, or 1 on a log scale."""
        if self.rows.family != "linear":
            return 1.0
        if self.gauge:
            spread, rough = self.gauge.spreads.get(""), self.gauge.regression
            if spread and rough:
                return spread * rough.unexplained**0.5
            risk = self.risks @ self.in_all / self.in_all.sum()
            return spread or float(np.sqrt(risk * (1 - risk)))
        return float(np.sqrt(self.variance))

    @property
    def risks(self) -> Floats:
        """By arm, from the gauge."""
        assert self.gauge
        return (self.gauge.events.clip(0, self.in_all) + 0.5) / (self.in_all + 1)

    @property
    def variance(self) -> float:
        """One person's, in a typical row."""
        return float(np.median(list(map(self.variance_in, self.contrasts))))

    def variance_in(self, name: str) -> float:
        """One person's, by a trial's row, and so with its noise."""
        return per_person(self.contrasts[name], self.people(name))

    def people_per_event(self, name: str) -> float:
        """Of a count, in a trial's row. Its variance is about the inverse of its events."""
        people, means = self.people(name), np.take(self.overviews[name].means, self.shown[name])
        return float(np.sum(1 / (means * people).clip(1)) / np.sum(1 / people))

    @cached_property
    def scales(self) -> TermScales:
        roster = self.record.roster
        described = {
            name: Described(
                self._counts(name),
                answer.numbers,
                self.people(name).sum(),
                [*roster.uncollected(self.rows, name)],
            )
            for name, answer in self.answers.items()
        }
        return TermScales(self.rows, described, self.gauge, any(self.guarded.values()))

    @cached_property
    def moments(self) -> ArmMoments:
        """Of a level or a count."""
        sized = {name: (each, 1.0 * self.sizes[name]) for name, each in self.overviews.items()}
        return ArmMoments(self.rows, sized, self.gauge)

    @cached_property
    def part(self) -> float:
        """One person's in the residual, in units."""
        if part := pseudo_part(self.rows):
            return max(part / self.unit, 2)
        if self.rows.kind.is_whole:
            return float(np.median([self._whole_part(name) for name in self.overviews]))
        return 1 / min(self.unit, 1) if self.rows.kind.has_events else 2.0

    def _whole_part(self, name: str) -> float:
        """Rates that vary with the covariates or the time at risk pass for overdispersion in an
        arm's spread, which then understates a person's weight. The row shows it, if roughly."""
        moments, varying = self.moments, self.rows.terms or self.overviews[name].exposures
        part, information = moments.score(name)
        if not (moments.are_counts and varying):
            return float(part.max())
        parts = [1, *part, *moments.score(name, moments.overdispersion).part]
        if name in self.contrasts:
            noise = 4 * np.mean(1 / (information[list(self.shown[name])] * self.people(name)))
            parts.append(
                np.sqrt(2 / max(self.variance_in(name) - noise, LEAST_VARIANCE, 1 / moments.mean))
            )
        return float(max(parts))

    @property
    def unadjusted_part(self) -> float:
        """In a linear model's outcome itself."""
        sds = [sd for name in self.contrasts for sd in self.overviews[name].sds if sd]
        spread = self.gauge.spreads.get("", 0) if self.gauge else float(np.median(sds or 0))
        return max(2 * spread / self.unit, self.part)

    def noise(self, name: str) -> Floats:
        """Roughly, the covariance of the noise in a trial's row of events or levels, in units."""
        people = self.people(name)
        moves = self.part / people
        if self.rows.kind.is_whole:
            part, information = self.moments.score(name)
            moves = (part / information)[list(self.shown[name])] / people
        elif self.rows.family != "linear":
            events = np.array(self.overviews[name].events)[list(self.shown[name])].clip(1)
            others = (people - events).clip(1) if self.rows.family == "logistic" else np.inf
            moves = 1 / events + 1 / others
        return of_means(moves**-2.0)

    def _counts(self, name: str) -> Floats:
        counts = np.reshape(self.answers[name].counts, (-1, self.rows.arms))
        return np.asarray(counts[:, list(self.shown[name])], dtype=np.float64)

    def _means(self, name: str) -> Floats:
        """Of a trial's moderating terms. In one that it lacks, it counts as average."""
        means = self.scales.means | self.scales.known[name]
        return np.array([means[term] for term in self.rows.moderating_terms])

    @cached_property
    def origin(self) -> Floats:
        origin = centres(self.rows, self.scales.means)[1]
        return np.array([origin[term] for term in self.rows.moderating_terms])

    @cached_property
    def interactions(self) -> dict[str, TrialParts]:
        """Of the trials that had the people to release theirs."""
        found = {}
        for name, row in self.contrasts.items():
            given = self.answers[name].effects.get(MODERATED)
            if given and given.values.shape == (len(row.values) * (1 + len(self.origin)),):
                found[name] = self._parts(name, given.values, given.covariance)
        return found

    def excess_variances(self, place: int, unit: float) -> Floats:
        """By trial, the variance of an interaction over what its sizes imply, or 1."""
        found = np.ones(len(self.contrasts))
        for at, name in enumerate(self.contrasts):
            if name in self.interactions and (own := self.interactions[name].parts.get(place)):
                row = self.contrasts[name].covariance * (unit / self.unit) ** 2
                found[at] = np.trace(np.linalg.solve(row, own.covariance)) / len(row)
        return found

    def expected_interactions(self, name: str) -> TrialParts:
        """For another trial, the covariance that its sizes imply, about effects of zero."""
        rows, blocks = self.rows, [np.eye(1)]
        means = dict(zip(rows.moderating_terms, self._means(name).clip(0.01, 0.99), strict=True))
        for moderator in rows.moderators:
            terms = rows.terms_of([moderator])
            if rows.covariates[moderator].levels:
                shares = np.array([means[term] for term in terms])
                blocks.append(np.diag(1 / shares) + 1 / max(1 - shares.sum(), 0.01))
            else:
                blocks.append(np.diag([self.scales.spreads[term] ** -2.0 for term in terms]))
        filled = np.repeat(self._counts(name).min(axis=1), rows.arms)
        known = np.isin(rows.moderating_terms, [*self.scales.known[name]])
        kept = np.append(True, comparable_terms(rows, filled, exact=True) & known)
        covariance = np.kron(
            self.contrasts[name].covariance, block_diag(*blocks) * np.outer(kept, kept)
        )
        return self._parts(name, np.zeros(len(covariance)), covariance)

    def _parts(self, name: str, values: Floats, covariance: Floats) -> TrialParts:
        arms, steps = self.contrasts[name].arms, self.origin - self._means(name)
        return TrialParts.of(self.rows, arms, values, covariance, steps)


def per_person(trial: Contrasts, people: Floats) -> float:
    """The variance of one person's outcome, on the scale of the trial's contrasts."""
    return float(np.trace(trial.covariance) / np.trace(of_means(people)))


def of_means(people: Floats) -> Floats:
    return Contrasts.of_arms([], np.zeros(len(people)), 1 / people).covariance
