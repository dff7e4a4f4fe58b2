"""The two samplers against exact answers, and the public bookkeeping around them."""

from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import ndtri

from trialweave_numerics.hierarchical.calibration import Calibration
from trialweave_numerics.hierarchical.deviations import Evidence, Priors, fit_deviations
from trialweave_numerics.hierarchical.fitting import broad_enough, missed_variance
from trialweave_numerics.hierarchical.looks import (
    Figures,
    Look,
    Looks,
    from_coefficients,
    moments_of,
    next_columns,
)
from trialweave_numerics.hierarchical.moderation import features
from trialweave_numerics.hierarchical.population import Population
from trialweave_numerics.hierarchical.trial_fits import Clusters
from trialweave_numerics.hierarchical.working_model import Crowd, Trial
from trialweave_numerics.terms import model_averaging as averaging
from trialweave_numerics.terms.dictionary import Screened, varying_terms
from trialweave_numerics.terms.heavy_tails import best_clip, pulled_in
from trialweave_numerics.terms.library import BasisEvaluator, TermLibrary, covariates_of
from trialweave_numerics.terms.moments import Moments
from trialweave_numerics.terms.screening import evidence, level_scatter
from trialweave_numerics.terms.search import Choice, Search, whitener
from trialweave_protocol.axes import Axis
from trialweave_protocol.bases import Basis, Ramp
from trialweave_protocol.models import PortableModel


@pytest.fixture(scope="module")
def library():
    quantiles = ndtri(np.linspace(0, 1, 81).clip(1e-3, 0.999)).round(2)
    return TermLibrary([Axis(quantiles=quantiles.tolist())] * 4)


def prior_odds(lines, sparsity):
    """Of a model with so many of the four lines."""
    before = np.arange(lines)
    odds = (
        (averaging.PRIOR_COUNTS[0] + before) / 4 * (before + 2) / (before + 2 + sparsity.thinning)
    )
    return np.prod(odds) * (sparsity.first_term if lines else 1)


@pytest.mark.parametrize("thinning", [0, 3])
def test_model_averaging_equals_enumeration(library, thinning):
    rng = np.random.default_rng(1)
    covariates = rng.normal(size=(400, 4)) + rng.normal(size=(400, 1))
    terms = [(), *library.lines]
    design = BasisEvaluator(covariates).design(terms)
    design[:, 1:] -= design[:, 1:].mean(axis=0)
    design /= np.linalg.norm(design, axis=0)
    # Noise below the stated unit variance keeps the dispersion at its floor of 1.
    outcome = design @ [1, 2.5, 1.5, 0, 0] + 0.7 * rng.normal(size=400)
    moments = Moments.of_rows(design, outcome)
    sparsity, variances = averaging.Sparsity(thinning=thinning), np.full(5, 1e-9)
    found = averaging.average_models(library, terms, moments, variances, 8000, rng, None, sparsity)

    gram, cross = moments.gram[1:, 1:], moments.cross[1:]
    weights, means = [], []
    for slabs in product(range(-1, len(averaging.SLABS)), repeat=4):
        active = np.flatnonzero(np.array(slabs) >= 0)
        chosen = np.array(slabs)[active]
        precision = gram[np.ix_(active, active)] + np.diag(1 / averaging.SLABS[chosen])
        means.append(np.zeros(4))
        means[-1][active] = np.linalg.solve(precision, cross[active])
        prior = prior_odds(len(active), sparsity)
        prior *= np.prod(averaging.SLAB_SHARES[chosen] / np.sqrt(averaging.SLABS[chosen]))
        weights.append(prior * np.exp(means[-1] @ cross / 2) / np.sqrt(np.linalg.det(precision)))
    # The tolerances are Monte Carlo error, against posterior SDs of about 1.
    assert found.mean[1:] == pytest.approx(np.average(means, 0, weights), abs=0.08)
    included = np.average(np.array(means) != 0, 0, weights)
    assert found.inclusion[1:] == pytest.approx(included, abs=0.04)


def test_the_evidence_for_sparse_models_is_near_their_exact_bayes_factor(library):
    terms, scores = [(), *library.lines], np.array([0, 6.0, 1.0, -0.5, 0])
    moments = Moments(np.eye(5), scores, 100.0, 400)
    slabs = averaging.SLABS[:, None]
    factors = averaging.SLAB_SHARES @ (
        np.exp(scores[1:] ** 2 / 2 * slabs / (1 + slabs)) / np.sqrt(1 + slabs)
    )
    exact, sparsity = 1.0, averaging.Sparsity(first_term=0.2, thinning=3)
    for chosen in map(np.flatnonzero, list(product([0, 1], repeat=4))[1:]):
        exact += prior_odds(len(chosen), sparsity) * np.prod(factors[chosen])
    found = averaging.log_evidence(library, terms, moments, np.full(5, 1e-9), sparsity)
    assert found == pytest.approx(np.log(exact), abs=0.3)


