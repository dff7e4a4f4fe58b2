import csv
import io
import random
from unittest.mock import patch

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from trialweave_protocol.errors import InputError
from trialweave_tables import read_table

CLEAN = "town,age,change\nZürich,61,-1.5\nLeeds,,1234.25\nMálaga,47,0\n"
HEADER, *ROWS = CLEAN.splitlines(keepends=True)
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
SAVED = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "decimal commas": GERMAN,
    "thousands points": GERMAN.replace("1234", "1.234"),
    "thousands spaces": GERMAN.replace("1234", "1\u202f234"),
    "thousands commas": CLEAN.replace("1234.25", '"1,234.25"'),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "windows-1252": CLEAN.encode("cp1252"),
    "windows line ends": CLEAN.replace("\n", "\r\n"),
    "mac line ends": CLEAN.replace("\n", "\r"),
    "the end of a dos file": CLEAN + "\x1a",
    "no last line end": CLEAN.rstrip(),
    "declared separator": "sep=:\n" + CLEAN.replace(",", ":"),
    "titles": "Trial one; final\nExported,2024\n\n" + CLEAN,
    "padded title": "Age,,\n,,\n" + CLEAN,
    "empty rows": "\n" + CLEAN.replace("\n", "\n,,\n \n"),
    "empty columns": "".join("," + row.replace(",", ",,") for row in [HEADER, *ROWS]),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separators on the data": HEADER + "".join(ROWS).replace("\n", ",\n"),
    "trailing separator on the header": CLEAN.replace("\n", ",\n", 1),
    "trailing separators on some rows": CLEAN.replace("\n", ",,\n", 3),
    "quoted": '"' + CLEAN.rstrip().replace(",", '", "').replace("\n", '"\n"') + '"',
    "stray spaces": CLEAN.replace(",", " ,\u00a0"),
    "capitals": CLEAN.upper(),
    "unicode minus": CLEAN.replace("-", "−"),
    "full-width minus": CLEAN.replace("-", "－"),
    "decomposed accents": CLEAN.replace("ü", "u\u0308"),
    "wrapped heading": CLEAN.replace("town", '"town\n"'),
    "note below": CLEAN + "\nConfidential\n",
    "padded notes": CLEAN + "Source: the registry,,\n* Age at entry,,\n",
    "note with separators": CLEAN + "Note: ages, towns, and changes, as of May\n",
    "stamp below": CLEAN + "Exported 2024-03-01\n",
    "spreadsheet's null": CLEAN.replace(",,", ",#NULL!,"),
    "row count": CLEAN + "\n(3 rows affected)\n",
    "totals": CLEAN + "Total,108,1232.75\n\nExported by the trial office\n",
    "repeated header": HEADER + ROWS[0] + "\ufeff" + HEADER + "".join(ROWS[1:]),
}


@pytest.mark.parametrize("expected", [(), ("age", "change", "absent")])
@pytest.mark.parametrize("form", SAVED)
def test_every_way_of_saving_gives_the_clean_result(read, form, expected):
    table = read(SAVED[form], expected)
    assert [name.lower() for name in table.columns] == ["town", "age", "change"]
    assert_array_equal(table.numbers("age"), [61, np.nan, 47])
    assert_array_equal(table.numbers("change"), [-1.5, 1234.25, 0])
    assert_array_equal(table.classify("town", [["Leeds"], ["Málaga"], ["Zürich"]]), [2, 0, 1])


