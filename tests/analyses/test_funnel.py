"""The funnel plot's test, against metafor's regtest(model = "lm") on a synthetic table."""

import numpy as np
import pandas as pd
import pytest

import simulated
import trialweave
from trialweave_numerics.effect_sizes import from_counts

EVENTS = np.array(
    [[3, 8, 12, 5, 40, 22, 2, 60, 9, 15, 31], [9, 15, 17, 12, 48, 30, 8, 66, 19, 22, 37]]
)
SIZES = np.array([[20, 45, 80, 30, 300, 150, 18, 500, 60, 100, 240]] * 2)
COUNTS = dict(
    zip(
        ["events_treated", "events_control", "n_treated", "n_control"],
        [*EVENTS, *SIZES],
        strict=True,
    )
)
EFFECTS = dict(
    zip(["estimate", "variance"], from_counts(EVENTS, SIZES, "log-odds-ratio"), strict=True)
)


def run(columns, method="aggregate", rows=11):
    table = pd.DataFrame(columns).assign(study=range(11), treated="new", control="old")[:rows]
    return trialweave.run({"analyses": {"a": {"method": method, "table": table}}})


@pytest.mark.parametrize("method", ["aggregate", "network"])
@pytest.mark.parametrize(("columns", "t"), [(EFFECTS, -1.28746135e01), (COUNTS, -1.32205825e01)])
def test_asymmetry_is_metafors_by_standard_error_or_for_counts_by_size(method, columns, t):
    slope = run(columns, method).analyses["a"].funnel.slope
    assert (slope.estimate / slope.se, slope.df) == pytest.approx((t, 9))


def test_the_plot_has_every_trial_and_needs_ten():
    results = run(COUNTS)
    [name] = [name for name in results.figures() if "funnel" in name]
    [points] = [each for each in results.figure(name).axes[0].lines if each.get_label() == "trials"]
    assert points.get_xdata() == pytest.approx(np.exp(EFFECTS["estimate"]))
    assert run(COUNTS, rows=9).analyses["a"].funnel is None


def test_trials_of_one_size_get_a_plot_and_no_test():
    assert run(COUNTS | {"n_treated": 100, "n_control": 100}).analyses["a"].funnel.slope is None


def test_one_stage_plots_the_trials_own_estimates_and_not_its_shrunken_ones():
    sites = simulated.trials(range(20, 40, 2))
    points = simulated.analyse(sites, policy="open", method="one-stage")["funnel"]["points"]
    own = [each.groupby("arm").y.mean().diff()[1] for each in sites.values()]
    assert [value for value, _ in points.values()] == pytest.approx(own)
