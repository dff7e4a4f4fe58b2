"""A trial's models of its outcomes and its losses. They use exact rows, and never leave it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from trialweave_numerics.fusion.nuisances import SEARCHED, outcome_terms
from trialweave_numerics.regression import expit
from trialweave_numerics.terms.library import BasisEvaluator, TermLibrary, covariates_of
from trialweave_protocol.axes import Axis
from trialweave_protocol.bases import Levels, Term
from trialweave_protocol.wire import Flags, Floats, Integers

LARGEST_WEIGHT = 10.0  # the outcome's model stands in for the rest of a larger one
NOTABLE_LOSS = 0.05  # where fewer are lost, what straight lines miss is too little to search for
MOST_LINES = 60
_KNOTS = np.linspace(0, 1, 51)
_STEPS, _LONGEST_STEP = 10, 3.0  # Newton's, and how far one may move anyone's log odds or hazard
# Prior variances of standardised coefficients. Those of later groups are learned.
_LEVELS, _EVIDENT, _AT_FIRST = 25.0, 1.0, 0.05

# From the linear predictor to the score and the information.
Likelihood = Callable[[Floats], tuple[Floats, Floats]]


class PseudoOutcomes(NamedTuple):
    values: Floats
    weights: Floats  # how many people's outcomes each person's own counts as


class Design(NamedTuple):
    columns: Floats
    groups: Integers  # 0 for the arms' levels, 1 for what is evident, and then the doubtful


@dataclass(frozen=True)
class Predictors:
    """People must come in a random order."""

    covariates: Floats
    levels: Sequence[int]
    arm: Integers

    @cached_property
    def library(self) -> TermLibrary:
        return TermLibrary(list(map(_own_axis, self.covariates.T, self.levels)))

    def evident(self, response: Floats, among: Flags, binary: bool) -> list[Term]:
        """The terms that predict a response in all arms, or differently between them."""
        treated = self.arm[among] > 0
        if not (self.library.singles and among.any() and np.ptp(response[among])):
            return []
        data = self.covariates[among], treated - treated.mean(), response[among]
        shared, differing = outcome_terms(self.library, *data, np.zeros((len(treated), 0)), binary)
        return list(dict.fromkeys([*shared, *differing]))

    def design(
        self, evident: list[Term], suspected: list[Term], response: Floats, among: Flags
    ) -> Design:
        """Every term comes once for all arms, and again for their differences."""
        library, heights = self.library, BasisEvaluator(self.covariates)
        known = sorted({place for term in evident + suspected for place in covariates_of(term)})
        shapes = [library.shapes[place] for place in known]
        near: list[Term] = [(factor,) for each in shapes for factor in (*each.lines, *each.bows)]
        near = [term for term in dict.fromkeys([*suspected, *near]) if term not in evident]
        blanks = [place for place, axis in enumerate(library.axes) if axis.blanks]
        rest = [*library.lines, *((Levels(covariate=at, levels=(), blank=True),) for at in blanks)]
        rest = [term for term in rest if term not in evident and term not in near]
        blocks = [_standardised(heights.design(each)) for each in (evident, near, rest)]
        if len(rest) > MOST_LINES and among.any():
            strength = np.abs((response[among] - response[among].mean()) @ blocks[2][among])
            blocks[2] = blocks[2][:, np.argsort(-strength, kind="stable")[:MOST_LINES]]
        arms = (self.arm[:, None] == np.unique(self.arm)).astype(np.float64)
        contrasts = (arms - arms.mean(axis=0)).T[1:]
        grouped = [(arms, 0), *zip(blocks, (1, 2, 3), strict=True)]
        for contrast in contrasts:
            differences = (block * contrast[:, None] for block in blocks)
            grouped += zip(differences, (1, 4, 5), strict=True)
        groups = np.concatenate([np.full(block.shape[1], group) for block, group in grouped])
        return Design(np.hstack([block for block, _ in grouped]), groups)


def shrunken_fit(design: Design, likelihood: Likelihood) -> tuple[Floats, Floats]:
    """The posterior mode and covariance. Doubtful groups' priors are MacKay's fixed point."""
    columns, groups = design
    coefficients, variances = np.zeros(len(groups)), np.full(6, _AT_FIRST)
    for _ in range(_STEPS):
        variances[:2] = _LEVELS, _EVIDENT
        score, information = likelihood(columns @ coefficients)
        precisions = 1 / variances[groups]
        covariance = np.linalg.inv(information + np.diag(precisions))
        step = covariance @ (score - precisions * coefficients)
        coefficients += step / max(np.abs(columns @ step).max(initial=0) / _LONGEST_STEP, 1)
        freedom = np.bincount(groups, 1 - np.diag(covariance) * precisions, len(variances))
        squares = np.bincount(groups, coefficients**2, len(variances))
        variances = (squares / np.maximum(freedom, 1e-9)).clip(1e-5, _EVIDENT)
    return coefficients, covariance


class MeanModel(NamedTuple):
    """Of everyone, whether or not they were among those fitted."""

    means: Floats
    slopes: Floats  # of the mean, in the linear predictor
    covariance: Floats  # of the coefficients, per unit of the dispersion


def mean_model(design: Design, response: Floats, among: Flags, logistic: bool) -> MeanModel:
    columns, values = design.columns[among], response[among]
    if logistic:

        def binomial(linear: Floats) -> tuple[Floats, Floats]:
            risk = expit(linear)
            return (values - risk) @ columns, (columns.T * (risk * (1 - risk))) @ columns

        coefficients, covariance = shrunken_fit(Design(columns, design.groups), binomial)
        means = expit(design.columns @ coefficients)
        return MeanModel(means, means * (1 - means), covariance)

    centre, scale = values.mean(), values.std() or 1.0
    gram, noise = columns.T @ columns, 1.0

    def normal(linear: Floats) -> tuple[Floats, Floats]:
        nonlocal noise
        residuals = (values - centre) / scale - linear
        # As if a few people were not fitted at all, or a small trial could seem to have no noise.
        noise = (residuals @ residuals + 2) / (len(values) + 2)
        return residuals @ columns / noise, gram / noise

    coefficients, covariance = shrunken_fit(Design(columns, design.groups), normal)
    means = centre + scale * (design.columns @ coefficients)
    return MeanModel(means, np.ones(len(means)), covariance / noise)


def _own_axis(values: Floats, levels: int) -> Axis:
    known = values[SEARCHED][np.isfinite(values[SEARCHED])]
    blanks = bool(np.isnan(values).any())
    if levels or not len(known) or not 0 < np.ptp(known) < np.inf:
        return Axis(levels=levels, blanks=blanks)
    knots = np.quantile(known, _KNOTS, method="nearest")
    return Axis(quantiles=tuple(knots.tolist()), blanks=blanks)


def _standardised(columns: Floats) -> Floats:
    spreads = columns.std(axis=0)
    return (columns - columns.mean(axis=0)) / np.where(spreads > 1e-9, spreads, np.inf)