@pytest.mark.parametrize(
    ("content", "numbers"),
    [
        ("x,y\n1.234,a\n", [1.234]),
        ('x,y\n"1,234",0.5\n', [1234]),
        ("x;y\n1,234;0,5\n", [1.234]),
        ("x;y\n1.234;0,5\n", [1234]),
        ("x;y\n1.234;0.5\n", [1.234]),
        ("x;y\n1,234;a\n0,234;b\n", [1.234, 0.234]),
        ("x;y\n1.234;a\n1.234.567;b\n", [1234, 1234567]),
        ("x,y\n1.234,01.02.2024\n", [1.234]),
        ("x;y\n12,34,567;a\n1'000;b\n", [1234567, 1000]),
        ("x;y\n27,125;a\n", [27.125]),
        ('x,y\n"1,234",a\n950,b\n"12,000",c\n', [1234, 950, 12000]),
        ("x\ty\n1.234\ta\n950\tb\n12.500\tc\n", [1234, 950, 12500]),
        ("x,y\n1.230,a\n0,b\n12.500,c\n", [1.23, 0, 12.5]),
        ("x\n1,5\n2,5\n", [1.5, 2.5]),
        ("x,y\n1E-3,a\n+.5,b\nTRUE,c\n", [0.001, 0.5, 1]),
    ],
)
def test_the_decimal_mark_comes_from_the_column_and_then_the_file(read, content, numbers):
    assert read(content).numbers("x").tolist() == numbers


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('x,y\n5,a\n"1,234",b\n', "line 3: '1,234' is ambiguous"),
        ("x;y\n1.234;a\n", "line 2: '1.234' is ambiguous"),
        ("x;y\n1,5;a\n2.5;a\n1.234;a\n", "line 4: '1.234' is ambiguous"),
        ('Title\n\nx,y\n1,"two\nlines"\n<5,b\n', "column 'x', line 6: '<5' is not a finite"),
        ("x,y\n1e999,a\n", "'1e999' is not a finite"),
        ("x,y\n-inf,a\n", "'-inf' is not a finite"),
        ("x,y\n1_2,a\n", "'1_2' is not a finite"),
        ("x,y\n1 2,a\n", "'1 2' is not a finite"),
        ("x,y,z\n1,2,3\n4,5", "line 3: the row has 2 cells but the header has 3"),
        ("x,y\n1,2\n3,4,5\n6,7\n", "line 3: the row has 3 cells"),
        ("x,y\n1,\n3,5,\n6,7\n", "line 3: the row has 3 cells"),
        ('x,y\n1,"a\n2,b\n', "line 2: a quotation mark is never closed"),
        ('x,y\n1,"a\n2,b\n3,"c\n', "line 2: a quotation mark is never closed"),
        ("y,x\na,1\nb,2\nTotal,4\n", "line 4: 'Total' looks like a row of totals"),
        ("x,x\n1,2\n", "2 columns named 'x'"),
        ("", "is empty"),
        ("\n,,\n", "is empty"),
        ("x,y\n", "is empty"),
        (bytes(range(256)), "not readable text"),
        (b"x,y\n1,\0\n", "not readable text"),
        ("x,y\n1,2\nnote\n3,4\n", "line 3: the row has 1 cell"),
        ("x,y\n1,2\n3", "line 3: the row has 1 cell"),
        ("y,x\n1,2\nab", "line 3: the row has 1 cell"),
        ('x,y\n1,2\n3,"a', "line 3: a quotation mark is never closed"),
        ("x,y\n1,a,2\n2,b,3\n", "line 2: the row has 3 cells"),
        pytest.param("x," * 20_001 + "\n1", "limit of 20,000 columns", id="columns"),
        pytest.param("x" * 5_000_001, "line 1: the line is over the limit", id="line"),
    ],
)
def test_faults_are_named(read, content, message):
    with pytest.raises(InputError, match=rf"site\.csv.*{message}"):
        read(content, ["x", "y"]).numbers("x")


def test_a_missing_file_and_a_folder_are_named(tmp_path):
    with pytest.raises(InputError, match="does not exist"):
        read_table(tmp_path / "absent.csv")
    with pytest.raises(InputError, match="is not a file"):
        read_table(tmp_path)


