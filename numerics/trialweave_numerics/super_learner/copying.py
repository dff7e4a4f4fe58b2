"""The super learner's portable copy: lines in the terms, and a few public terms for the rest."""

from typing import NamedTuple

import numpy as np

from trialweave_numerics.regression import with_intercept
from trialweave_numerics.samples import Sample
from trialweave_protocol.bases import Basis, Term
from trialweave_protocol.wire import Floats, Integers

MOST_EFFECT_TERMS = 14
MOST_BASELINE_TERMS = 6
MOST_ROWS = 3000
_MOST_LEVERAGE = 0.75  # below the gate's limit, so that rounding cannot decide
# From the arms' outcomes to the effect and the baseline, and back.
_TO_PARTS = np.array([[1, 0.5], [-1, 0.5]])
_TO_ARMS = np.linalg.inv(_TO_PARTS)


class Copy(NamedTuple):
    basis: Basis | None
    coefficients: Floats  # (intercept, lines and basis) × arms: the folds' copies averaged
    held_out: Floats  # each row's predictions from the copy of the fold that did not see it


def copy_surfaces(
    sample: Sample,
    lines: Floats,
    surfaces: Floats,
    fold: Integers,
    spare_terms: int,
    smallest_cell: int,
) -> Copy:
    """All folds share one basis, so the average of their predictions is itself a small model.

    `spare_terms` is the number of coefficients on offer beyond each arm's intercept and lines.
    """
    n, centres, spreads = len(sample), lines.mean(axis=0), lines.std(axis=0)
    linear = with_intercept((lines - centres) / spreads)
    parts = surfaces @ _TO_PARTS
    average = parts.mean(axis=0)
    curves = average - linear @ np.linalg.lstsq(linear, average)[0]
    own = surfaces[fold, np.arange(n), np.where(sample.treatment == 1, 0, 1)]
    # Half the sampling variance of the average effect. The weights see to what the copy misses.
    tolerance = 2 * np.mean(np.square(sample.outcome - own)) / n + 1e-12 * sample.outcome.var()
    effect, baseline = _chosen_terms(sample, curves, tolerance, spare_terms, smallest_cell)

    terms = list(dict.fromkeys(effect + baseline))
    heights = Basis(terms=((), *terms)).evaluate(sample.covariates)[:, 1:]
    design = np.hstack([linear, heights])
    leverage = np.square(np.linalg.qr(design)[0]).cumsum(axis=1).max(axis=0)
    terms = terms[: np.count_nonzero(leverage[linear.shape[1] :] <= _MOST_LEVERAGE)]
    design = design[:, : linear.shape[1] + len(terms)]

    fits = np.zeros((len(surfaces), design.shape[1], 2))
    for part, chosen in enumerate((effect, baseline)):
        used = np.array([True] * linear.shape[1] + [term in chosen for term in terms])
        fits[:, used, part] = np.linalg.lstsq(design[:, used], parts[:, :, part].T, 1e-8)[0].T
    fits = fits @ _TO_ARMS
    coefficients, slopes = fits.mean(axis=0), slice(1, linear.shape[1])
    coefficients[slopes] /= spreads[:, None]
    coefficients[0] -= centres @ coefficients[slopes]
    held_out = np.einsum("rc,rca->ra", design, fits[fold])
    return Copy(Basis(terms=tuple(terms)) if terms else None, coefficients, held_out)


def _chosen_terms(
    sample: Sample, curves: Floats, tolerance: float, spare: int, smallest_cell: int
) -> tuple[list[Term], list[Term]]:
    """For the effect, which has the first call on what is spare, and for the baseline."""
    chosen: tuple[list[Term], list[Term]] = [], []
    if spare < 1 or np.square(curves).mean(axis=0).max() <= tolerance:
        return chosen
    from trialweave_numerics.distillation.factors import ModelLimits, public_factors
    from trialweave_numerics.distillation.selection import select_terms

    factors, rows = public_factors(sample, smallest_cell), sample.some_rows(MOST_ROWS, seed=0)
    covariates, treatment = sample.covariates[rows], sample.treatment[rows]
    mosts = MOST_EFFECT_TERMS, MOST_BASELINE_TERMS
    for terms, curve, most in zip(chosen, curves[rows].T, mosts, strict=True):
        limits = ModelLimits(1 + min(most, spare), smallest_cell)
        terms += select_terms(factors, covariates, treatment, curve, limits, tolerance)[1:]
        spare -= len(terms)
    return chosen
