"""The quick ways with many rows and columns give what the plain formulas give."""

import numpy as np
import pytest

from trialweave_numerics import balancing, tall_matrices
from trialweave_numerics.interactions import Adjustment
from trialweave_numerics.least_squares import LeastSquares
from trialweave_numerics.likelihoods import Outcomes
from trialweave_numerics.local_fits import fit_alone
from trialweave_numerics.regression import with_intercept
from trialweave_numerics.super_learner.sparse_ridge import fit_surfaces
from trialweave_numerics.tall_matrices import signed_products
from trialweave_numerics.terms.library import BasisEvaluator
from trialweave_numerics.terms.screening import screen_roles
from trialweave_protocol.bases import Ramp


def test_signed_products_span_several_blocks():
    random = np.random.default_rng(0)
    columns, weights = random.normal(size=(5000, 7)), random.integers(-2, 3, 5000) / 3
    assert signed_products(columns, weights) == pytest.approx((columns.T * weights) @ columns)


@pytest.mark.parametrize("shift", [0.02, 0.2, 0.35])
def test_many_columns_are_balanced_exactly(shift):
    gaps = np.random.default_rng(1).exponential(size=(4000, 60)) - 1 - shift * np.sin(range(60))
    weights = balancing.normalised(gaps @ balancing.tilt(gaps, np.zeros(60)))[1]
    assert np.abs(weights @ gaps).max() < 1e-10
    # Of all weights that balance, the nearest to equal have a logarithm linear in the columns.
    assert np.linalg.lstsq(with_intercept(gaps), np.log(weights))[1] < 1e-12


def test_a_group_may_serve_the_baseline_the_effect_or_both():
    random = np.random.default_rng(3)
    lines, treated = random.normal(size=(5000, 3)), random.random(5000) < 0.3
    first, second, third = np.hsplit(random.normal(size=(5000, 6)), 3)
    control = 1 + lines[:, 0] + first @ [1, 2] + second @ [1, -1]
    effect = 2 - lines[:, 1] + second @ [3, 1] + third @ [2, 2]
    truth = control[:, None] + np.outer(effect, [0.7, -0.3])
    training = np.arange(5000) % 5 > 0
    truth += np.outer(effect, [0.3 - treated[training].mean()] * 2)
    main, moderating = {("a",): first, ("b",): second}, {("c",): third, ("b",): second}
    outcome = np.where(training, np.where(treated, *truth.T), 100)
    found = fit_surfaces(lines, main, moderating, treated, outcome, training)
    assert found == pytest.approx(truth, abs=1e-3)


def test_a_screen_gives_each_terms_score_with_its_sandwich_variance():
    random = np.random.default_rng(4)
    covariates = random.normal(size=(3000, 2))
    terms = [(Ramp(covariate=0, low=cut, high=cut + 1),) for cut in np.linspace(-2, 1.5, 40)]
    heights, residual = (
        BasisEvaluator(covariates),
        random.normal(size=3000) * (1 + covariates[:, 0] ** 2),
    )
    multipliers = np.ones(3000), (random.random(3000) < 0.3) - 0.3
    found = screen_roles(heights, terms, [(each, residual) for each in multipliers], 0)
    for multiplier, (scores, information, *_) in zip(multipliers, found, strict=True):
        design = heights.design(terms)
        design = (design - np.average(design, 0, multiplier**2)) * multiplier[:, None]
        lengths = np.square(design).sum(axis=0)
        slopes = residual @ design / lengths
        sandwich = np.square(design * (residual[:, None] - design * slopes)).sum(axis=0)
        variances = np.maximum(sandwich, lengths * np.mean(residual**2)) / lengths**2
        assert scores / information == pytest.approx(slopes)
        assert 1 / information == pytest.approx(variances)


