"""What the standings and the opening summaries tell: who takes part, and every public scale.

Scales are medians over the trials, which others' figures can only widen. So one member's lie
cannot shrink the noise by much.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, wraps
from itertools import combinations
from typing import Any, TypeVar

import numpy as np

from trialweave_numerics.derivations.describe import outcome_sd, weighting
from trialweave_numerics.transport.populations import Comparison, Population, categories_of
from trialweave_protocol.features import Feature, Features
from trialweave_protocol.noise import total_noise
from trialweave_protocol.operations.base import Request, TotalRequest
from trialweave_protocol.operations.standing import SURELY_SOMEONE, Overview, evident
from trialweave_protocol.operations.summarise import Level, Recipe, Summarise, Summary
from trialweave_protocol.operations.weigh import Weigh
from trialweave_protocol.permits import Permit
from trialweave_protocol.record import Record
from trialweave_protocol.wire import Flags, Floats

PEOPLE_PER_COLUMN = 24
MOST_FEATURES = 48
_MOST_CURVED = 12  # terms with features of their own
_RARE = 30  # people in the trials with a level
_MANY_LEVELS = 10
_MANY_PAIRS = 4000  # of columns; about 90 columns have as many
_FEWEST = 10, 2  # in the trials, and in the target

Found = TypeVar("Found")


@dataclass(frozen=True, eq=False)
class Setting:
    record: Record
    within: Level | None = None

    def permit(self, kind: type[Request[Any]], of_target: bool = False) -> Permit:
        within = list(self.within) if self.within else None
        return next(
            each
            for each in self.record.permits
            if each.operation == kind.operation
            and (each.rows.treatment is None) == of_target
            and each.settings.get("within", within) == within
        )

    def total(self, request: TotalRequest, permit: Permit) -> tuple[Floats, Floats]:
        """A masked sum that has been answered, and each figure's noise."""
        noise = total_noise(request, permit, self.record.roster)
        return self.record.total(permit, request.step), noise

    @cached_property
    def recipe(self) -> Recipe:
        return Recipe.model_validate(self.permit(Weigh).settings["recipe"])

    @cached_property
    def guarded(self) -> bool:
        return any(self.record.roster.policy(each).guarded for each in self.record.permits)

    def summaries(self, of_target: bool = False) -> dict[str, Summary]:
        if of_target and self.recipe.table:
            return {}
        return self.record.answers(Summarise, self.permit(Summarise, of_target))

    def sizes(self, of_target: bool = False) -> dict[str, int]:
        """Of each trial, or each site of the target."""
        sites = self._overviews(True) if of_target else self.trials
        return {name: sum(each.everyone(self.guarded)) for name, each in sites.items()}

    def lacking(self, of_target: bool = False) -> dict[str, list[str]]:
        """Of those, the covariates that hardly anyone has."""
        return self._lacking[of_target]

    def known(self, of_target: bool) -> float:
        """At the large sites that fill their own gaps, the share who have the rarest covariate."""
        sizes, summaries = self.sizes(of_target), self.summaries(of_target)
        sites = sizes.keys() & summaries.keys() - self.lacking(of_target).keys()
        by_covariate = zip(*(summaries[name].missing for name in sorted(sites)), strict=True)
        gaps = max((evident(each, self.guarded) for each in by_covariate), default=0)
        return float(np.clip(1 - gaps / max(sum(sizes[name] for name in sites), 1), 0.1, 1))

    @cached_property
    def _lacking(self) -> dict[bool, dict[str, list[str]]]:
        lacking, least = {False: {}, True: dict[str, list[str]]()}, SURELY_SOMEONE
        for of_target in (False, True)[: 1 + (not self.recipe.table)]:
            rows, summaries = self.permit(Summarise, of_target).rows, self.summaries(of_target)
            for site, n in self.sizes(of_target).items():
                most = max(0.9 * n - (least - 1) * self.guarded, 0.6 * n)
                gaps = summaries[site].missing if site in summaries else ()
                names = {name for name, g in zip(rows.covariates, gaps, strict=False) if g >= most}
                if names := names.union(self.record.roster.uncollected(rows, site)):
                    lacking[of_target][site] = [name for name in rows.covariates if name in names]
        return {side: {s: n for s, n in each.items() if n} for side, each in lacking.items()}

    @cached_property
    def trials(self) -> dict[str, Overview]:
        """Those that count, the small ones included."""
        answering = self.record.roster.answering(self.permit(Weigh))
        # A blurred count cannot tell that an arm is empty. Such a trial adds nothing to the sums.
        return {n: each for n, each in answering.items() if min(each.people) or not each.exact}

    @cached_property
    def large(self) -> dict[str, int]:
        sizes = self.sizes()
        return {name: sizes[name] for name in self.summaries() if name in sizes}

    def parts(self, of_target: bool = False) -> list[Population]:
        """Each large trial's people, or those of each large site of the target."""
        rows, summaries = self.permit(Weigh).rows, self.summaries(of_target)
        sizes = {name: n for name, n, _, _ in self._target_sites} if of_target else self.large
        lacking = self.lacking(of_target)
        return [Population.of(summaries[s], rows, n, lacking.get(s, ())) for s, n in sizes.items()]

    @cached_property
    def comparison(self) -> Comparison:
        """Of whole populations, as far as their large sites tell."""
        rows = self.permit(Weigh).rows
        trials = Population.merged(self.parts(), rows, list(self.large.values()))
        if table := self.recipe.table:
            sds = np.array(table.sds, dtype=np.float64)
            return Comparison(rows, trials, Population(table.n, np.array(table.means), sds, sds))
        stand_for = [n * mean for _, n, mean, _ in self._target_sites]
        target = Population.merged(self.parts(True), rows, stand_for)
        people = self.record.roster.people(self.permit(Summarise, True).rows, self.target_sites)
        return Comparison(rows, trials, replace(target, n=people))

    @property
    def target_sites(self) -> list[str]:
        return list(self._overviews(True))

    @cached_property
    def people(self) -> tuple[float, float]:
        """About how many there are in the trials, and in the target."""
        comparison = self.comparison
        sizes = self.record.roster.everyone(comparison.rows, self.trials), comparison.target.n
        if self.within is None:
            return sizes
        own = [each.means[self.fixed] for each in (comparison.trials, comparison.target)]
        here, there = (np.nan_to_num([1 - p.sum(), *p])[self.within.level] for p in own)
        return sizes[0] * here, sizes[1] * there

    @property
    def enough(self) -> bool:
        """Whether there are people to carry, and to carry them to."""
        known = np.isfinite([*self.comparison.target.means, *self.outcome]).all()
        return bool(known and self.people[0] >= _FEWEST[0] and self.people[1] >= _FEWEST[1])

    @cached_property
    def fixed(self) -> Flags:
        """The terms that are constant within the subgroup."""
        rows = self.comparison.rows
        return np.isin(rows.terms, rows.terms_of(self.within[:1] if self.within else []))

    @cached_property
    def rare(self) -> Flags:
        """Levels that are matched and modelled only as far as the data call for it."""
        comparison = self.comparison
        many = np.array(comparison.rows.levels)[categories_of(comparison.rows)] > _MANY_LEVELS
        exact = not (self.guarded or self.recipe.curved)
        return comparison.levels & (many | (self._at_a_level < _RARE)) & (not exact)

    @cached_property
    def unseen(self) -> Flags:
        """Levels whose count may be all noise, which weights would chase without end."""
        return self.comparison.levels & (self._at_a_level < SURELY_SOMEONE) & self.guarded

    @cached_property
    def _at_a_level(self) -> Floats:
        """A term that nearly everyone has stands for the few who have the first level."""
        shares = np.nan_to_num(self.comparison.trials.means, nan=0.5)
        return np.minimum(shares, 1 - shares) * self.people[0]

    @cached_property
    def order(self) -> list[int]:
        """The terms that vary, those that differ most first: an error in them misleads most."""
        order = np.argsort(-np.abs(self.comparison.differences).round(6), kind="stable")
        return order[~self.fixed[order]].tolist()

    @cached_property
    def features(self) -> Features:
        comparison, levels = self.comparison, self.comparison.levels
        target, parts = comparison.target, self.parts() or [comparison.target]
        means = np.array([each.means for each in parts])
        centres = _median(means, target.means)
        spreads = _median(np.array([each.deviations for each in parts]), target.deviations)
        apart = np.nan_to_num(np.abs(np.vstack([means, target.means]) - centres)).max(axis=0)
        scales = np.maximum(np.fmax(spreads, target.deviations), apart / 4)
        scales = np.where(levels | ~(scales > 0), 1, scales)
        # Where most people share a value, one who does not is further out than two deviations.
        varied = np.fmin(_median(np.array([each.varied for each in parts]), 1 + 0 * scales), 1)
        return Features(
            centres=np.where(levels, 0, centres),
            scales=scales,
            reaches=np.where(levels, 1, np.maximum(2, varied**-0.5)),
            categories=tuple(categories_of(comparison.rows).tolist()),
            listed=self._listed(),
        )

    def is_wide(self, columns: Sequence[int] | None = None) -> bool:
        """Whether cross-products are to be spared. Two sites read every site's, to check a step."""
        return self.guarded and len(self.features.pairs(columns)[0]) > _MANY_PAIRS

    @cached_property
    def shared(self) -> dict[str, Any]:
        """The fields that all the sums over the trials have."""
        sizes = np.sum([each.everyone(self.guarded) for each in self.trials.values()], axis=0).clip(
            1
        )
        sites = self._target_sites
        mean = np.average([m for *_, m, _ in sites], weights=[s[1] for s in sites]) if sites else 1
        return {
            "features": self.features,
            "chance": float(np.clip(sizes[1] / sizes.sum(), 0.05, 0.95)),
            "mean_weight": float(mean),
            "weight_part": max([1.0, *((m + 2 * sd) / mean for *_, m, sd in sites)]),
        }

    @cached_property
    def outcome(self) -> tuple[float, float]:
        """Its usual value and one person's part. NaN where nothing public gives a scale."""
        rows, large = self.comparison.rows, [self.trials[name] for name in self.large]
        scale, weight = rows.scale, weighting(self.trials.values())
        if rows.kind.is_yes_or_no:
            events = sum(sum(each.events) for each in large)
            people = sum(sum(each.analysed(self.guarded)) for each in large)
            return float(np.clip((events + 1) / (people + 2), 1e-3, 0.999)), weight
        if large and not scale.part:
            middle = np.median([np.mean(rows.kind.levels(rows, each).means) for each in large])
            return float(middle), 2 * (outcome_sd(rows, large) or 1.0) * weight
        if scale.bounded:
            return sum(scale.limits) / 2, scale.bound * weight
        assert rows.outcome
        stated = rows.outcome.range
        ends = rows.outcome.clip or (stated and (stated.min, stated.max)) or (None, None)
        low, high = np.array(ends, dtype=np.float64)
        return (low + high) / 2, (high - low) / 3

    def _overviews(self, of_target: bool) -> dict[str, Overview]:
        if of_target and self.recipe.table:
            return {}
        permit = self.permit(Summarise, of_target)
        return self.record.roster.overviews(permit.rows, permit.sites)

    @cached_property
    def _target_sites(self) -> list[tuple[str, int, float, float]]:
        """Each large one's name, its people, and the mean and deviation of their weights."""
        sites, overviews = [], self._overviews(True)
        for name, summary in self.summaries(True).items():
            weights = summary.weights
            mean, sd = (weights.means[0] or 0, weights.sds[0] or 0) if weights else (1, 0)
            if mean > 0:
                sites.append((name, sum(overviews[name].analysed(self.guarded)), mean, sd))
        return sites

    def _listed(self) -> tuple[Feature, ...]:
        """Squares, products and waves, in the order in which few people should give them up."""
        if not (self.recipe.curved or self.recipe.learners):
            return ()
        comparison, owners = self.comparison, categories_of(self.comparison.rows)
        leading = [term for term in self.order if not self.rare[term]][:_MOST_CURVED]
        measured = [term for term in leading if comparison.measured[term]]
        squares = [Feature("product", term, term) for term in measured]
        if self.recipe.table:
            return tuple(each for each in squares if comparison.target.deviations[each.first] > 0)
        products = [
            Feature("product", leading[first], leading[second])
            for first, second in sorted(combinations(range(len(leading)), 2), key=sum)
            if owners[leading[first]] < 0 or owners[leading[first]] != owners[leading[second]]
        ]
        waves = [Feature(kind, term, term) for term in measured for kind in ("sine", "cosine")]
        first = 2 * len(leading)
        listed = [*squares, *products[:first], *waves, *products[first:]]
        return tuple(listed[: min(int(self.people[0]) // PEOPLE_PER_COLUMN, MOST_FEATURES)])


def setting_of(record: Record, within: Any = None) -> Setting:
    """`within` is a level, or a permit's setting for one."""
    level = Level(*within) if within else None
    return record.memory.setdefault((Setting, level), Setting(record, level))


def remembered(compute: Callable[..., Found]) -> Callable[..., Found]:
    """For a function of a setting, whose answers are never changed once signed."""

    @wraps(compute)
    def recall(setting: Setting, *arguments: Any) -> Found:
        key, memory = (compute, setting.within, *arguments), setting.record.memory
        if key not in memory:
            memory[key] = compute(setting, *arguments)
        return memory[key]

    return recall


def _median(values: Floats, otherwise: Floats) -> Floats:
    return np.nanmedian(np.where(np.isnan(values).all(axis=0), np.nan_to_num(otherwise), values), 0)
