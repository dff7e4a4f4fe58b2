"""A cohort's sizes and overall totals: the only figures that ever leave exactly."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from trialweave_protocol.cohorts import CohortDefinition
from trialweave_protocol.operations.standing import Overview
from trialweave_protocol.outcomes.continuous import person_part
from trialweave_protocol.variables import Range
from trialweave_protocol.wire import Floats, Integers
from trialweave_site.cohort.mixed_model import modelled
from trialweave_site.release.exit import Exit
from trialweave_site.unreleased import Counts
from trialweave_tables.cells import fold_name

# The least noise in a sum of whole numbers' squares, which is a second look at a few events.
_WHOLE_SQUARE = 4.0


def overview(exit_: Exit, version: str, published: Collection[str]) -> tuple[Overview, Floats]:
    """And the chance of treatment of each person randomised, which follows from it."""
    cohort, policy = exit_.blur.cohort, exit_.policy
    rows, whole = cohort.rows, not cohort.rows.cohort

    def by_arm(what: str, counts: ArrayLike, exact: bool = False) -> tuple[int, ...]:
        names = [f"{what} in arm {arm}" for arm in range(rows.arms)]
        return tuple(np.asarray(counts).tolist()) if exact else exit_.counts(Counts(names, counts))

    # Within a filter the people are counted as they are analysed, which is one look and not two.
    may_lack = whole and rows.complete and bool(rows.covariates)
    firsts = np.unique(cohort.cluster * rows.arms + cohort.arm) if rows.cluster else np.arange(0)
    sizes = Overview(
        version=version,
        people=by_arm("people", cohort.sizes + whole * np.array(cohort.incomplete), whole),
        exact=whole or not policy.guarded,
        incomplete=by_arm("incomplete", cohort.incomplete) if may_lack else (),
        lost=by_arm("lost", np.add(cohort.lost, (not whole) * np.array(cohort.incomplete)))
        if rows.outcome
        else (),
        clusters=by_arm("clusters", np.bincount(firsts % rows.arms, minlength=rows.arms), whole)
        if rows.cluster
        else (),
    )
    if rows.missing_outcomes == "ignore":
        sizes = sizes.model_copy(update={"unobserved": ()})
    elif rows.outcome and rows.complete and rows.covariates:
        usable = by_arm("unobserved", cohort.randomised().sizes - cohort.sizes)
        sizes = sizes.model_copy(update={"unobserved": usable})
    if rows.visits:
        lost = cohort.sizes + cohort.lost + (not whole) * np.array(cohort.incomplete)
        unmodelled = by_arm("unmodelled", lost - modelled(cohort).sizes)
        sizes = sizes.model_copy(update={"unmodelled": unmodelled})
    analysed = sizes.analysed(policy.guarded)
    strata, chance = _allocation(exit_, sizes.everyone(policy.guarded))
    # A registry may have one arm only. Of an arm that is too small, no outcome leaves.
    shown = [people >= policy.smallest_arm for people in analysed]
    large = any(shown) if rows.observational else all(shown)
    if rows.networked and (large := sum(shown) > 1):
        sizes = sizes.model_copy(update={"shown": tuple(np.flatnonzero(shown).tolist())})
    totals = _totals(exit_, is_published(rows, published)) if large and rows.outcome else {}
    for name in totals.keys() - {"published"}:
        totals[name] = tuple(v if kept else 0 for v, kept in zip(totals[name], shown, strict=True))
    return sizes.model_copy(update={"large": large, "strata": strata, **totals}), chance


def is_tailored(rows: CohortDefinition) -> bool:
    """Whether the arms' totals are of a subgroup or at a cut, of which a plan can have many."""
    outcome = rows.outcome
    if outcome is None:
        return False
    cut = isinstance(outcome.event, Range) or isinstance(outcome.no_event, Range)
    # A level counts as its place in the plan's list, which can merge or skip any of them.
    cut |= bool(outcome.levels)
    return bool(cut or rows.cohort or rows.model.horizon or outcome.clip or outcome.any_of)


