import io
import subprocess
import sys
from itertools import pairwise

import matplotlib
import numpy as np
import pytest
from matplotlib.text import Text

import trialweave
from report.examples import AGREEING, meta_analysis, parts_of, results_of, rows_of
from trialweave.analyses.results import Estimate, TrialResult
from trialweave.report.figures.axes import Axis
from trialweave.report.figures.curves import Curve, CurvePlot, curve_parts
from trialweave.report.figures.drawing import flatten
from trialweave.report.figures.intervals import tree_plot
from trialweave.report.figures.lettering import text_width, wrapped
from trialweave.report.figures.sheet import Sheet, house_style
from trialweave.report.figures.style import NARROW, WIDE
from trialweave.report.measures import Measure


def forest_of(result):
    return parts_of(results_of(result), "forest plot")[0].content


def drawn(plot, width=WIDE):
    with house_style():
        return Sheet(plot, width)


def axes_of(plot, width=WIDE):
    with house_style():
        [axes] = Sheet(plot, width).editable().axes
    return axes


def marks(axes, label):
    return [each for each in axes.get_children() if each.get_label() == label]


def intervals(axes):
    [lines] = marks(axes, "interval")
    return np.reshape(lines.get_xdata(), (-1, 3))[:, :2]


@pytest.mark.parametrize("width", [WIDE, NARROW])
def test_marks_read_off_the_log_axis_give_the_trials_numbers(width):
    result = meta_analysis()
    axes = axes_of(forest_of(result), width)
    assert axes.get_xscale() == "log"
    ticks = [each for each in axes.get_xticklabels() if each.get_text()]
    assert len(ticks) > 1
    assert [float(each.get_text()) for each in ticks] == [
        pytest.approx(each.get_position()[0]) for each in ticks
    ]
    [null], [squares] = marks(axes, "no effect"), marks(axes, "square")
    own = [trial.estimates["overall"] for trial in result.trials.values()]
    assert set(null.get_xdata()) == {1}
    assert np.log(squares.get_offsets()[:, 0]).tolist() == pytest.approx([e.estimate for e in own])
    np.testing.assert_allclose(np.log(intervals(axes)), [[e.lower, e.upper] for e in own])
    a, b, _, _ = squares.get_sizes()
    assert a / b == pytest.approx(4)


@pytest.mark.parametrize("shape", ["forest", "curves"])
def test_the_reports_files_have_marks_and_ticks_where_matplotlibs_axes_put_them(shape):
    curve = Curve([1, 2, 4, 9], [0.1, 0.5, -1, 0], [-1, 0, -2, -1], [1, 1, 0, 2])
    plots = {"curves": CurvePlot({"age": curve}, Measure.named("log-odds-ratio"))}
    plot = plots.get(shape) or forest_of(meta_analysis())
    flat, axes = drawn(plot), axes_of(plot)
    with house_style():
        flatten(flat.panels[0], flat)
    for line in axes.lines:
        [same] = marks(flat.figure, line.get_label())
        places = (each.get_transform().transform(each.get_xydata()) for each in (line, same))
        np.testing.assert_allclose(*places, atol=1e-6)
    written = {(each.text, each.align): flat.pixels.transform(each[:2]) for each in flat.lettering}
    for label in filter(Text.get_text, axes.get_xticklabels()):
        [x, _] = axes.get_xaxis_transform().transform(label.get_position())
        assert written[label.get_text(), "center"][0] == pytest.approx(x)
    for label in axes.get_yticklabels():
        [_, y] = axes.get_yaxis_transform().transform(label.get_position())
        assert written[label.get_text(), "right"][1] == pytest.approx(y, abs=5)


def test_marks_stand_level_with_their_rows():
    results = results_of(meta_analysis())
    figure = results.figure(next(name for name in results.figures() if "forest" in name))
    figure.set_size_inches(9, 7)
    [axes] = figure.axes
    heights = axes.transData.transform(marks(axes, "square")[0].get_offsets())[:, 1]
    labels = [text.get_window_extent() for text in figure.texts if text.get_text() in AGREEING]
    assert [(box.y0 + box.y1) / 2 for box in labels] == pytest.approx(heights, abs=5)


