"""How the event goes with each covariate, for the sake of trials that never measured one.

Why this is safe. The slopes are linear in the outcomes and leave as any regression's do, within the
answer's room. Which terms have one is decided on blurred counts.
"""

from collections.abc import Generator
from typing import Any

import numpy as np

from trialweave_numerics.local_fits import usable_columns
from trialweave_numerics.shifted_fits import shifted_fit
from trialweave_protocol.layout import DIFFERENCES, OVERALL, effects_width, number_terms
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.cohort.completions import Completions
from trialweave_site.unreleased import Counts, Estimates, Fit

_FEWEST = 15  # people with a number, or on each side of a level


def covariate_slopes(cohort: Cohort) -> Generator[Counts, Any, Estimates]:
    """From one imputation, since it is how much they explain that matters, and not their errors."""
    rows, done = cohort.rows, Completions.of(cohort, OVERALL)
    design, terms, start = next(done.designs()), cohort.columns(), effects_width(rows)
    sides = np.minimum(np.sum(terms > 0, axis=0), np.sum(terms <= 0, axis=0))
    counted = np.where(np.isin(rows.terms, number_terms(rows)), np.sum(~np.isnan(terms), 0), sides)
    blurred = yield Counts([f"people who show the slope on {term}" for term in rows.terms], counted)
    wanted = np.append(np.ones(start, dtype=bool), np.array(blurred) >= _FEWEST)
    outcomes = design.outcomes_in(DIFFERENCES)
    kept = usable_columns(design.columns * wanted, outcomes, design.effects_in(OVERALL))
    still, placed = np.zeros(len(design.cohort)), np.eye(len(kept))[kept, start:]
    fit = shifted_fit(design.columns[:, kept], outcomes, design.cohort.arm, still, robust=False)
    influence = fit[2][: len(cohort)] @ placed * done.stands_for[:, None]
    return Estimates.linear(Fit(fit[0] @ placed, placed.T @ fit[1] @ placed, influence))
