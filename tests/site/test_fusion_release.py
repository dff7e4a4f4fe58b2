"""What the operations of fusion withhold from a coordinator who aims them at a few people."""

from dataclasses import replace

import numpy as np
import pytest
from trialweave_site.operations.context import Context
from trialweave_site.release.policy import tightest

from fusion_designs import DESIGNS, fusion
from trialweave.running import read_plan
from trialweave_numerics.hierarchical.axes import describe, pool_axis
from trialweave_protocol.bases import Basis, Combination, Ramp
from trialweave_protocol.errors import Refusal
from trialweave_protocol.operations.contrasts import Comparison, Contrast
from trialweave_protocol.operations.observational import FitObservational
from trialweave_protocol.regressors import Regressors
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.operations.contrasts import contrast
from trialweave_site.operations.observational import fit_observational

DESIGN = replace(DESIGNS["linear"], width=3)
LINE = Basis(terms=((), (Ramp(covariate=0, low=-4, high=4),)))
FIRST = np.array([[-4.0], [8.0]])  # the loadings that give the first covariate back


def site(people, observational=False, policy="standard", seed=0):
    plan = read_plan(DESIGN.plan(f=fusion()))
    options = plan.analyses["f"]
    rows = options.observational_rows(plan) if observational else options.rows(plan)
    frame = DESIGN.sample(people, np.random.default_rng(0), "none" if observational else None)
    x, arm, y = frame.filter(like="x").to_numpy(), frame.arm.to_numpy(float), frame.y.to_numpy()
    cohort = Cohort(rows, np.arange(people), arm, y, x, y > 0, np.arange(people))
    context = Context(cohort, tightest(policy), lambda _: np.random.default_rng(seed), {})
    axes = tuple(pool_axis([describe(values, 0, 5)], [people], 0) for values in x.T)
    return context, {"rows": rows, "axes": axes}


def answer(context, fields, loss, columns, **more):
    comparison = Comparison(loss=loss, columns=columns, **more)
    return contrast(Contrast(**fields, comparison=comparison), context).regression


def around_three_people(context):
    ordered = np.sort(context.cohort.covariates[:, 0])
    return (ordered[99] + ordered[100]) / 2, (ordered[102] + ordered[103]) / 2


@pytest.mark.parametrize("link", ["strata", "kernels"])
def test_a_group_of_three_people_is_withheld(link):
    context, fields = site(300)
    low, high = around_three_people(context)
    points = (low, high) if link == "strata" else (low, (low + high) / 2, high)
    columns = Regressors(basis=LINE, loadings=FIRST, link=link, points=points)
    assert answer(context, fields, "residual", columns).columns == (0, 2)
    assert answer(context, fields, "arms", columns).columns == (0, 1, 4, 5)
    assert answer(*site(300, policy="open"), "residual", columns).columns == (0, 1, 2)


def test_a_withheld_group_cannot_be_counted_from_the_others():
    def implied_sizes(seed):
        context, fields = site(300, observational=True, seed=seed)
        points = around_three_people(context)
        columns = Regressors(basis=LINE, loadings=FIRST, link="strata", points=points)
        root = answer(context, fields, "arms", columns).root
        return 300 - np.square(root).sum()

    sizes = [implied_sizes(seed) for seed in range(30)]
    assert np.std(sizes) > 2
    assert np.mean(sizes) == pytest.approx(3, abs=2.5)


@pytest.mark.parametrize("loss", ["residual", "efficient"])
def test_a_term_of_three_people_is_replaced_however_it_is_mixed_in(loss):
    context, fields = site(300)
    low, high = around_three_people(context)
    above = Ramp(covariate=0, low=low, high=low)
    window = (above, Ramp(covariate=0, low=high, high=high, falling=True))
    loadings = np.array([[1.0, 0, 0], [0, 1, 1], [0, 0, 1]])
    columns = Regressors(basis=Basis(terms=(*LINE.terms, window)), loadings=loadings)
    assert np.linalg.matrix_rank(answer(context, fields, loss, columns).root, tol=0.5) == 2
    assert context.withheld


def test_sums_by_arm_carry_secret_noise():
    columns = Regressors(basis=LINE, loadings=FIRST, link="strata", points=(-0.5, 0.5))
    first, second = (answer(*site(300, seed=seed), "arms", columns) for seed in (1, 2))
    gaps = (first.projection - second.projection) @ first.root
    assert np.sqrt(np.mean(gaps**2)) > 0.5  # a person's outcome has an SD of about 1.5


def test_a_predictor_of_one_person_is_ignored():
    context, fields = site(300)
    ordered = np.sort(context.cohort.covariates[:, 0])
    low, high = (ordered[99:101] + ordered[100:102]) / 2
    one = (
        Ramp(covariate=0, low=low, high=low),
        Ramp(covariate=0, low=high, high=high, falling=True),
    )
    columns = Regressors(basis=LINE, loadings=np.eye(2))
    aimed = (Combination(terms=(one,), coefficients=(1.0,)),)
    plain = answer(context, fields, "efficient", columns)
    assert (
        answer(context, fields, "efficient", columns, predictors=aimed).averages == plain.averages
    )


def test_a_regression_has_one_column_per_ten_people():
    terms = [(Ramp(covariate=j, low=at, high=at + 1),) for j in range(3) for at in (-1, -0.5, 0)]
    columns = Regressors(basis=Basis(terms=((), *terms)), loadings=np.eye(10))
    assert len(answer(*site(60), "residual", columns).columns) == 6


def test_observational_models_are_small_and_noisy_and_shares_are_coarse():
    def fitted(seed):
        context, fields = site(250, observational=True, seed=seed)
        request = FitObservational(**fields, propensity=True, hidden_units=8)
        return fit_observational(request, context), context.cohort.treatment.sum()

    (models, treated), (other, _) = fitted(1), fitted(2)
    network = models.network
    assert network.loadings.size + network.control.size + network.treated.size <= 25
    assert len(models.difference.basis.terms) <= 25
    for name in ("prognosis", "propensity"):
        assert (getattr(models, name).coefficients != getattr(other, name).coefficients).all()
    assert min(share for share in models.overlap.treated if share) * treated > 9.9
    assert models.balance != other.balance


def test_a_trial_gives_no_observational_models():
    context, fields = site(300)
    with pytest.raises(Refusal, match="a trial's"):
        fit_observational(FitObservational(**fields), context)