def test_a_figure_is_handed_over_under_its_files_name(tmp_path):
    results = results_of(meta_analysis())
    results.save(tmp_path)
    assert results.figures() == sorted(path.stem for path in tmp_path.glob("figures/*.svg"))
    name = results.figures()[1]
    for caption in True, False:
        figure = results.figure(name, caption=caption)
        assert isinstance(figure, matplotlib.figure.Figure)
        assert figure.axes[0].get_xlabel() == "Odds ratio (log scale)"
        texts = [text.get_text() for text in figure.texts]
        assert ("Overall effect: forest plot" in texts) == caption
        figure.savefig(io.BytesIO(), format="png")
    with pytest.raises(trialweave.InputError, match=name):
        results.figure(name[:-1])


def test_the_users_own_matplotlib_settings_neither_count_nor_change(tmp_path):
    results = results_of(meta_analysis())
    results.report(tmp_path / "plain.html")
    with matplotlib.rc_context({"text.usetex": True, "axes.grid": True, "font.size": 30}):
        before = matplotlib.rcParams.copy()
        results.report(tmp_path / "styled.html")
        assert matplotlib.rcParams.copy() == before
    assert (tmp_path / "plain.html").read_bytes() == (tmp_path / "styled.html").read_bytes()


def test_only_drawing_imports_matplotlib_and_nothing_imports_pyplot(tmp_path):
    results_of(meta_analysis()).save(tmp_path)
    program = """
import sys, trialweave
results = trialweave.Results.load(sys.argv[1])
results.summary(), results.figures()
assert "matplotlib" not in sys.modules
results.save(sys.argv[1])
assert "matplotlib" in sys.modules and "matplotlib.pyplot" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)


@pytest.mark.parametrize(
    ("count", "summaries"),
    [(1, []), (2, ["hollow diamond"]), (4, ["hollow diamond", "band"]), (79, ["band"])],
)
def test_summaries_are_drawn_where_the_result_has_them(count, summaries):
    forest = forest_of(meta_analysis({f"t{i}": (0.1 * (i % 5), 0.2) for i in range(count)}))
    pieces = forest.pieces()
    shapes = [row.marks[0].shape for piece in pieces for row in piece.rows]
    assert shapes == ["square"] * count + ["diamond", *summaries]
    assert max(drawn(piece).height for piece in pieces) < 1000  # which a page of A4 holds


def test_a_wild_trial_is_clipped_with_arrows_and_leaves_the_others_legible():
    axes = axes_of(forest_of(meta_analysis(AGREEING | {"wild": (20, 5000)})))
    assert [each.get_marker() for each in marks(axes, "arrow")] == ["<", ">"]
    assert len(marks(axes, "square")[0].get_offsets()) == len(AGREEING)
    first, *_, wild = np.diff(np.log(intervals(axes)))
    assert first > wild / 5


def test_a_trial_without_the_term_is_shown_but_not_counted():
    trials = {**meta_analysis().trials, "e": TrialResult(n=77)}
    rows = rows_of(results_of(meta_analysis(trials=trials, n=477)), "forest plot")
    assert rows[4] == "e 77 no estimate"
    assert rows[5].startswith("Pooled 400 ")


def test_a_tree_names_each_shared_branch_once():
    paths = [["a"], ["b", "c", "d"], ["b", "c", "e"], ["b", "f", "g"]]
    plot = tree_plot([(path, Estimate.of(1, 1)) for path in paths], Measure("effect"))
    rows = [" " * row.depth + row.label + "*" * len(row.marks) for row in plot.rows]
    assert rows == ["Everyone", " a*", " b", "  c", "   d*", "   e*", "  f and g*"]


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
@pytest.mark.parametrize("width", [0, 1e-17, 1e-4, 0.03, 0.4, 1.3, 1.6, 3, 6, 12, 40, 5000])
@pytest.mark.parametrize("share_below", [0, 0.5, 1])
def test_every_axis_has_a_few_distinct_ticks_in_order(measure, width, share_below, caplog):
    ends = [-share_below * width, (1 - share_below) * width]
    places, labels = zip(*Axis.covering(ends, Measure.named(measure)).ticks, strict=True)
    assert 2 <= len(set(labels)) == len(labels) <= 7
    assert all(left < right for left, right in pairwise(places))
    assert not caplog.records