def test_a_category_is_split_by_its_levels_effects():
    library, slopes = TermLibrary([Axis(levels=8)]), np.array([1, -1, -1, 1, -1, 1, 1, -1])
    scatters = np.zeros((5, len(library.singles)))
    scatters[0, :8], scatters[1, :8] = 2 * slopes, 1
    assert Screened(library, evidence(scatters), scatters).cuts[0].levels == (0, 3, 5, 6)


def test_what_a_fit_misses_is_read_from_likely_terms_and_not_from_the_noise_level(library):
    rng, terms = np.random.default_rng(18), [(), *library.lines]
    heights = BasisEvaluator(rng.normal(size=(1200, 4)))
    crowd = Crowd([Trial(1200, heights, np.full(1200, 0.5))], 1200)
    # The first five figures span the terms. Each person holds a quarter of a unit of information.
    directions = np.linalg.qr(np.hstack([heights.design(terms), rng.normal(size=(1200, 200))]))[0]
    flat = averaging.Posterior(terms, np.zeros(5), np.eye(5), np.zeros(5), np.eye(5), 1, 0.3)

    def missed(on_lines, elsewhere):
        values = np.r_[0, [on_lines] * 4, [elsewhere] * 200]
        return 300 * missed_variance(library, crowd, flat, Figures(directions / 2, values), 1)

    assert missed(1, 1.3) == pytest.approx(missed(1, 1))
    assert missed(1, 1) < 5  # sampling variances of the average effect
    assert missed(3, 1) > 4 * (3**2 - 1)


def test_a_term_that_one_trial_alone_measured_can_be_thought_to_vary(library):
    terms = [(), library.bows[0], library.bows[1]]
    posterior = averaging.Posterior(terms, np.zeros(3), np.eye(3), np.zeros(3), np.eye(3), 1)
    level = 10 * level_scatter(0, 100)
    scatters = np.column_stack([level, level_scatter(0.4, 100), level_scatter(0.1, 100)])
    assert list(varying_terms(library, posterior, scatters, 1)) == terms[:2]


def deviations_of(truth, seed):
    rng = np.random.default_rng(seed)
    estimates = truth + rng.normal(0, 0.1, truth.shape)
    information = np.tile(100 * np.eye(3), (len(truth), 1, 1))
    priors = Priors(np.array([1.5, 0.3, 0.3]), np.array([1.0, 0, 0]), 20)
    # Apart, a site's three coefficients are standard normal.
    apart = 0.5 * (np.square(100 * estimates) / 101 - np.log(101)).sum(axis=1)
    return estimates, fit_deviations(Evidence(information, 100 * estimates, apart), priors, rng)


def test_deviations_shrink_to_nothing_where_sites_agree_and_not_where_they_differ():
    truth = np.zeros((20, 3))
    truth[:, 1] = np.random.default_rng(2).normal(size=20)
    estimates, fit = deviations_of(truth, 3)
    assert fit.means[:, 1] == pytest.approx(estimates[:, 1], abs=0.05)
    assert fit.means[:, 2].std() < 0.25 * estimates[:, 2].std()
    assert fit.between[1, 1] == pytest.approx(truth[:, 1].var(), rel=0.6)


def test_one_outlying_site_stands_apart_and_leaves_the_others_pooled():
    truth = np.zeros((20, 3))
    truth[0, 2] = 1.5
    fit = deviations_of(truth, 4)[1]
    assert np.abs(fit.means[1:, 2]).max() < 0.06
    assert fit.apart[0] > 0.9 > 0.05 > fit.apart[1:].mean()


def test_the_search_tells_a_box_of_effect_from_the_prognosis(library):
    rng = np.random.default_rng(5)
    x, contrast = rng.normal(size=(1500, 4)), rng.choice([-0.5, 0.5], 1500)
    outcome = x[:, 3] + contrast * 2 * (x[:, 0] > 0.4) * (x[:, 1] < 0) + rng.normal(0, 0.5, 1500)
    fixed = np.column_stack([np.ones(1500), contrast])
    found = Search(library, BasisEvaluator(x), contrast).run(outcome, fixed, (False, True))
    assert Choice(False, library.lines[3]) in found
    assert [covariates_of(choice.term) for choice in found if choice.modifies] == [(0, 1)]