def ample_columns(rows=30_000):
    """Correlated numbers, one with a long tail, and a level that three people have."""
    random = np.random.default_rng(5)
    columns = random.normal(size=(rows, 12)) + random.normal(size=(rows, 1))
    columns[:, 0], columns[:, 1] = np.exp(columns[:, 0]), np.arange(rows) % (rows // 3) == 0
    return np.asfortranarray(columns), random


def test_among_ample_rows_no_leverage_is_out_by_a_hundredth():
    columns = ample_columns()[0]
    columns -= columns.mean(axis=0)
    inverse = np.linalg.inv(products := columns.T @ columns)
    exact = np.einsum("ij,ij->i", columns @ inverse, columns)
    found = tall_matrices.leverages(np.hsplit(columns, [5]), inverse, products)
    assert found == pytest.approx(exact, abs=0.01)
    assert found[exact > 0.3] == pytest.approx(exact[exact > 0.3])
    assert found.sum() == pytest.approx(12, rel=0.01)


def test_among_ample_rows_a_sandwich_is_within_a_hundredth_of_the_exact_one(monkeypatch):
    columns, random = ample_columns()
    contrast = (random.random(len(columns)) < 0.3) - 0.3
    outcome = columns[:, 2] + random.normal(size=len(columns)) * (1 + np.abs(columns[:, 3]))

    def scores():
        adjustment = Adjustment.of(contrast[:, None], columns.copy(), np.arange(len(columns)))
        return adjustment.interaction_scores(contrast, outcome)[0]

    quick = scores()
    monkeypatch.setattr(tall_matrices, "_FAINT", 1e-9)
    exact = scores()
    assert quick.scores == pytest.approx(exact.scores)
    assert quick.information == pytest.approx(exact.information)
    common = np.arange(12) != 1
    assert quick.variances[common] == pytest.approx(exact.variances[common], rel=0.01)
    assert quick.variances[1] == pytest.approx(exact.variances[1], rel=0.2)


def test_a_design_in_32_bits_is_multiplied_in_64(monkeypatch):
    monkeypatch.setattr(tall_matrices, "_MOST_WIDE_CELLS", 0)
    columns, random = ample_columns()
    design = tall_matrices.stored(*columns.shape, columns.__getitem__)
    assert design.nbytes == columns.nbytes / 2
    wide, weights, slopes = design.astype(float), random.random((len(design), 2)), np.eye(12, 3) / 3
    halved = weights[:, 0] * (weights[:, 1] < 0.5)
    for found, exact in [
        (tall_matrices.own_products(design), wide.T @ wide),
        (tall_matrices.weighted_products(design, halved), (wide.T * halved) @ wide),
        (tall_matrices.totals([design], weights), wide.T @ weights),
        (tall_matrices.combined([design[:, :4], wide[:, 4:]], slopes), wide @ slopes),
    ]:
        assert found == pytest.approx(exact, rel=1e-11)


@pytest.mark.parametrize("rare_rows", [slice(5), slice(-5, None)])
def test_balance_is_exact_though_the_first_hessians_are_of_some_rows(rare_rows):
    columns = ample_columns()[0]
    columns[:, 1] = 0
    columns[rare_rows, 1] = 1
    targets = columns.mean(axis=0) + 0.05 * columns.std(axis=0)
    weights = balancing.nearest_weights(columns, np.ones(len(columns)), targets=targets)
    assert weights @ columns == pytest.approx(targets, abs=1e-9)


@pytest.mark.parametrize("robust", [False, True])
@pytest.mark.parametrize(
    "groups", [{}, {"stratum": np.arange(90) % 4}, {"cluster": np.arange(90) // 3}]
)
def test_least_squares_on_kept_columns_is_the_likelihoods_fit(groups, robust):
    random = np.random.default_rng(6)
    design, kept = random.normal(2, size=(90, 5)), np.arange(5) != 2
    model, shown = None, random.normal(size=(4, 2))
    for values in random.normal(size=(2, 90)) + design[:, 0]:
        outcomes = Outcomes("linear", values, values > 0, **groups)
        model = model or LeastSquares.of(design, outcomes, kept)
        slopes, covariance, influence = model.fit(design, outcomes, robust, shown)
        wanted = fit_alone(design[:, kept], outcomes)
        assert slopes == pytest.approx(wanted.at.coefficients @ shown)
        assert slopes == pytest.approx(values @ influence)
        assert covariance == pytest.approx(wanted.covariance(robust, shown))