def test_data_is_not_taken_for_a_header_or_for_totals(read):
    table = read("knee,arm,age\ntotal,treatment,50\npart,control,60\ntotal,,70\n", ["treatment"])
    assert table.numbers("age").tolist() == [50, 60, 70]


@pytest.mark.parametrize(
    "rows",
    [
        "Smith et al 2004,1,2\nJones et al 2010,,\n",
        "F,1,2\nM,3,4\n\nF,,\n",
        "(none),1,2\n(other),,\n",
        "a,1,2\n\n7,,\n",
    ],
)
def test_a_last_row_with_one_cell_is_not_taken_for_a_note(read, rows):
    assert np.isnan(read("name,x,y\n" + rows).numbers("x")[-1])


def test_the_row_numbers_of_r_have_no_heading(read):
    assert read('"x"\t"y"\n"1"\t5\t7\n"2"\t6\t8\n', ["x"]).numbers("x").tolist() == [5, 6]
    assert read("id;x\n1;5;\n2;6;\n", ["x"]).numbers("x").tolist() == [5, 6]


def test_accents_far_down_a_file_decide_its_encoding(read):
    for encoding in ["utf-8", "cp1252"]:
        content = "town,n\n" + "Leeds,1\n" * 5000 + "Besançon €,2\n"
        assert read(content.encode(encoding)).labels("town")[-1] == "Besançon €"


@pytest.mark.parametrize("cell", ["東京" * 9, ' "Leeds"', ' "Leeds,"'])
def test_what_first_shows_below_the_sampled_top_is_read_alike(read, monkeypatch, cell):
    for size in range(40, 46):
        monkeypatch.setattr("trialweave_tables.lines.BLOCK_BYTES", size)
        table = read("n,town\n" + "1,York\n" * 200 + f"2,{cell}\n" + "3,York\n" * 50)
        assert table.labels("town")[200] == cell.strip(' "')


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252"])
@pytest.mark.parametrize(("end", "last"), [("\n", ""), ("\r\n", "\n"), ("\r", "\n\n")])
def test_a_clean_file_is_not_taken_apart_row_by_row(tmp_path, encoding, end, last):
    rows = ["Title", "town,x", *["Zürich,1.5", ",1.5", '"said ""no""",NA'] * 2000, "Bern,0"]
    (path := tmp_path / "site.csv").write_text("\n".join(rows) + last, encoding, newline=end)
    with patch("trialweave_tables.layout.data_rows", side_effect=AssertionError):
        table = read_table(path, ["x"], numbers=["x"])
    assert np.nansum(table.numbers("x")) == 6000
    assert table.labels("town")[-4:].tolist() == ["Zürich", "", 'said "no"', "Bern"]


@pytest.mark.parametrize("footer", ["", "Source: the trial office\n"])
def test_only_what_can_be_no_code_loses_its_spelling(tmp_path, footer):
    rows = "".join(f"{n}.10,{1 / n:.9f},{n}.50\n" for n in range(1, 2000))
    (path := tmp_path / "site.csv").write_text("dx,score,age\n" + rows + footer)
    table = read_table(path, numbers=["age"], undecided=["dx", "score"])
    assert table.to_frame().iloc[249].tolist() == ["250.10", 0.004, 250.5]


@pytest.mark.parametrize(("separator", "mark"), [(",", "."), (";", ",")])
def test_numbers_round_trip_exactly_across_blocks(read, separator, mark):
    generator = np.random.default_rng(0)
    numbers = generator.normal(size=3000) * 10.0 ** generator.integers(-300, 300, 3000)
    rows = [repr(number).replace(".", mark) + separator + "a" * 900 for number in numbers.tolist()]
    table = read("\n".join([f"x{separator}note", *rows]))
    assert_array_equal(table.numbers("x"), numbers)
    assert_array_equal(table.numbers("x", missing=[999]), numbers)


