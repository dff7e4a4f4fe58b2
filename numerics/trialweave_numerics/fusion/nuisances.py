"""Cross-fitted models of treatment and outcome, on public terms that a search of the rows finds."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trialweave_numerics.regression import NotEstimable, expit, regress, with_intercept
from trialweave_numerics.scoring import joint_fit
from trialweave_numerics.terms.library import BasisEvaluator, TermLibrary
from trialweave_numerics.terms.search import Search
from trialweave_protocol.bases import Levels, Term
from trialweave_protocol.wire import Floats, Integers

FOLDS = 5
# People come in a secret random order, so the first of them are a sample.
SEARCHED = slice(12_000)
TRAINING_ROWS = 40_000  # a model's error adds nothing that matters to the noise beyond this
_PROPENSITY_RIDGE = 1.0
_LEAST_VARIANCE = 0.02  # of treatment, so that one surprising person does not earn a term


class Residuals(NamedTuple):
    """Each row's models come from the other folds."""

    contrast: Floats  # the treatment less its chance
    errors: Floats  # the outcome less its mean given the covariates and the arm
    effect: Floats

    @property
    def outcome(self) -> Floats:
        """The outcome less its mean given the covariates.

        Robinson's regression of it on the contrast gives the difference between the arms if the
        model of treatment or that of the outcome holds.
        """
        return self.errors + self.contrast * self.effect

    @property
    def noise(self) -> float:
        """These weights keep it right where the arms differ in size and in variance."""
        return float(np.average(self.errors**2, weights=self.contrast**2 + 1e-12))


def plain_terms(library: TermLibrary) -> list[Term]:
    """Every covariate's lines, and whether it is missing."""
    blanks = [place for place, axis in enumerate(library.axes) if axis.blanks]
    return [*library.lines, *((Levels(covariate=at, levels=(), blank=True),) for at in blanks)]


def outcome_terms(
    library: TermLibrary,
    covariates: Floats,
    contrast: Floats,
    outcome: Floats,
    given: Floats,
    binary: bool,
) -> tuple[list[Term], list[Term]]:
    """Those that predict the outcome beyond the `given` columns, and the effect's modifiers."""
    search = Search(library, BasisEvaluator(covariates[SEARCHED]), contrast[SEARCHED])
    fixed = with_intercept(given[SEARCHED], contrast[SEARCHED])
    roles = (False, True) if contrast.any() else (False,)
    chosen = search.run(outcome[SEARCHED], fixed, roles, binary=binary)
    return [c.term for c in chosen if not c.modifies], [c.term for c in chosen if c.modifies]


def propensity_terms(
    library: TermLibrary, covariates: Floats, treatment: Floats, shift: Floats
) -> list[Term]:
    """Those that one more Newton step from the plain logistic model would want."""
    heights, treatment = BasisEvaluator(covariates[SEARCHED]), treatment[SEARCHED]
    design = heights.design([(), *plain_terms(library)])
    chance = expit(design @ log_odds(design, treatment))
    spread = np.sqrt(np.maximum(chance * (1 - chance), _LEAST_VARIANCE))
    search = Search(library, heights, chance * (1 - chance) / spread)
    working = (treatment + shift[SEARCHED] - chance) / spread
    return [each.term for each in search.run(working, search.contrast[:, None] * design, (True,))]


def log_odds(design: Floats, treatment: Floats) -> Floats:
    """The coefficients of a design that starts with the intercept."""
    try:
        return regress(design[:, 1:], treatment, True, _PROPENSITY_RIDGE)
    except NotEstimable:
        odds = (treatment.sum() + 0.5) / (len(treatment) - treatment.sum() + 0.5)
        return np.log(odds) * np.eye(design.shape[1])[0]


def cross_fitted_chance(design: Floats, treatment: Floats, folds: Integers) -> Floats:
    chance = np.full(len(treatment), treatment.mean())
    for known, held in _splits(folds):
        chance[held] = expit(design[held] @ log_odds(design[known], treatment[known]))
    return chance


def cross_fit(
    baseline: Floats,
    modifying: Floats,
    centred: Floats,
    contrast: Floats,
    outcome: Floats,
    folds: Integers,
) -> Residuals:
    """Of outcome = baseline + `centred` treatment × effect. Each design starts with a constant."""
    prognosis, effect = np.full(len(outcome), outcome.mean()), np.zeros(len(outcome))
    for known, held in _splits(folds):
        fit = joint_fit(baseline[known], modifying[known], centred[known], outcome[known])
        prognosis[held], effect[held] = baseline[held] @ fit.baseline, modifying[held] @ fit.effect
    # A column that few people in the other folds have could otherwise predict anything.
    low, high = outcome.min(), outcome.max()
    prognosis, effect = prognosis.clip(low, high), effect.clip(low - high, high - low)
    return Residuals(contrast, outcome - prognosis - centred * effect, effect)


def _splits(folds: Integers) -> Sequence[tuple[Integers, Integers]]:
    pairs = [(np.flatnonzero(folds != k), np.flatnonzero(folds == k)) for k in range(FOLDS)]
    return [(known[:TRAINING_ROWS], held) for known, held in pairs if len(known) and len(held)]
