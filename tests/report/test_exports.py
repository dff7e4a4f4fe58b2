import csv
import math
import re
from itertools import product
from xml.etree import ElementTree

import pandas as pd
import pypdfium2
import pytest

from report.examples import LABELS, meta_analysis, results_of
from trialweave.report.contents import Contents
from trialweave.report.exports import write_all
from trialweave.report.plates import Plates


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def pdf_text(path):
    [page] = pypdfium2.PdfDocument(path)
    return page.get_textpage().get_text_range()


def test_a_figure_is_complete_as_svg_and_pdf_and_its_numbers_unrounded(tmp_path):
    result = meta_analysis()
    write_all(results_of(result), tmp_path)
    [svg] = tmp_path.glob("figures/*-only-overall-effect-forest-plot.svg")
    drawn = " ".join(ElementTree.parse(svg).getroot().itertext())
    for text in drawn, pdf_text(svg.with_suffix(".pdf")):
        for words in (
            "Overall effect",
            "The outcome is y",
            "Odds ratio (log scale)",
            "1.65 (1.36 to 2.01)",
            "I² = 0%",
            "an arrow marks one that runs off the axis",
        ):
            assert words in text
    table = pd.read_csv(tmp_path / "tables" / f"{svg.stem}.csv", index_col=0)
    pooled = result.estimates["overall"]
    expected = [400, *map(math.exp, (pooled.estimate, pooled.lower, pooled.upper))]
    assert list(table.loc["Pooled"])[:4] == pytest.approx(expected, rel=1e-12)


def test_every_file_carries_the_notes_that_the_page_gives_it(tmp_path):
    result = meta_analysis(sites_left_out={"e": "too small"}, warnings=["Odd."])
    results = results_of(result, title="A made-up trial", policies={"a": "open"})
    write_all(results, tmp_path)
    for plate in Plates(Contents(results)).by_label.values():
        part = plate.exhibit.part
        table = pd.read_csv(tmp_path / "tables" / f"{plate.name}.csv")
        texts = [table.Notes[0]]
        assert table.Notes[1:].isna().all()
        if plate.exhibit.kind == "Figure":
            svg = tmp_path / "figures" / f"{plate.name}.svg"
            texts += [" ".join(ElementTree.parse(svg).getroot().itertext())]
            texts += [pdf_text(svg.with_suffix(".pdf"))]
        expected = [part.title, part.caption, "A made-up trial", "for public data only"]
        if plate.exhibit.analysis:
            expected += ["Left out (too small): e.", "1 warning", "The outcome is y"]
        for text, words in product(texts, expected):
            assert words in " ".join(text.split())


def test_a_rebuild_leaves_nothing_stale_and_spares_the_users_own_files(tmp_path, run):
    fresh, reused = tmp_path / "fresh", tmp_path / "reused"
    (reused / "figures").mkdir(parents=True)
    (reused / "figures" / "figure-01-mine.pdf").write_bytes(b"mine")
    fresh.mkdir()
    write_all(run, reused)
    for folder in fresh, reused:
        write_all(results_of(meta_analysis()), folder)
    assert files_in(reused) == files_in(fresh) | {"figures/figure-01-mine.pdf": b"mine"}


def test_labels_stay_text_in_every_file(tmp_path, hostile):
    script, formula, markup, _, _ = LABELS
    assert not hostile.failed
    write_all(hostile, tmp_path)
    for name in files_in(tmp_path).keys() - {"report.html", ".exports"}:
        assert re.fullmatch(r"(figures|tables)/[a-z0-9-]{1,70}\.(svg|pdf|csv)", name)
    elements = [e for p in tmp_path.glob("figures/*.svg") for e in ElementTree.parse(p).iter()]
    shapes = {"svg", "title", "defs", "style", "clipPath", "g", "text", "path", "rect", "use"}
    assert {each.tag.partition("}")[2] for each in elements} <= shapes
    assert any(script in (each.text or "") for each in elements)
    printed = " ".join(map(pdf_text, tmp_path.glob("figures/*.pdf")))
    for label in formula, markup, "<i>x", "Москва Αθήνα":
        assert label in printed
    texts = [path.read_text(encoding="utf-8-sig") for path in tmp_path.glob("tables/*.csv")]
    cells = {cell for text in texts for row in csv.reader(text.splitlines()) for cell in row}
    assert f"'{formula}" in cells
    assert not [cell for cell in cells if re.match(r"[=+@]|-(?![\d.e-]+$)", cell)]


@pytest.mark.filterwarnings("error")
def test_a_letter_that_no_font_has_is_drawn_without_complaint(tmp_path, caplog):
    write_all(results_of(meta_analysis({"北京\U000e0fff": (0.5, 0.1)})), tmp_path)
    [svg] = tmp_path.glob("figures/*forest*.svg")
    assert "北京" in svg.read_text(encoding="utf-8")
    assert not caplog.records


def test_characters_that_xml_forbids_do_not_stop_the_files(tmp_path):
    write_all(results_of(meta_analysis({"a\x00\x1b\uffff\nb": (0.5, 0.1)})), tmp_path)
    [pdf] = tmp_path.glob("figures/*forest*.pdf")
    assert r"a\x00\x1b" in pdf_text(pdf)