def test_the_search_finds_an_effect_that_reverses_as_one_term(library):
    rng = np.random.default_rng(12)
    x, contrast = rng.normal(size=(1500, 4)), rng.choice([-0.5, 0.5], 1500)
    effect = np.sign((x[:, 0] - 0.3) * x[:, 2])
    fixed = np.column_stack([np.ones(1500), contrast])
    search = Search(library, BasisEvaluator(x), contrast)
    found = search.run(contrast * effect + rng.normal(0, 0.5, 1500), fixed, (False, True))
    design = BasisEvaluator(x).design([choice.term for choice in found if choice.modifies])
    # A product of lines has a correlation of 0.65, and a box one of 0.6.
    assert max(abs(np.corrcoef(column, effect)[0, 1]) for column in design.T) > 0.9


def test_only_long_tails_are_pulled_in():
    rng = np.random.default_rng(10)
    contrast, normal, heavy = (
        rng.choice([-0.5, 0.5], 2000),
        *rng.standard_t([[1e6], [2.5]], (2, 2000)),
    )
    assert best_clip(normal, contrast) is None
    assert pulled_in(heavy, contrast, best_clip(heavy, contrast)).var() < 0.6 * heavy.var()
    skewed = rng.lognormal(size=2000) - np.exp(0.5)
    assert best_clip(skewed, contrast) is None


def test_columns_go_to_what_is_still_unknown():
    gram = np.array([[1, 0.99, 0], [0.99, 1, 0], [0, 0, 1.0]])
    first = next_columns(gram, np.zeros((3, 0)), np.zeros(0), [0, 1, 2], 2)
    # The second term nearly repeats the first, so the third takes its place.
    assert not first[1].any()
    assert first.T @ gram @ first == pytest.approx(np.eye(2), abs=0.01)
    second = next_columns(gram, first, np.full(2, 1e-4), [0, 1, 2], 2)
    assert second.shape[1] == 1
    assert first.T @ gram @ second == pytest.approx(0, abs=0.02)


def test_two_noisy_looks_along_one_direction_average_their_noise_but_not_their_sample():
    ones = np.ones((100, 1))
    look = Look(np.array([30.0]), ones, ones, 1.0, 100.0, np.zeros(100))

    def variance(*taken):
        return 1 / moments_of(Looks(ones[:, 0], list(taken)).whitened(None), ones).gram.item()

    assert variance(look) == pytest.approx(200 / 100**2)
    assert variance(look, look) == pytest.approx(150 / 100**2, rel=0.02)


def test_made_up_people_have_the_released_correlations(library):
    rng = np.random.default_rng(8)
    mixed = TermLibrary([*library.axes[:2], Axis(levels=3, shares=(0.6, 0.3, 0.1))])
    latent = rng.normal(size=(5000, 3)) * 0.6 + rng.normal(size=(5000, 1)) * 0.8
    latent[:, 2] = np.digitize(latent[:, 2], np.quantile(latent[:, 2], [0.6, 0.9]))
    terms = features(mixed)
    real = BasisEvaluator(latent).design(terms)
    made_up = Population(mixed, terms, 5000 * np.cov(real.T), 1.0).people(3000)
    assert np.corrcoef(BasisEvaluator(made_up).design(terms).T) == pytest.approx(
        np.corrcoef(real.T), abs=0.06
    )


def test_made_up_people_are_at_a_spike_with_those_who_share_its_cause():
    rng = np.random.default_rng(9)
    smokes = rng.random(5000) < 0.6
    packs = smokes * np.ceil(rng.exponential(20, 5000))
    # Income follows whether one smokes, and not how much, which no one correlation can say.
    people = np.column_stack([packs, rng.normal(size=5000) - 2 * smokes])
    quantiles = np.quantile(people, np.linspace(0, 1, 81).clip(1e-3, 0.999), axis=0).round(2)
    spiky = TermLibrary([Axis(quantiles=each.tolist()) for each in quantiles.T])
    assert [(spike.covariate, spike.low) for (spike,) in spiky.spikes] == [(0, 0)]
    terms = [*features(spiky), *spiky.spikes]
    products = 5000 * np.cov(BasisEvaluator(people).design(terms).T)
    packs, income = Population(spiky, terms, products, 1.0).people(3000).T
    assert income[packs == 0].mean() - income[packs > 0].mean() == pytest.approx(2, abs=0.15)
    assert np.corrcoef(packs[packs > 0], income[packs > 0])[0, 1] == pytest.approx(0, abs=0.1)


