"""A cohort's repeated outcome, as its mixed model reads it."""

from dataclasses import replace

import numpy as np

from trialweave_numerics.likelihoods import Outcomes
from trialweave_numerics.visit_regressions import Visits
from trialweave_protocol.layout import visit_models
from trialweave_protocol.outcomes.continuous import person_part
from trialweave_protocol.wire import Flags, Floats, Integers
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.cohort.design import Design


def mixed_model(everyone: Cohort, observed: Outcomes, stratum: Integers | None = None) -> Visits:
    """`everyone` is as `Cohort.randomised` gives them. Each `stratum` has its own intercepts."""
    rows = everyone.rows
    assert everyone.visits is not None
    return Visits(
        everyone.visits,
        everyone.earlier.shape[1],
        observed,
        everyone.arm,
        everyone.stratum if stratum is None else stratum,
        everyone.cluster if rows.cluster else None,
        rows.missing_outcomes == "jump-to-reference",
        rows.model.jackknife,
    )


def over_visits(design: Design, model: str, wanted: Flags) -> Design:
    """The mixed model with the `wanted` effects, as least squares. Other outcomes need none."""
    cohort, rows = design.cohort, design.cohort.rows
    if not (rows.visits and len(cohort)):
        return design
    visits, columns = cohort.remember(_of_everyone, tuple(design.means.items()))
    kept = np.append(wanted, np.ones(columns.shape[1] - len(wanted), dtype=bool))
    other = visit_models(rows).get(model)
    visit = visits.chosen if other is None else list(rows.visits).index(other)
    columns, outcomes = visits.regression(columns * kept, len(wanted), visit)
    return replace(design, columns=columns, outcomes=outcomes)


def modelled(cohort: Cohort) -> Cohort:
    """The people whom a regression analyses: of a repeated outcome, all who came to any visit."""
    everyone = cohort.randomised()
    if everyone.visits is None or not len(cohort):
        return cohort
    jumps = cohort.rows.missing_outcomes == "jump-to-reference"
    return everyone.take(np.flatnonzero(~np.isnan(everyone.visits).all(axis=1) | jumps))


def attendance(cohort: Cohort, visit: str) -> Integers:
    """By arm, how many of the people with the outcome came to another visit."""
    return np.bincount(cohort.arm[~np.isnan(_at(cohort, visit))], minlength=cohort.rows.arms)


def part_at(cohort: Cohort, visit: str) -> float:
    """The gate spreads one person's part over a whole arm, so it grows where fewer came."""
    values = _at(cohort, visit)
    fewer = np.max(cohort.sizes.clip(1) / attendance(cohort, visit).clip(1))
    return person_part(values[~np.isnan(values)]) * float(np.sqrt(fewer))


def _at(cohort: Cohort, visit: str) -> Floats:
    assert cohort.visits is not None
    return cohort.visits[:, list(cohort.rows.visits).index(visit)]


def _of_everyone(cohort: Cohort, means: tuple[tuple[str, float], ...]) -> tuple[Visits, Floats]:
    everyone = cohort.randomised()
    model = mixed_model(everyone, cohort.remember(Design.of).outcomes)
    return model, Design.of(everyone, dict(means)).columns