@pytest.mark.parametrize("only", [False, True])
def test_where_blocks_end_does_not_matter(tmp_path, monkeypatch, only):
    generator = random.Random(0)
    notes = ["plain"] * 30 + [
        '"a, b"',
        '"two\nlines"',
        '"three\n\n""lines"""',
        ' "a, b"',
        "Málaga €",
        '5" tall',
    ]
    fillers = [""] * 30 + ["\n", ",,\n", " , ,\n", "ID, note,x\n"]
    for _ in range(40):
        text, lines = "Title\nid,note,x\n", []
        for row in range(100):
            text += generator.choice(fillers)
            lines.append(text.count("\n") + 1)
            text += f"p{row},{generator.choice(notes)},{row}.5\n"
        encoding = generator.choice(["utf-8", "utf-16", "cp1252"])
        end = generator.choice(["\n", "\r\n", "\r"])
        (tmp_path / "site.csv").write_text(text + "\nSource: made up\n", encoding, newline=end)
        monkeypatch.setattr("trialweave_tables.lines.BLOCK_BYTES", 4 * generator.randint(25, 60))
        monkeypatch.setattr("trialweave_tables.delimited.SAMPLED_ROWS", 50)
        monkeypatch.setattr("trialweave_tables.delimited._BATCH_CELLS", generator.randrange(60))
        table = read_table(tmp_path / "site.csv", ["x"], only=only, numbers=["x"] * only)
        assert table.columns == (("id", "x") if only else ("id", "note", "x"))
        assert_array_equal(table.numbers("x"), np.arange(100) + 0.5)
        row = generator.randrange(100)
        with pytest.raises(InputError, match=f"line {lines[row]}: 'p{row}'"):
            table.take(np.array([row])).numbers("id")


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_sparing_the_text_of_numbers_changes_nothing(tmp_path, monkeypatch, separator):
    monkeypatch.setattr("trialweave_tables.lines.BLOCK_BYTES", 300)
    monkeypatch.setattr("trialweave_tables.delimited.SAMPLED_ROWS", 100)
    generator, path = random.Random(0), tmp_path / "site.csv"
    usual = [["1.5", "-2", "1.234"], ["1,5", "7", "1,234"], ["3", "999"], ["1.234", "8"]]
    odd = ["", "NA", ".", "nan", "inf", " 4 ", "<5", "1e3", "1.234.567", "999.0", "0x10", "+1"]

    def outcome(numbers):
        try:
            return str(read_table(path, ["x"], numbers=numbers).numbers("x", [999]).tolist())
        except InputError as error:
            return str(error)

    for _ in range(30):
        cells = generator.choices(generator.choice(usual), k=150)
        cells[generator.randrange(150)] = generator.choice(odd)
        with path.open("w", newline="") as stream:
            csv.writer(stream, delimiter=separator).writerows([("n", "x"), *enumerate(cells)])
        assert outcome(["x"]) == outcome([])


def test_a_column_that_was_not_read_is_still_suggested(tmp_path):
    (tmp_path / "site.csv").write_text("arm,weight,age\n1,2,3\n,70,\n")
    table = read_table(tmp_path / "site.csv", ["age", "wieght"], only=True)
    assert (table.columns, len(table)) == (("arm", "age"), 2)
    with pytest.raises(InputError, match="Did you mean 'weight'"):
        table.require("wieght")


def test_any_cells_that_a_csv_writer_saves_come_back(read):
    generator = random.Random(0)
    for _ in range(200):
        names = [f"c{index}" for index in range(generator.randint(2, 5))]
        rows = [
            [
                "a" + "".join(generator.choices('é1 ,;\t|"\n.', k=generator.randint(0, 5)))
                for _ in names
            ]
            for _ in range(generator.randint(1, 6))
        ]
        stream = io.StringIO()
        csv.writer(stream, delimiter=generator.choice(",;\t|")).writerows([names, *rows])
        assert read(stream.getvalue(), names).to_frame().to_numpy().tolist() == rows


