"""One trial's own regression, by maximum likelihood or with Firth's penalty."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from trialweave_numerics.likelihoods import (
    Expansion,
    Outcomes,
    expand,
    independent_columns,
    maximise,
)
from trialweave_numerics.regression import NotEstimable, expit
from trialweave_numerics.tall_matrices import centred_products, weighted_products
from trialweave_protocol.wire import Flags, Floats

_MOST_STEPS = 2000


@dataclass(frozen=True)
class LocalFit:
    at: Expansion
    penalised_covariance: Floats | None = None

    def covariance(self, robust: bool, shown: Floats | None = None) -> Floats:
        """Of the slopes, or of the combinations that are `shown`.

        A penalised fit has only the model's: separated residuals say nothing of a variance.
        """
        at = self.at
        shown = np.eye(len(at.coefficients)) if shown is None else shown
        if self.penalised_covariance is not None:
            return shown.T @ self.penalised_covariance @ shown
        bread, (n, width) = at.bread, at.centred.shape
        linear = at.outcomes.family == "linear"
        spare = n - width - at.outcomes.intercepts
        if linear and at.residuals.std() <= 1e-9 * at.outcomes.values.std():
            raise NotEstimable("the model fits the outcome exactly")
        if not robust:
            return shown.T @ bread @ shown * (at.residuals @ at.residuals / spare if linear else 1)
        if at.outcomes.family != "cox" and at.leverage()[at.shares < 1].max() > 1 - 1e-10:
            raise NotEstimable("a row has leverage 1")
        return at.meat(bread, onto=bread @ shown)


def fit_alone(design: Floats, outcomes: Outcomes, penalised: bool = False) -> LocalFit:
    if np.ptp(outcomes.values) == 0 and outcomes.family != "cox":
        raise NotEstimable("the outcome is constant")
    if not penalised:
        return LocalFit(maximise(design, outcomes))
    coefficients, covariance = _firth(design, outcomes)
    return LocalFit(expand(design, outcomes, coefficients), covariance)


def usable_columns(design: Floats, outcomes: Outcomes, effects: Flags) -> Flags:
    return usable_among(products_within(design, outcomes), effects)


def products_within(design: Floats, outcomes: Outcomes) -> Floats:
    """Of the columns less their means in each stratum."""
    return centred_products(design if outcomes.stratum is None else outcomes.centred(design))


def usable_among(products: Floats, effects: Flags) -> Flags:
    """The wanted `effects` and the later columns, less any that the others determine.

    The first effect has the best claim, and then the columns that do not involve treatment.
    """
    order = np.r_[0, len(effects) : len(products), np.flatnonzero(effects)[1:]]
    kept = np.zeros(len(products), dtype=bool)
    kept[order] = independent_columns(products[np.ix_(order, order)])
    return kept


def own_effects(
    design: Floats, outcomes: Outcomes, robust: bool, penalised: bool
) -> tuple[Floats, Floats]:
    """The slopes and their covariance, which are zero where there is no finite estimate."""
    width = design.shape[1]
    with suppress(NotEstimable):
        if width:
            fit = fit_alone(design, outcomes, penalised)
            return fit.at.coefficients, fit.covariance(robust)
    return np.zeros(width), np.zeros((width, width))


def _firth(design: Floats, outcomes: Outcomes) -> tuple[Floats, Floats]:
    """A logistic or Cox model's slopes under Jeffreys' penalty, and their covariance.

    They are finite even where an arm or a subgroup has no events.
    """
    spreads = design.std(axis=0)
    if not outcomes.informative or not independent_columns(np.atleast_2d(np.cov(design.T))).all():
        raise NotEstimable("the outcome is constant, or the design is not of full rank")
    standardised = (design - design.mean(axis=0)) / spreads
    newton = _firth_cox if outcomes.family == "cox" else _firth_logistic
    slopes = slice(-len(spreads), None)
    if outcomes.family != "cox":
        stratum = np.zeros(len(design)) if outcomes.stratum is None else outcomes.stratum
        standardised = np.column_stack([stratum[:, None] == np.unique(stratum), standardised])
    coefficients = np.zeros(standardised.shape[1])
    for _ in range(_MOST_STEPS):
        try:
            step, bread = newton(standardised, outcomes, coefficients)
        except np.linalg.LinAlgError:
            break
        if np.abs(step).max() < 1e-7:
            covariance = bread[slopes, slopes] / np.outer(spreads, spreads)
            return (coefficients + step)[slopes] / spreads, covariance
        coefficients = coefficients + step / max(1, np.abs(step).max())
    raise NotEstimable("the penalised fit does not settle")


def _firth_logistic(design: Floats, outcomes: Outcomes, at: Floats) -> tuple[Floats, Floats]:
    fitted = expit(design @ at)
    weights = fitted * (1 - fitted)
    bread = np.asarray(np.linalg.inv(weighted_products(design, weights)), dtype=float)
    leverage = weights * np.einsum("ij,ij->i", design @ bread, design)
    # The penalty acts as half an event and half a non-event for each unit of leverage.
    score = design.T @ (outcomes.values - fitted + leverage * (0.5 - fitted))
    return np.linalg.solve(weighted_products(design, weights * (1 + leverage)), score), bread


def _firth_cox(columns: Floats, outcomes: Outcomes, at: Floats) -> tuple[Floats, Floats]:
    here, nudge = expand(columns, outcomes, at), 1e-4
    bread = np.asarray(np.linalg.inv(here.information), dtype=float)

    def information(shift: Floats) -> Floats:
        return expand(columns, outcomes, at + shift).information

    changes = [information(shift) - information(-shift) for shift in nudge * np.eye(len(at))]
    score = here.score + np.einsum("ij,kij->k", bread, changes) / (4 * nudge)
    # With very few events the penalty's own curvature matters, and a full step would overshoot.
    return bread @ score / (1 + len(at) / outcomes.event.sum()), bread
