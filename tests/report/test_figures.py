import math
from itertools import pairwise

import pytest

from report.examples import AGREEING, meta_analysis, parsed, parts_of, results_of, rows_of
from trialweave.analyses.results import Estimate, TrialResult
from trialweave.report.figures.axes import Axis
from trialweave.report.figures.curves import Curve, curve_parts
from trialweave.report.figures.drawing import INK, NARROW, QUIET, WIDE, text_width, wrapped
from trialweave.report.figures.intervals import tree_plot
from trialweave.report.measures import Measure


def forest_of(result):
    return parts_of(results_of(result), "forest plot")[0].content


def shapes(svg, tag, **style):
    """The numeric attributes of each shape that has this style."""
    style = {name.replace("_", "-"): value for name, value in style.items()}
    return [
        {name: float(v) for name, v in each.attributes.items() if v.replace(".", "").isdigit()}
        for each in svg.all(tag)
        if style.items() <= each.attributes.items()
    ]


@pytest.mark.parametrize("width", [WIDE, NARROW])
def test_marks_read_off_the_log_axis_give_the_trials_numbers(width):
    result = meta_analysis()
    svg = parsed(forest_of(result).draw(width).inline())
    first, *_, last = [
        (float(each.attributes["x"]), math.log(float(each.text)))
        for each in svg.all("text")
        if each.attributes.get("text-anchor") == "middle" and each.text[0].isdigit()
    ]

    def read(place):
        return first[1] + (place - first[0]) * (last[1] - first[1]) / (last[0] - first[0])

    null = shapes(svg, "line", stroke=QUIET)[0]
    marks = shapes(svg, "rect", fill=INK), shapes(svg, "line", stroke_width="1.2")
    for trial, square, line in zip(result.trials.values(), *marks, strict=False):
        places = [null["x1"], square["x"] + square["width"] / 2, line["x1"], line["x2"]]
        own = trial.estimates["overall"]
        # Places are rounded to a tenth of a pixel.
        expected = pytest.approx([0, own.estimate, own.lower, own.upper], abs=4e-3)
        assert [read(place) for place in places] == expected
    a, b, _, _, _ = (square["width"] for square in marks[0])  # the last is the key's
    assert (a / b) ** 2 == pytest.approx(4, rel=0.02)


@pytest.mark.parametrize(
    ("count", "summaries"),
    [(1, []), (2, ["hollow diamond"]), (4, ["hollow diamond", "band"]), (79, ["band"])],
)
def test_summaries_are_drawn_where_the_result_has_them(count, summaries):
    forest = forest_of(meta_analysis({f"t{i}": (0.1 * (i % 5), 0.2) for i in range(count)}))
    pieces = forest.pieces()
    drawn = [row.marks[0].shape for piece in pieces for row in piece.rows]
    assert drawn == ["square"] * count + ["diamond", *summaries]
    assert max(piece.wide.height for piece in pieces) < 1000  # which a page of A4 holds


def test_a_wild_trial_is_clipped_with_arrows_and_leaves_the_others_legible():
    svg = parsed(forest_of(meta_analysis(AGREEING | {"wild": (20, 5000)})).wide.inline())
    assert len(shapes(svg, "polygon", fill=INK)) == 2
    assert len(shapes(svg, "rect", fill=INK)) == len(AGREEING) + 1  # with the key's
    first, *_, wild, _ = (s["x2"] - s["x1"] for s in shapes(svg, "line", stroke_width="1.2"))
    assert first > wild / 5


def test_a_trial_without_the_term_is_shown_but_not_counted():
    trials = {**meta_analysis().trials, "e": TrialResult(n=77)}
    rows = rows_of(results_of(meta_analysis(trials=trials, n=477)), "forest plot")
    assert rows[4] == "e 77 no estimate"
    assert rows[5].startswith("Pooled 400 ")


def test_a_tree_names_each_shared_branch_once():
    paths = [["a"], ["b", "c", "d"], ["b", "c", "e"], ["b", "f", "g"]]
    plot = tree_plot([(path, Estimate.of(1, 1)) for path in paths], Measure("effect"))
    drawn = [" " * row.depth + row.label + "*" * len(row.marks) for row in plot.rows]
    assert drawn == ["Everyone", " a*", " b", "  c", "   d*", "   e*", "  f and g*"]


def test_a_category_with_many_levels_gets_a_plot_of_its_own():
    def curve(levels):
        return Curve(list(levels), *([value] * len(levels) for value in (1, 0, 2)))

    curves = {"few": curve("ab"), "many": curve("abcdefg")}
    panels, rows = (part.content for part in curve_parts("", curves, Measure("effect"), ""))
    assert (list(panels.curves), len(rows.rows)) == (["few"], 7)


@pytest.mark.parametrize("label", ["a few short words " * 5, "x" * 90, "北京" * 20])
def test_a_long_label_wraps_and_loses_nothing(label):
    lines = wrapped(label, 100)
    assert max(map(text_width, lines)) <= 100
    assert "".join(lines).replace(" ", "") == label.replace(" ", "")


@pytest.mark.parametrize("measure", ["log-odds-ratio", "risk-difference", "mean-difference"])
@pytest.mark.parametrize("width", [1e-4, 0.03, 0.4, 1.3, 1.6, 3, 6, 12, 40, 5000])
@pytest.mark.parametrize("share_below", [0, 0.5, 1])
def test_every_axis_has_a_few_distinct_ticks_in_order(measure, width, share_below):
    ends = [-share_below * width, (1 - share_below) * width]
    places, labels = zip(*Axis.covering(ends, Measure.named(measure)).ticks, strict=True)
    assert 2 <= len(set(labels)) == len(labels) <= 7
    assert all(left < right for left, right in pairwise(places))