def test_calibrated_looks_have_the_real_cross_products_within_their_span():
    rng = np.random.default_rng(12)
    columns, weights = rng.normal(size=(2000, 3)), rng.uniform(0.1, 0.3, 2000)
    real = weights.sum() * (0.6 * np.eye(3) + 0.4)
    calibration = Calibration.of(columns, weights, real, 0.0)
    response = calibration.response(columns * weights[:, None])
    scatter = calibration.scatter(columns * np.sqrt(weights)[:, None])
    # The ridge leaves a hundredth of the difference.
    assert columns.T @ response == pytest.approx(real, rel=0.03)
    assert scatter.T @ scatter == pytest.approx(real, rel=0.03)
    assert calibration.mismatch == pytest.approx(6 * 0.4**2 / 9, rel=0.2)
    assert Calibration.of(columns, weights, real, 1e4).mismatch < 1e-4


def test_one_narrow_term_does_not_inflate_a_trials_residual_variance(library):
    rng = np.random.default_rng(13)
    terms = ((), *library.lines[:2], (Ramp(covariate=2, low=2.5, high=2.5),))
    design = BasisEvaluator(rng.normal(size=(400, 4))).design(terms)
    root = np.linalg.cholesky(9 * np.linalg.inv(design.T @ design))
    model = PortableModel(basis=Basis(terms=terms), coefficients=np.zeros(4), covariance_root=root)
    # Ten times as many of the made-up people lie in the far tail.
    made_up = BasisEvaluator(rng.normal(size=(1200, 4)) * [1, 1, 1.7, 1])
    trial = Trial(400, made_up, np.full(1200, 0.5), SimpleNamespace(prognosis=model))
    assert trial.residual_variance() == pytest.approx(9, rel=0.15)


def test_a_trials_level_is_its_average_however_its_models_covariance_was_blurred(library):
    rng = np.random.default_rng(14)
    terms = ((), *((Ramp(covariate=j, low=-1.5, high=-1.5),) for j in range(4)))
    heights = BasisEvaluator(rng.normal(size=(1200, 4)))
    model = PortableModel(
        basis=Basis(terms=terms),
        coefficients=rng.normal(0, 0.2, 5),
        covariance_root=0.1 * np.eye(5),
    )
    average = SimpleNamespace(values=np.array([0.05]), covariance=np.array([[1e-3]]))
    own = SimpleNamespace(effect=model, average=average)
    trial = Trial(400, heights, np.full(1200, 0.5), own, level_from_average=True)
    level = moments_of(trial.effect_figures, np.ones((1200, 1)))
    assert level.cross[0] / level.gram.item() == pytest.approx(0.05)
    assert level.gram.item() == pytest.approx(1e3)


def test_a_blurred_covariance_makes_no_direction_of_a_regression_exact():
    rng = np.random.default_rng(16)
    design = np.column_stack([np.ones(600), rng.random((600, 8)) < 0.05])
    root = np.linalg.cholesky(np.linalg.inv(design.T @ design))
    coefficients = rng.normal(size=9)

    def moments(root):
        return moments_of(from_coefficients(design, np.ones(600), coefficients, root), design)

    assert moments(root).gram == pytest.approx(design.T @ design, abs=1e-6)
    root[:, 0] *= 1e-3
    blurred = moments(root)
    assert 600 <= blurred.gram[0, 0] < 800
    assert np.linalg.solve(blurred.gram, blurred.cross) == pytest.approx(coefficients)


def test_a_product_on_few_made_up_people_is_no_candidate_but_a_rare_step_is():
    def above(covariate, cut):
        return Ramp(covariate=covariate, low=cut, high=cut)

    terms = [(above(0, 2.6),), (above(0, 1.5), above(1, 1.5)), (above(0, 0.5), above(1, 0.5))]
    design = BasisEvaluator(np.random.default_rng(17).normal(size=(3000, 2))).design(terms)
    assert broad_enough(terms, design - design.mean(axis=0)).tolist() == [True, False, True]


def test_an_empty_column_gets_no_weight():
    design = np.random.default_rng(15).normal(size=(50, 30))
    design[:, 11] = 0
    root = whitener(design.T @ design)
    assert root.shape == (30, 29)
    assert not root[11].any()


def test_cluster_means_are_removed_as_generalised_least_squares_has_it():
    rng = np.random.default_rng(11)
    cluster = np.repeat(np.arange(600), 10)
    residual = rng.normal(size=600)[cluster] + rng.normal(size=6000)
    clusters = Clusters.of(cluster, residual)
    assert clusters.removed == pytest.approx(1 - 1 / np.sqrt(11), abs=0.02)
    means = clusters.whiten(residual).reshape(600, 10).mean(axis=1)
    assert 10 * means.var() == pytest.approx(1, rel=0.1)
