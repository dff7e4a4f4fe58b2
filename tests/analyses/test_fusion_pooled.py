"""Each estimator against its formula on the pooled rows, under the open policy.

The rows' cross-fitted residuals, and the observational site's models, are inputs to both.
"""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy.stats import chi2
from sklearn.linear_model import Lasso

import trialweave
from fusion_designs import DESIGNS, Design, fusion
from trialweave.analyses import fusion as method
from trialweave.exchange import simulation
from trialweave_site.operations import contrasts

CLOSE = {"abs": 1e-7}
ANALYSES = {
    "shrinkage": fusion("shrinkage"),
    "adaptive": fusion("adaptive"),
    "elastic": fusion("elastic"),
    "function": fusion("confounding-function", bias_varies_with=["x1"]),
    "kallus": fusion("kallus"),
    "r-learner": fusion("r-learner"),
    "cornet": fusion("cornet"),
    **{
        name: fusion("propensity-strata", combination=name)
        for name in ("spiked-in", "weighted", "dynamic")
    },
}


def people(n, random, trial):
    """Uniform covariates lie inside the public axes, so a line on an axis is the covariate."""
    x = random.uniform(-1.7, 1.7, (n, 2))
    chance = 1 / (1 + np.exp(-0.7 * x[:, 0]))
    arm = random.permutation(n) % 2 if trial else (random.random(n) < chance).astype(int)
    effect = 1 + x[:, 0] - 0.5 * x[:, 1] + (not trial) * 0.06 * x[:, 1]
    y = 3 + x[:, 0] + x[:, 1] + arm * effect + random.normal(size=n)
    return pd.DataFrame({"x0": x[:, 0], "x1": x[:, 1], "arm": arm, "y": y})


def with_residuals(cohort, residuals):
    x, y, (u, errors, _) = cohort.covariates, cohort.outcome, residuals
    scale = np.sqrt((1 - 2 / len(y)) * (u @ u) / np.sum((u * errors) ** 2))
    lines = np.column_stack([np.ones(len(y)), x])
    return SimpleNamespace(
        x=x, z=lines, arm=cohort.arm, y=y, u=u * scale, r=residuals.outcome * scale
    )


@pytest.fixture(scope="module")
def run():
    random, seen = np.random.default_rng(4), {}
    sites = {"trial": people(400, random, True), "registry": people(2000, random, False)}
    finish, add_up = method.fusion_result, contrasts._sums

    def noting_models(gathered, *rest):
        seen[gathered.options.estimator] = gathered.sources.models
        return finish(gathered, *rest)

    def noting_rows(request, regression, cohort, people):
        own, part = people.residuals, request.scales.part
        residuals = own._replace(errors=own.errors * part, effect=own.effect * part)
        seen[cohort.trial] = with_residuals(cohort, residuals)
        return add_up(request, regression, cohort, people)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(simulation, "usable_cores", lambda: 1)
        patch.setattr(method, "fusion_result", noting_models)
        patch.setattr(contrasts, "_sums", noting_rows)
        plan = Design(None, None, None, width=2).plan(**ANALYSES)
        results = trialweave.run(plan, local=sites, policy="open")
    profiles = pd.DataFrame(seen["trial"].x, columns=["x0", "x1"])
    return SimpleNamespace(
        results=results.analyses,
        effect=lambda name: results.predict(profiles, name).cate.to_numpy(),
        se=lambda name: results.predict(profiles, name).se.to_numpy(),
        models=seen["cornet"],
        trial=seen["trial"],
        registry=seen["registry"],
    )


def smoothed(rows, kernels):
    """Weighted means of the rows' scores r/u, and their variances."""
    weights = kernels * rows.u[:, None] ** 2
    total = weights.sum(axis=0)
    return (rows.r / rows.u) @ weights / total, (kernels * weights).sum(axis=0) / total**2


def whitened(rows, columns):
    """The source's regression, with whatever its columns miss of the effect counted as noise."""
    design = columns * rows.u[:, None]
    squares = np.linalg.lstsq(design, rows.r)[1].item()
    scale = max(squares / (len(design) - design.shape[1]), 1) ** -0.5
    return design * scale, rows.r * scale


def test_shrinkage(run):
    groups = run.results["shrinkage"].surface.columns.evaluate
    cells = groups(run.trial.x)
    assert cells.shape[1] == 9
    assert (cells.sum(axis=1) == 1).all()
    (own, variances), (other, _) = (smoothed(s, groups(s.x)) for s in (run.trial, run.registry))
    sizes = cells.mean(axis=0)
    factor = min(1, sizes @ variances / (sizes @ (other - own) ** 2))
    assert run.effect("shrinkage") == pytest.approx(cells @ (own + factor * (other - own)), **CLOSE)


def test_adaptive(run):
    result = run.results["adaptive"]
    grid = np.array(result.surface.columns.points)

    def kernels(x):
        score = run.models.difference.effect(x)
        return np.column_stack([np.interp(score, grid, grid == point) for point in grid])

    (own, here), (other, there) = (smoothed(s, kernels(s.x)) for s in (run.trial, run.registry))
    share = here / (here + there + result.details["penalty"] * (other - own) ** 2)
    assert result.surface.coefficients == pytest.approx(own + share * (other - own), **CLOSE)


