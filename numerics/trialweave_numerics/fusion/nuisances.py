"""Cross-fitted models of treatment and outcome, on public terms that a search of the rows finds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from trialweave_numerics.hierarchical.moments import BORROWED_FREEDOM
from trialweave_numerics.hierarchical.noise import design_effect
from trialweave_numerics.hierarchical.search import Search
from trialweave_numerics.hierarchical.vocabulary import Heights, Vocabulary
from trialweave_numerics.regression import expit, regress, with_intercept
from trialweave_numerics.samples import Sample
from trialweave_numerics.scoring import joint_fit
from trialweave_protocol.bases import Levels, Term
from trialweave_protocol.wire import Floats, Integers

FOLDS = 5
SEARCH_ROWS = 12_000
TRAINING_ROWS = 40_000  # a model's error adds nothing that matters to the noise beyond this
_PROPENSITY_RIDGE = 1.0
_LEAST_VARIANCE = 0.02  # of treatment, so that one surprising person does not earn a term

Usable = Callable[[Sequence[Term]], list[Term]]  # those that a model may have, in their order


class Fitted(NamedTuple):
    """The folds' models, averaged."""

    terms: list[Term]
    coefficients: Floats


@dataclass(frozen=True)
class Nuisances:
    """Each row's values come from the other folds."""

    propensity: Floats
    contrast: Floats  # the treatment less its propensity
    residual: Floats  # the outcome less its mean given the covariates
    noise: float
    design_effect: float
    prognosis: Fitted
    log_odds: Fitted | None  # of treatment, where that is not known
    modifiers: list[Term]
    searched: Integers

    def scale(self, typical_noise: float = 0.0) -> float:
        """It brings the contrast and residual to unit noise, for Robinson's regression.

        That gives the difference between the arms if the model of treatment or of outcome holds.
        """
        people, borrowed = len(self.contrast), BORROWED_FREEDOM * (typical_noise > 0)
        noise = (people * self.noise + borrowed * typical_noise) / (people + borrowed)
        return float(1 / np.sqrt(noise * self.design_effect or np.inf))


def plain_terms(vocabulary: Vocabulary) -> list[Term]:
    """Every covariate's lines, and whether it is missing."""
    blanks = [place for place, axis in enumerate(vocabulary.axes) if axis.blanks]
    return [*vocabulary.lines, *((Levels(covariate=at, levels=(), blank=True),) for at in blanks)]


def fit_nuisances(
    vocabulary: Vocabulary,
    sample: Sample,
    clusters: Integers,
    randomised: bool,
    usable: Usable,
    seed: int,
) -> Nuisances:
    treatment, outcome = sample.treatment, sample.outcome
    searched, order = sample.some_rows(SEARCH_ROWS, seed), np.arange(len(sample))
    if len(sample) > TRAINING_ROWS:
        order = np.random.default_rng(seed).permutation(order)
    fold = _folds(treatment, clusters)
    splits = [
        (order[fold[order] != each][:TRAINING_ROWS], np.flatnonzero(fold == each))
        for each in np.unique(fold)
    ]
    plain = usable([(), *plain_terms(vocabulary)])

    propensity, log_odds = sample.propensity, None
    if not randomised and np.ptp(treatment):
        found = _propensity_terms(vocabulary, sample, searched, plain)
        terms = usable(list(dict.fromkeys([*plain, *found])))
        propensity, log_odds = _cross_fit_propensity(terms, sample, splits)

    centred = treatment - treatment.mean()
    search = Search(vocabulary, Heights(sample.covariates[searched]), centred[searched])
    # Outside a trial, a confounder too weak to be found must still be adjusted for.
    adjusted = [()] if randomised else log_odds.terms if log_odds else plain
    fixed = np.column_stack([search.heights.design(adjusted), centred[searched]])
    roles = (False, True) if centred.any() else (False,)
    chosen = search.run(outcome[searched], fixed, roles)
    found = [choice.term for choice in chosen if not choice.modifies]
    terms = usable(list(dict.fromkeys([(), *found, *plain, *adjusted])))
    modifiers = [(), *(choice.term for choice in chosen if choice.modifies)]

    heights = Heights(sample.covariates)
    baseline, modifying = heights.design(terms), heights.design(modifiers)
    (prognosis, effect), fits = np.zeros((2, len(sample))), []
    for known, held in splits:
        fit = joint_fit(baseline[known], modifying[known], centred[known], outcome[known])
        prognosis[held], effect[held] = baseline[held] @ fit.baseline, modifying[held] @ fit.effect
        fits.append(fit.baseline)
    contrast = treatment - propensity
    errors = outcome - prognosis - centred * effect
    return Nuisances(
        propensity,
        contrast,
        errors + contrast * effect,
        # These weights keep the noise right where the arms differ in size and in variance.
        float(np.average(errors**2, weights=contrast**2 + 1e-12)),
        design_effect(clusters, errors, contrast + 1e-12),
        Fitted(terms, np.mean(fits, axis=0)),
        log_odds,
        modifiers[1:],
        searched,
    )


def _folds(treatment: Floats, clusters: Integers) -> Integers:
    """Dealing each arm's clusters out in turn gives every fold its share of both."""
    _, first, unit = np.unique(clusters, return_index=True, return_inverse=True)
    return (np.argsort(np.argsort(treatment[first], kind="stable")) % FOLDS)[unit]


def _propensity_terms(
    vocabulary: Vocabulary, sample: Sample, searched: Integers, plain: Sequence[Term]
) -> list[Term]:
    """Those that one more Newton step from the plain logistic model would want."""
    heights, treatment = Heights(sample.covariates[searched]), sample.treatment[searched]
    if not np.ptp(treatment):
        return []
    design = heights.design(plain)
    fit = regress(design[:, 1:], treatment, True, _PROPENSITY_RIDGE)
    spread = np.sqrt(np.maximum(fit.weights, _LEAST_VARIANCE))
    search = Search(vocabulary, heights, fit.weights / spread)
    chosen = search.run(fit.residuals / spread, search.contrast[:, None] * design, (True,))
    return [choice.term for choice in chosen]


def _cross_fit_propensity(
    terms: list[Term], sample: Sample, splits: Sequence[tuple[Integers, Integers]]
) -> tuple[Floats, Fitted]:
    design = Heights(sample.covariates).design(terms[1:])
    propensity, fits = np.zeros(len(sample)), []
    for known, held in splits:
        fit = regress(design[known], sample.treatment[known], True, _PROPENSITY_RIDGE)
        propensity[held] = expit(with_intercept(design[held]) @ fit.coefficients)
        fits.append(fit.coefficients)
    return propensity, Fitted(terms, np.mean(fits, axis=0))
