"""A trial's predictions: the models of all the trials, and what it can add to them itself.

None of them sees the person whom it predicts, unless `folds` is 1. None leaves the site.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from trialweave_numerics.regression import expit
from trialweave_numerics.tall_matrices import (
    combined,
    quadratic_forms,
    take_rows,
    totals,
    weighted_products,
)
from trialweave_protocol.operations.summarise import VALIDATION_FOLDS
from trialweave_protocol.operations.weigh import ArmModels, Weigh
from trialweave_protocol.wire import Flags, Floats, Integers
from trialweave_site.operations.carried_people import People

_LEVEL_PRIOR = 10.0  # people, who draw a trial's own level towards that of all the trials
_FEWEST_TO_LEARN = 30  # in each arm of each fold's training set
_MOST_LEARNT = 24  # terms, among which a trial looks for curves and products of its own
_SERIES = 3  # terms of the inverse that takes a fold out of a fit


@dataclass(frozen=True)
class PooledModels:
    """Arrays have a column per arm."""

    models: ArmModels
    people: People

    @cached_property
    def design(self) -> Floats:
        columns, design = self.models.columns, self.people.design
        return design if len(columns) == design.shape[1] else design[:, list(columns)]

    def linear(self, coefficients: Floats, rows: Flags | None = None) -> Floats:
        """The models' design times `coefficients`, without the copy that `design` can be."""
        design = self.people.design if rows is None else take_rows(self.people.design, rows)
        widened = np.zeros((design.shape[1], coefficients.shape[1]))
        widened[list(self.models.columns)] = coefficients
        return combined([design], widened)

    def totals(self, weights: Floats, rows: Flags | None = None) -> Floats:
        """Of the models' columns, by each column of `weights`."""
        design = self.people.design if rows is None else take_rows(self.people.design, rows)
        return totals([design], weights)[list(self.models.columns)].T

    def products(self, weights: Floats) -> Floats:
        if 2 * len(columns := list(self.models.columns)) < self.people.design.shape[1]:
            return weighted_products(self.design, weights)
        return self.people.products(weights)[np.ix_(columns, columns)]

    def means(self, linear: Floats) -> Floats:
        return expit(linear) if self.models.logistic else linear

    @cached_property
    def fitted(self) -> Floats:
        return self.means(self.linear(self.models.coefficients))

    @cached_property
    def derivatives(self) -> Floats:
        return self.fitted * (1 - self.fitted) if self.models.logistic else 1 + 0 * self.fitted

    @cached_property
    def counts(self) -> Floats:
        """In the fit. Both arms get one mixture of trials and strata, whatever their chances."""
        people = self.people
        return people.in_arm * (people.evenness / people.own_chance / 2)[:, None]

    @cached_property
    def residuals(self) -> Floats:
        return self.people.outcome[:, None] - self.fitted

    @cached_property
    def through_gaps(self) -> Floats:
        """Each person's influence on the others' fitted values, whose gaps they help to fill."""
        slopes = np.zeros((self.people.design.shape[1], 2))
        slopes[list(self.models.columns)] = self.models.coefficients * self.derivatives.mean(axis=0)
        return self.people.through_gaps(slopes)

    def held_out(self, request: Weigh) -> tuple[Floats, Floats]:
        """Predictions without each person's fold of this trial, and the change that leaving it
        out makes to the models' means in the target."""
        folds, sensitivity = request.recipe.folds, request.sensitivity
        predictions, moves = self.fitted.copy(), np.zeros_like(self.fitted)
        fold, limit = self.people.cohort.folds(folds), 2 * request.parts_of_outcome[0]
        for rows in (fold == each for each in range(folds * (folds > 1))):
            counts = self.counts[rows]
            weights = counts * self.derivatives[rows]
            term = sensitivity @ self.totals(counts * self.residuals[rows], rows).ravel()
            change = -term
            for _ in range(_SERIES - 1):
                moved = weights * self.linear(term.reshape(2, -1).T, rows)
                term = sensitivity @ self.totals(moved, rows).ravel()
                change -= term
            by_arm = change.reshape(2, -1)
            linear = self.linear(self.models.coefficients + by_arm.T, rows)
            predictions[rows] += (self.means(linear) - self.fitted[rows]).clip(-limit, limit)
            moves[rows] = np.sum(by_arm * request.gradients, axis=1).clip(-limit, limit)
        return predictions, moves

    def loadings(self, request: Weigh) -> Floats:
        """How far each arm's mean in the target moves with each person's outcome."""
        by_arm = request.sensitivity.reshape(2, len(self.models.columns), 2, -1)
        directions = np.einsum("ac,acbd->dab", request.gradients, by_arm)
        moves = self.linear(directions.reshape(-1, 4)).reshape(-1, 2, 2)
        return np.einsum("iab,ib->ia", moves, self.counts)

    def leverages(self, request: Weigh) -> Floats:
        width = self.design.shape[1]
        blocks = request.sensitivity[:width, :width], request.sensitivity[width:, width:]
        lengths = np.column_stack([quadratic_forms(self.design, each) for each in blocks])
        return np.sum(lengths * self.counts * self.derivatives, axis=1).clip(0, 0.9)


def own_baseline(request: Weigh, people: People, residuals: Floats) -> tuple[Floats, Floats]:
    """What this trial can predict of its residuals, alike for both arms, and the learners' parts.

    Whatever it is, it cancels from the effect on average. A good one removes noise. The
    people's design has only the `strongest_terms`.
    """
    cohort, recipe = people.cohort, request.recipe
    baseline, shares = np.zeros(len(cohort)), np.zeros(1 + len(recipe.learners))
    if request.several:
        cluster = np.unique(cohort.cluster, return_inverse=True)[1]
        others = residuals.sum() - np.bincount(cluster, residuals)[cluster]
        baseline += others / (len(cohort) - np.bincount(cluster)[cluster] + _LEVEL_PRIOR)
    fold = cohort.folds(recipe.folds if recipe.folds > 1 else VALIDATION_FOLDS)
    sizes = [np.bincount(fold[arm], minlength=1) for arm in people.in_arm.T]
    if not recipe.learners or min(each.sum() - each.max() for each in sizes) < _FEWEST_TO_LEARN:
        return baseline, shares

    from trialweave_numerics.super_learner.candidates import NOTHING, Library
    from trialweave_numerics.super_learner.stacking import stack

    library = Library(people.design, cohort.treated, residuals - baseline, cohort.seed)
    found = stack(library, (NOTHING, *recipe.learners), fold, cross_fitted=recipe.folds > 1)
    treated, control = found.predictions.T
    baseline += (1 - cohort.chance) * treated + cohort.chance * control
    return baseline, len(cohort) * np.append(1, found.shares[1:])


def strongest_terms(request: Weigh) -> Integers:
    """In the models of all the trials, which hold every term's line already."""
    features, models = request.features, request.models
    strengths = np.zeros(features.width)
    strengths[list(models.columns)] = np.abs(models.coefficients).sum(axis=1)
    strengths = (strengths * features.reach)[1 : 1 + len(features.centres)]
    return 1 + np.sort(np.argsort(-strengths, kind="stable")[:_MOST_LEARNT])