def test_damage_gives_an_input_error_and_never_a_crash(read):
    generator = random.Random(0)
    refused = 0
    for _ in range(500):
        content = bytearray(CLEAN.encode())
        for _ in range(generator.randint(1, 6)):
            start = generator.randrange(len(content) + 1)
            content[start : start + generator.randint(0, 9)] = generator.choices(
                b',;"\n\r .\xff\x1c'
            )
        try:
            table = read(bytes(content), ["age"])
            table.to_frame()
            table.numbers("age")
        except InputError:
            refused += 1
    assert 0 < refused < 500


@pytest.mark.parametrize(
    ("encoding", "town"),
    [
        ("mac_roman", "Genève"),
        ("mac_roman", "Zürich"),
        ("cp850", "Zürich"),
        ("cp1250", "Łódź"),
        ("cp1251", "Москва"),
        ("shift_jis", "東京"),
    ],
)
def test_another_code_page_is_read_once_named_and_never_passes_a_filter_by(
    tmp_path, encoding, town
):
    path = tmp_path / "site.csv"
    path.write_bytes(f"town,age\n{town},61\nBern,47\n".encode(encoding))
    assert read_table(path, encoding=encoding).labels("town").tolist() == [town, "Bern"]
    with pytest.raises(InputError, match=r"UTF-8.*`encoding` under \[data\]"):
        read_table(path).classify("town", [["Bern", town]])


@pytest.mark.parametrize(
    ("ids", "last"),
    [
        ("P{}", "P10 (withdrew consent)"),
        ("P{}", "P10: moved abroad in May"),
        ("P{}", "\nP10"),
        ("01-00{}", "01-010 no longer at this address"),
        ("10{}", "110 (moved to another town)"),
        ("name{}", "Smith withdrew her consent"),
    ],
)
def test_a_last_person_with_a_remark_is_no_note(read, ids, last):
    above = "id,arm,x,y\n" + "".join(f"{ids.format(n)},1,2,3\n" for n in range(1, 10))
    assert len(read(f"{above}{last},,,\nSource: the trial office,,,\n")) == 10
    for note in "* P9 withdrew consent", "1 Measured at the first visit", "(9 rows affected)":
        assert len(read(f"{above}{note},,,\n")) == 9


@pytest.mark.parametrize(
    ("odd", "message"),
    [("7,a", "has 2 cells"), ("7,a,1,2", "has 4 cells"), ('7,"a,1', "never closed")],
)
def test_one_odd_row_deep_in_a_large_file_is_found(tmp_path, odd, message):
    rows = ["7,a,1.5"] * 3000
    rows[1500] = odd
    (tmp_path / "site.csv").write_text("\n".join(["x,word,y", *rows]))
    with pytest.raises(InputError, match=f"line 1502: .*{message}"):
        read_table(tmp_path / "site.csv", ["x"], only=True, numbers=["x"])


def test_codes_keep_their_spelling_below_any_number_of_words(tmp_path):
    (tmp_path / "site.csv").write_text("dx,n\n" + "V58,1\n" * 99 + "042,1\n" * 600_000)
    assert set(read_table(tmp_path / "site.csv").labels("dx")) == {"V58", "042"}


@pytest.mark.parametrize("numbers", [(), ["x"]])
@pytest.mark.parametrize("rows", [[], [1], [2, 3], [5, 1999, 0]])
def test_any_rows_of_a_large_file_can_be_taken_and_changed_freely(tmp_path, numbers, rows):
    cells = "".join(f"{n};{n},5\n" if n != 1 else "1;\n" for n in range(2000))
    (path := tmp_path / "site.csv").write_text("n;x\n" + cells)
    table = read_table(path, numbers=numbers).take(np.array(rows, dtype=int))
    table.numbers("x")[:] = 0
    assert_array_equal(table.numbers("x"), [n + 0.5 if n != 1 else np.nan for n in rows])
