"""A model of the outcome must not count the few events of a level, or of a cell of its terms."""

import numpy as np
import pandas as pd
import pytest

import trialweave
from trialweave.running import read_plan
from trialweave_numerics.hierarchical.axes import describe, pool_axis
from trialweave_protocol.bases import Basis, Levels, Ramp
from trialweave_protocol.operations.contrasts import Comparison, Contrast
from trialweave_protocol.operations.observational import FitObservational
from trialweave_protocol.operations.surfaces import Adjustment, Question, ReportSurface
from trialweave_protocol.regressors import Regressors
from trialweave_site.cohort.cohort import Cohort
from trialweave_site.operations import surfaces
from trialweave_site.operations.context import Context
from trialweave_site.operations.contrasts import contrast
from trialweave_site.operations.observational import fit_observational
from trialweave_site.release.blurring import cell_noise, noisy_cells
from trialweave_site.release.policy import tightest
from trialweave_site.release.swapping import with_swaps

PLAN = {
    "treatment": {"column": "arm", "treated": 1, "control": 0},
    "outcome": {"column": "y", "type": "binary", "event": 1, "no_event": 0},
    "covariates": {"stage": {"type": "category", "levels": list("abc")}, "age": {"type": "number"}},
    "analyses": {"f": {"method": "fusion", "observational": "registry"}},
}
STANDARD, CELL = tightest("standard"), 60
OLD = (Ramp(covariate=1, low=80, high=80),)


def cohort_with(events, covariate, people=600, risk=0.3, observational=False):
    """The first people are in stage c, or over 80. Of them, only so many controls have an event."""
    plan, random = read_plan(PLAN), np.random.default_rng(0)
    options = plan.analyses["f"]
    rows = options.observational_rows(plan) if observational else options.rows(plan)
    x = np.column_stack([random.integers(2, size=people), random.uniform(40, 79, people)])
    x[:CELL, covariate] = random.uniform(81, 90, CELL) if covariate else 2
    arm, y = np.arange(people) % 2 * 1.0, (random.random(people) < risk) * 1.0
    y[:CELL] = np.isin(np.arange(CELL), 2 * np.arange(events))
    return Cohort(rows, np.arange(people), arm, y, x, y > 0, np.arange(people))


def streams(seed):
    return lambda *purpose: np.random.default_rng([seed, *repr(purpose).encode()])


def asked(cohort, seed):
    levels, people = cohort.rows.levels, len(cohort)
    described = zip(cohort.covariates.T, levels, strict=True)
    axes = tuple(pool_axis([describe(values, n, 5)], [people], n) for values, n in described)
    return Context(cohort, STANDARD, streams(seed), {}), {"rows": cohort.rows, "axes": axes}


@pytest.mark.parametrize("events", [1, 2, 3, 4])
def test_swaps_blur_a_levels_events_without_bias_and_change_no_margin(events):
    cohort, counts = cohort_with(events, 0), []
    for seed in range(300):
        swapped = with_swaps(cohort, STANDARD, streams(seed))
        stage = swapped.covariates[:, 0]
        counts.append(swapped.outcome[stage == 2].sum())
        assert (swapped.covariates[:, 1] == cohort.covariates[:, 1]).all()
        for arm in (cohort.treated, ~cohort.treated):
            assert (np.sort(stage[arm]) == np.sort(cohort.covariates[arm, 0])).all()
    assert np.mean(counts) == pytest.approx(events, abs=0.15)
    assert np.mean(np.equal(counts, events)) < 0.58
    assert 1 not in counts


@pytest.mark.parametrize("events", [(1, 2, 4), (0, 2, 3), (1, 1, 9), (2, 19, 18)])
def test_events_do_not_drift_among_several_levels(events):
    cohort, sizes = cohort_with(0, 0), (200, 80, 20)
    cohort.covariates[:, 0] = np.repeat([0, 1, 2], sizes).repeat(2)
    in_an_arm = np.hstack([np.arange(n) < k for n, k in zip(sizes, events, strict=True)])
    cohort.outcome[:] = cohort.event[:] = in_an_arm.repeat(2)
    swapped = [with_swaps(cohort, STANDARD, streams(seed)).covariates[:, 0] for seed in range(999)]
    counts = np.array([np.bincount(each[::2].astype(int), cohort.outcome[::2]) for each in swapped])
    assert counts.mean(axis=0) == pytest.approx(events, abs=0.2)
    assert 1 not in counts
    assert all(np.std(found) > 0.6 for found, k in zip(counts.T, events, strict=True) if 0 < k < 5)


def test_a_level_that_lost_its_event_to_another_is_not_given_one_back():
    cohort = cohort_with(0, 0)
    cohort.covariates[:, 1] = np.arange(6).repeat(100)
    cohort.outcome[:] = cohort.event[:] = np.arange(600) % 100 < 2
    for seed in range(100):
        grades = with_swaps(cohort, STANDARD, streams(seed)).covariates[:, 1].astype(int)
        assert 1 not in np.bincount(2 * grades + cohort.treated, cohort.outcome)


