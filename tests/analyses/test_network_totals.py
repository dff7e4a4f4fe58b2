"""Networks of synthetic trials with a strong covariate or effect, against the truth and `open`."""

import numpy as np
import pandas as pd
import pytest

from direct_sites import analysed
from trialweave.analyses.steps import Failure

OUTCOMES = {
    "continuous": {},
    "binary": {"event": 1, "no_event": 0},
    "ordinal": {"levels": [0, 1, 2, 3, 4]},
    "count": {"exposure": "time"},
}


def trials(kind, sizes, effects, slope=0.0, base=0.0, shortest=1.0):
    random, sites = np.random.default_rng(0), {}
    for place, size in enumerate(sizes):
        arm = np.repeat(range(1 + len(effects)), size)
        x, n = random.normal(size=len(arm)), len(arm)
        time = 10 * 0.1 ** random.uniform(0, -np.log10(shortest / 10), n) if shortest < 1 else 1
        linear = base + random.normal(0, 0.3) + np.append(0, effects)[arm] + slope * x
        y = {
            "continuous": linear + random.normal(size=n),
            "binary": 1 * (linear + random.logistic(size=n) > 0),
            "ordinal": np.digitize(linear + random.logistic(size=n), [-1.5, -0.5, 0.5, 1.5]),
            "count": random.poisson(time * np.exp(linear) * random.gamma(1, 1, n)),
        }[kind]
        sites[f"s{place}"] = pd.DataFrame({"arm": arm, "x": x, "time": time, "y": y})
    return sites


def estimates(kind, sites, policy="standard", seed=0, adjust=("x",)):
    arms = {f"arm{a}": a for a in range(1 + sites["s0"].arm.max())}
    plan = {
        "seed": seed,
        "treatment": {"column": "arm", "arms": arms},
        "outcome": {"column": "y", "type": kind, **OUTCOMES[kind]},
        "covariates": {"x": {"type": "number"}},
        "analyses": {"a": {"method": "network", "adjust": list(adjust)}},
    }
    return list(analysed(plan, sites, policy)["a"].estimates.values())


@pytest.mark.parametrize(
    ("kind", "sizes", "effects", "slope", "base", "widest"),
    [
        ("binary", [4] * 60, [3], 2.5, -1.5, 0.5),
        ("binary", [60] * 2 + [3] * 50, [1.5, 3], 2.5, -1.5, 0.4),
        ("ordinal", [6] * 60, [3], 1.5, -1.5, 0.25),
        ("ordinal", [4] * 60, [4], 0, -2, 0.4),
        ("count", [4] * 60, [-3], 0, 2.5, 0.2),
        ("continuous", [60] * 2 + [3] * 30, [1, 2], 3, 0, 0.2),
    ],
)
def test_small_trials_give_the_adjusted_effect(kind, sizes, effects, slope, base, widest):
    sites = trials(kind, sizes, effects, slope, base)
    found = estimates(kind, sites, adjust=["x"] * bool(slope))
    for each, truth in zip(found, effects, strict=True):
        assert abs(each.estimate - truth) < 2 * each.se < 2 * widest


@pytest.mark.parametrize(
    ("kind", "options"),
    [("continuous", {"slope": 3}), ("count", {"slope": 1}), ("count", {"shortest": 0.01})],
)
def test_spread_that_the_model_explains_adds_no_noise(kind, options):
    sites, adjust = trials(kind, [50] * 8, [-0.5], **options), ["x"] * ("slope" in options)
    (wanted,) = estimates(kind, sites, "open", adjust=adjust)
    found = [estimates(kind, sites, seed=seed, adjust=adjust)[0] for seed in range(8)]
    gaps = [each.estimate - wanted.estimate for each in found]
    assert np.sqrt(np.mean(np.square(gaps))) < 0.3 * wanted.se
    assert np.median([each.se for each in found]) < 1.25 * wanted.se


@pytest.mark.parametrize("spread", [0, 0.3])
def test_a_covariate_that_explains_nearly_everything_leaves_the_error_as_it_is(spread):
    """R² is 0.97, so the rows' noise is thrice their variance, and hides how much they differ."""
    sites, shifts = trials("continuous", [50] * 8, [1], 6), spread * np.linspace(-1.4, 1.4, 8)
    for rows, shift in zip(sites.values(), shifts, strict=True):
        rows["y"] += shift * rows.arm
    (wanted,) = estimates("continuous", sites, "open")
    errors = [estimates("continuous", sites, seed=seed)[0].se for seed in range(8)]
    assert np.sqrt(np.mean(np.square(np.divide(errors, wanted.se) - 1))) < 0.15


def with_many_terms(kind, sites, count, policy="standard", moderators=0):
    """`x`, and so many numbers that predict nothing."""
    names, random = [f"x{j}" for j in range(count)], np.random.default_rng(1)
    sites = {
        site: rows.assign(**{name: random.normal(size=len(rows)) for name in names})
        for site, rows in sites.items()
    }
    options = {"method": "network", "adjust": ["x", *names], "moderators": names[:moderators]}
    plan = {
        "treatment": {"column": "arm", "arms": {"arm0": 0, "arm1": 1}},
        "outcome": {"column": "y", "type": kind, **OUTCOMES[kind]},
        "covariates": {name: {"type": "number"} for name in ["x", *names]},
        "analyses": {"a": options | {"pooling": "common"}},
    }
    return analysed(plan, sites, policy)["a"]


def test_small_trials_slopes_have_the_first_call_on_the_room():
    """460 people have room for 50 figures, of which the interactions alone would take 25."""
    sites = trials("binary", [10] * 2 + [4] * 40 + [25] * 2, [3], 3, -1.5)
    found, wanted = (
        with_many_terms("binary", sites, 24, policy, 24) for policy in ("standard", "open")
    )
    found, wanted = (each.estimates["arm1 vs arm0"] for each in (found, wanted))
    assert abs(found.estimate - wanted.estimate) < wanted.se


def test_a_ratio_is_refused_where_small_trials_have_no_room_for_their_slopes():
    with pytest.raises(Failure, match="Use fewer covariates"):
        with_many_terms("binary", trials("binary", [4] * 10, [2], 2), 11)


def test_a_difference_needs_no_slopes_and_says_that_it_has_none():
    found = with_many_terms("continuous", trials("continuous", [4] * 10, [2]), 11)
    (effect,) = found.estimates.values()
    assert abs(effect.estimate - 2) < 2 * effect.se < 1
    assert any("are unadjusted" in each for each in found.warnings)