@pytest.mark.parametrize("combination", ["spiked-in", "weighted", "dynamic"])
def test_propensity_strata(run, combination):
    surface = run.results[combination].surface
    frames = [
        pd.DataFrame({"j": surface.columns.evaluate(s.x).argmax(axis=1), "a": s.arm, "y": s.y})
        for s in (run.trial, run.registry)
    ]

    def contrast(frame):
        cells = frame.groupby(["j", "a"]).y
        noise = ((frame.y - cells.transform("mean")) ** 2).sum() / (len(frame) - cells.ngroups)
        return cells.mean().unstack() @ [-1, 1], noise * (1 / cells.size().unstack()).sum(axis=1)

    (own, here), (other, there) = map(contrast, frames)
    left = other - smoothed(run.registry, surface.columns.evaluate(run.registry.x))[0]
    sizes = [frame.groupby("j").size() for frame in frames]
    expected = {
        "spiked-in": contrast(pd.concat(frames))[0],
        "weighted": own + sizes[1] / sum(sizes) * (other - own),
        "dynamic": own + here / (here + there + left**2) * (other - own),
    }
    assert surface.coefficients == pytest.approx(expected[combination].to_numpy(), **CLOSE)


def test_elastic(run):
    details, parts = run.results["elastic"].details, [run.trial, run.registry]
    designs, outcomes = zip(*(whitened(each, each.z) for each in parts), strict=True)
    own, other = (np.linalg.lstsq(*pair)[0] for pair in zip(designs, outcomes, strict=True))
    spread = sum(np.linalg.inv(each.T @ each) for each in designs)
    statistic = (other - own) @ np.linalg.solve(spread, other - own)
    assert details["statistic"] == pytest.approx(statistic, **CLOSE)
    assert statistic < details["threshold"] <= chi2.ppf(0.99, 3) + 1e-9
    pooled = np.linalg.lstsq(np.vstack(designs), np.hstack(outcomes))[0]
    assert run.effect("elastic") == pytest.approx(run.trial.z @ pooled, **CLOSE)


def test_confounding_function(run):
    (here, first), (there, second) = (whitened(s, s.z) for s in (run.trial, run.registry))
    design = np.block([[here, np.zeros((len(here), 2))], [there, there[:, [0, 2]]]])
    effect = np.linalg.lstsq(design, np.hstack([first, second]))[0][:3]
    assert run.effect("function") == pytest.approx(run.trial.z @ effect, **CLOSE)
    covariance = np.linalg.inv(design.T @ design)[:3, :3]
    variances = np.sum(run.trial.z @ covariance * run.trial.z, axis=1)
    variances += run.models.difference.approximation_variance
    assert run.se("function") == pytest.approx(np.sqrt(variances), **CLOSE)


def test_kallus(run):
    trial, result = run.trial, run.results["kallus"]
    start = run.models.difference.effect(trial.x)
    lines = run.results["r-learner"].surface.columns.evaluate(trial.x)[:, :3]
    assert np.linalg.matrix_rank(np.hstack([lines, trial.z]), 1e-6) == 3
    design = lines * trial.u[:, None]
    ridge = result.details["ridge"] * (trial.u @ trial.u) * np.diag([0, 1, 1])
    line = np.linalg.solve(design.T @ design + ridge, (trial.r - trial.u * start) @ design)
    assert run.effect("kallus") == pytest.approx(start + lines @ line, **CLOSE)


def test_r_learner(run):
    result = run.results["r-learner"]
    basis = result.surface.columns.evaluate
    (here, first), (there, second) = (whitened(s, basis(s.x)) for s in (run.trial, run.registry))
    design, outcome = np.block([[here, 0 * here], [there, there]]), np.hstack([first, second])
    unit, width = here[:, 0] @ here[:, 0], here.shape[1]
    levels = np.repeat([result.details["ratio"], 1], width) * result.details["penalty"] / unit**0.5
    levels[0] = 0
    # Coordinate descent, with SCAD's slope taken at the coefficient's last value.
    gram, cross = design.T @ design / unit, outcome @ design / unit
    fit = np.linalg.solve(gram, cross)
    for _ in range(1500):
        for j, level in enumerate(levels):
            slope = min(level, max(3.7 * level - abs(fit[j]), 0) / 2.7)
            score = cross[j] - gram[j] @ fit + gram[j, j] * fit[j]
            fit[j] = np.sign(score) * max(abs(score) - slope, 0) / gram[j, j]
    # Both are iterative, and stop short of the minimum.
    assert result.surface.coefficients == pytest.approx(fit[:width], abs=1e-3)


def test_cornet(run):
    trial, network = run.trial, run.models.network
    hidden = np.tanh(np.column_stack([unit.effect(trial.x) for unit in network.hidden]))
    lasso = Lasso(run.results["cornet"].details["penalty"], tol=1e-12, max_iter=100_000)
    arms = []
    for arm, head in enumerate(network.heads.values.reshape(2, -1)):
        start, rows = head[0] + hidden @ head[1:], trial.arm == arm
        arms.append(start + lasso.fit(hidden[rows], (trial.y - start)[rows]).predict(hidden))
    assert run.effect("cornet") == pytest.approx(arms[1] - arms[0], **CLOSE)


def test_results_are_those_of_version_0_1_0_but_for_other_folds_and_knots():
    stored = json.loads(Path(__file__).with_name("fusion_0.1.0.json").read_text())
    design, random = replace(DESIGNS["linear"], width=3), np.random.default_rng(7)
    sites = {
        "trial": design.sample(600, random),
        "registry": design.sample(4000, random, "constant"),
    }
    profiles = design.frame(design.covariates(12, random, True).clip(-1.5, 1.5), random)
    plan = design.plan(**{name: fusion(name) for name in stored["cate"]})
    results = trialweave.run(plan, local=sites, policy="open")
    for name in ("trials_alone", "bias"):
        found, (estimate, se) = getattr(results.analyses["auto"], name), stored[name]
        assert found.estimate == pytest.approx(estimate, abs=se / 3)
        assert found.se == pytest.approx(se, rel=0.05)
    for name, effects in stored["cate"].items():
        # A profile's standard error in the trial alone is about 0.16.
        assert results.predict(profiles, name).cate.tolist() == pytest.approx(effects, abs=0.08)