def is_published(rows: CohortDefinition, published: Collection[str]) -> bool:
    """Of whole arms only, and not at a cut of the analyst's choosing, which nobody has printed."""
    if rows.outcome is None or is_tailored(rows):
        return False
    # A survival outcome's totals count its status, and any column can be named as that.
    return fold_name(rows.outcome.status or rows.outcome.column) in map(fold_name, published)


def _totals(exit_: Exit, published: bool) -> dict[str, Any]:
    cohort = exit_.blur.cohort
    arms, summands = range(cohort.rows.arms), cohort.summands
    names = [exit_.blur.outcome_name(arm) for arm in arms]
    totals = np.array(cohort.totals if published else np.bincount(cohort.arm, summands, len(arms)))
    if cohort.rows.kind.has_events:
        events = tuple(map(round, totals)) if published else exit_.counts(Counts(names, totals))
        return {"events": events, "published": published}
    kind, outcome, found = cohort.rows.kind, cohort.rows.outcome, dict[str, Any]()
    parts = kind.arm_parts(summands, cohort.arm, len(arms))
    means, sds = _moments(exit_, names, summands, parts, _WHOLE_SQUARE * kind.is_whole)
    if outcome and (times := cohort.exposure) is not None:
        names = [f"{outcome.exposure} in arm {arm}" for arm in arms]
        # Where nearly all are followed alike, a smaller part would date the one who left.
        part = max(person_part(times), times.max(initial=0) / 2)
        found["exposures"] = _moments(exit_, names, times, part)[0]
        names, rates = [f"rate of {name}" for name in names], kind.steadied(cohort)
        least = _WHOLE_SQUARE / times.mean() ** 2 if len(times) else 0
        found["rate_sds"] = _moments(exit_, names, rates, cohort.part_in(rates), least)[1]
    if published:
        means = tuple((totals / np.maximum(cohort.sizes + cohort.incomplete, 1)).tolist())
    return found | {"means": means, "sds": sds, "published": published}


def _moments(
    exit_: Exit, names: list[str], values: Floats, parts: Floats | float, least_square: float = 0
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each arm's mean, and then each one's standard deviation."""
    pairs = []
    for arm, (name, part) in enumerate(zip(names, np.broadcast_to(parts, len(names)), strict=True)):
        own = values[exit_.blur.cohort.arm == arm]
        # Noise can make an empty arm seem large, and the answer must then look like any other.
        pairs.append(exit_.mean_and_sd(name, own if len(own) else np.zeros(1), part, least_square))
    return tuple(float(mean) for mean, _ in pairs), tuple(sd for _, sd in pairs)


def _allocation(exit_: Exit, sizes: tuple[int, ...]) -> tuple[tuple[Any, ...], Floats]:
    """Strata too small to release take the whole trial's chance."""
    cohort = exit_.blur.cohort
    rows, treatment = cohort.rows, cohort.rows.treatment
    everyone = cohort.randomised()
    if treatment is None:
        return (), np.zeros(len(cohort))
    overall = treatment.probability or (sizes[1] / sum(sizes) if sum(sizes) else 0.5)
    if not rows.strata or not len(cohort):
        return (), np.full(len(everyone), overall)
    cells: Integers = np.bincount(
        everyone.stratum * rows.arms + everyone.arm,
        minlength=(everyone.stratum.max() + 1) * rows.arms,
    )
    names = [f"cell {place} of the strata {rows.strata}" for place in range(len(cells))]
    blurred = np.reshape(exit_.counts(Counts(names, cells)), (-1, rows.arms))
    shown = blurred.sum(axis=1) >= (2 * exit_.policy.smallest_arm if exit_.policy.guarded else 1)
    counts = blurred.clip(0)
    chances = np.where(shown, counts[:, 1] / np.maximum(counts.sum(axis=1), 1), overall)
    return tuple(map(tuple, blurred[shown].tolist())), chances[everyone.stratum]