@pytest.mark.parametrize(("events", "policy"), [(0, "standard"), (5, "standard"), (2, "open")])
def test_nothing_is_swapped_without_need(events, policy):
    cohort = cohort_with(events, 0)
    assert with_swaps(cohort, tightest(policy), streams(0)) is cohort


def test_missing_values_are_a_level_too():
    cohort = cohort_with(1, 1)
    cohort.covariates[:CELL, 1] = np.nan
    blank = np.isnan(with_swaps(cohort, STANDARD, streams(0)).covariates[:, 1])
    assert blank.sum() == CELL
    assert cohort.outcome[blank].sum() in (0, 2)


@pytest.mark.parametrize("outcome", ["binary", "continuous"])
def test_the_gate_swaps_before_the_default_cate_reads_a_level(outcome, monkeypatch):
    cohort, seen, own_fit = cohort_with(1, 0), [], surfaces.own_fit
    stage, age = cohort.covariates.T
    costs = 1 if outcome == "binary" else np.random.default_rng(0).lognormal(5, 1, len(cohort))
    frame = pd.DataFrame({"stage": np.array(list("abc"))[stage.astype(int)], "age": age})
    frame = frame.assign(arm=cohort.treated * 1, y=cohort.event * costs)

    def noting(context, axes):
        seen.append(np.count_nonzero(context.cohort.outcome[context.cohort.covariates[:, 0] == 2]))
        return own_fit(context, axes)

    monkeypatch.setattr(surfaces, "own_fit", noting)
    plan = PLAN | {"analyses": {"c": {"method": "cate", "diagnostics": False}}}
    if outcome == "continuous":
        plan["outcome"] = {"column": "y", "type": outcome}
    assert not trialweave.run(plan, local={"trial": frame}).failed
    assert set(seen) in ({0}, {2})


def test_a_cells_noise_is_one_event_however_it_is_named_and_spares_the_arms():
    cohort, again = cohort_with(2, 1), (Ramp(covariate=1, low=79.5, high=79.5, falling=True),)

    def noise(terms, seed):
        cells = noisy_cells(terms, cohort.covariates, cohort, STANDARD, streams(seed))
        return cell_noise(cells, len(cohort))

    draws = np.array([noise([OLD], seed) for seed in range(200)])
    assert draws[:, :CELL].sum(axis=1).std() == pytest.approx(1, abs=0.15)
    assert not draws[:, cohort.treated].any()
    assert draws.sum(axis=1) == pytest.approx(0)
    assert noise([again, OLD], 0) == pytest.approx(draws[0])
    assert not noise([(Levels(covariate=0, levels=(1,)),), ()], 0).any()


def test_a_trials_prognosis_does_not_count_the_events_beyond_a_cut():
    cohort, counts, weights = cohort_with(2, 1), [], set()
    question = Question(target="prognosis", basis=Basis(terms=((), OLD)), adjustment=Adjustment())
    for seed in range(12):
        context, fields = asked(cohort, seed)
        answer = surfaces.report_surface(ReportSurface(**fields, question=question), context)
        counts.append(answer.projection @ answer.root[:, 1])
        weights.add(np.square(answer.root[:, 1]).sum())
    assert np.std(counts) > 0.5
    # Had the trial's own fit this cell's risk, the weights would add up to about its events.
    assert min(weights) > 3.5


@pytest.mark.parametrize("loss", ["residual", "efficient"])
def test_a_contrast_does_not_count_them_either(loss):
    columns = Regressors(basis=Basis(terms=((), OLD)), loadings=np.eye(2))
    cohort, differences = cohort_with(2, 1), []
    for seed in range(12):
        context, fields = asked(cohort, seed)
        request = Contrast(**fields, comparison=Comparison(loss=loss, columns=columns))
        answer = contrast(request, context).regression
        differences.append(np.linalg.solve(answer.root, answer.projection).sum() * CELL / 2)
    assert np.std(differences) > 0.5


@pytest.mark.parametrize("loss", ["residual", "efficient"])
def test_noise_that_piles_up_in_overlapping_cells_is_not_taken_for_an_effect(loss):
    cuts = [(Ramp(covariate=1, low=at, high=at),) for at in np.arange(81, 85, 0.2).tolist()]
    loadings = np.eye(2 + len(cuts), 2)
    loadings[2:, 1] = 0.01
    columns = Regressors(basis=Basis(terms=((), OLD, *cuts)), loadings=loadings)
    cohort, scores = cohort_with(4, 1), []
    cohort.covariates[:8:2, 1] = 89
    for seed in range(12):
        context, fields = asked(cohort, seed)
        request = Contrast(**fields, comparison=Comparison(loss=loss, columns=columns))
        scores.append(contrast(request, context).regression.projection)
    assert np.var(scores, axis=0).sum() < 1.2


def test_nor_does_an_observational_model():
    cohort, counts = cohort_with(2, 1, risk=0.6, observational=True), []
    for seed in range(12):
        context, fields = asked(cohort, seed)
        prognosis = fit_observational(FitObservational(**fields), context).prognosis
        counts.append(prognosis.effect(cohort.covariates[:CELL]).sum())
    assert np.std(counts) > 0.5
