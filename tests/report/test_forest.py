import math
from itertools import pairwise

import pytest

from report.examples import AGREEING, meta_analysis, page_of, results_of
from trialweave.analyses.results import TrialResult
from trialweave.report.axes import Axis
from trialweave.report.measures import Measure


def forest_of(result):
    [forest] = page_of(results_of(result)).all(".forest")
    return forest


def position(element, attribute="x1"):
    return float(element.attributes[attribute].removesuffix("%"))


def test_marks_read_off_the_log_axis_give_the_trials_numbers():
    result = meta_analysis()
    forest = forest_of(result)
    first, *_, last = [(position(t, "x"), math.log(float(t.text))) for t in forest.all("text")]

    def read(place):
        return first[1] + (place - first[0]) * (last[1] - first[1]) / (last[0] - first[0])

    for row, trial in zip(forest.all(".trial"), result.trials.values(), strict=True):
        [square], [interval], [null] = row.all(".square"), row.all(".interval"), row.all(".null")
        places = [position(null), position(square), position(interval), position(interval, "x2")]
        own = trial.estimates["overall"]
        # Positions are rounded to 0.01% of the axis.
        expected = pytest.approx([0, own.estimate, own.lower, own.upper], abs=1e-3)
        assert [read(place) for place in places] == expected


def test_the_area_of_a_square_follows_its_weight():
    a, b, *_ = [position(s, "stroke-width") for s in forest_of(meta_analysis()).all(".square")]
    assert (a / b) ** 2 == pytest.approx(4, rel=0.02)


@pytest.mark.parametrize(
    ("count", "common", "prediction"), [(1, 0, 0), (2, 1, 0), (4, 1, 1), (79, 0, 1)]
)
def test_summaries_are_drawn_where_the_result_has_them(count, common, prediction):
    forest = forest_of(meta_analysis({f"t{i}": (0.1 * (i % 5), 0.2) for i in range(count)}))
    drawn = [len(forest.all(kind)) for kind in (".trial", ".pooled", ".common", ".prediction")]
    assert drawn == [count, 1, common, prediction]


def test_a_wild_trial_is_clipped_with_arrows_and_leaves_the_others_legible():
    rows = forest_of(meta_analysis(AGREEING | {"wild": (20, 5000)})).all(".trial")
    assert [len(row.all(".arrow")) for row in rows] == [0, 0, 0, 0, 2]
    assert not rows[-1].all(".square")
    [interval] = rows[0].all(".interval")
    assert position(interval, "x2") - position(interval) > 20


def test_a_trial_without_the_term_is_shown_but_not_counted():
    trials = {**meta_analysis().trials, "e": TrialResult(n=77)}
    forest = forest_of(meta_analysis(trials=trials, n=477))
    assert forest.all(".trial")[-1].text == "e 77 no estimate"
    assert forest.all(".pooled")[0].text.startswith("Pooled 400 ")


@pytest.mark.parametrize("measure", ["log-odds-ratio", "risk-difference", "mean-difference"])
@pytest.mark.parametrize("width", [1e-4, 0.03, 0.4, 1.3, 1.6, 3, 6, 12, 40, 5000])
@pytest.mark.parametrize("share_below", [0, 0.5, 1])
def test_every_axis_has_a_few_distinct_ticks_in_order(measure, width, share_below):
    ends = [-share_below * width, (1 - share_below) * width]
    places, labels = zip(*Axis.covering(ends, Measure.named(measure)).ticks, strict=True)
    assert 2 <= len(set(labels)) == len(labels) <= 7
    assert all(left < right for left, right in pairwise(places))
