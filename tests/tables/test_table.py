import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from trialweave_protocol.errors import InputError
from trialweave_site.cohort.joins import pairs
from trialweave_tables import Table, read_table


def column(*cells, dtype=object):
    return read_table(pd.DataFrame({"x": pd.Series(cells, dtype=dtype)}))


def join(left, right, on):
    own, others = pairs(left, right, on)
    return left.take(own).beside(right.take(others))


@pytest.mark.parametrize("dtype", [object, "float32", "Int64", "boolean", "category", "string"])
def test_the_type_of_a_column_does_not_matter(dtype):
    table = column(1, 0, None, dtype=dtype)
    assert_array_equal(table.numbers("x"), [1, 0, np.nan])
    for groups in [[[0], [1]], [["0"], ["1.0"]], [[False], [True]]]:
        assert table.classify("x", groups).tolist() == [1, 0, -1]


def test_a_value_matches_in_any_spelling(read):
    table = read("x;y\n1,0;0,5\n1;a\n TRUE ;a\nf;a\nNone;a\nNA;a\n;a\n9,0;a\nother;a\n")
    found = table.classify("x", [[1], ["F"], ["None"]], missing=[9])
    assert found.tolist() == [0, 0, 0, 1, 2, -1, -1, -1, -2]
    assert column(0.1, dtype="float32").classify("x", [[0.1]]).tolist() == [0]


def test_listing_na_or_blank_makes_it_a_value():
    assert column("NA", "", None, "N/A").classify("x", [["NA"], [""]]).tolist() == [0, 1, 1, -1]


def test_spelling_counts_where_listed_values_collide():
    assert column("aa", "Aa", "AA").classify("x", [["AA"], ["Aa"]]).tolist() == [-2, 1, 0]


def test_an_ambiguous_number_is_not_silently_unlisted(read):
    with pytest.raises(InputError, match="ambiguous"):
        read("dose;y\n1,000;a\n").classify("dose", [[1000]])


def test_messages_name_the_original_column_and_line(read):
    table = read("Title\nGENDER,n\nX,1\nF,2\nQ,3\n").take(np.array([False, True, True]))
    table = Table(table.name, [table.view("gender")._replace(name="sex")], 2)
    table = table.recode("sex", {"F": "female"})
    message = r"site\.csv, column 'GENDER', line 5: 'Q' is not a listed value .*\. Add it\.$"
    with pytest.raises(InputError, match=message):
        table.classify("sex", [["female"]], unlisted="Add it.")


def test_text_outside_the_taken_rows_or_listed_as_missing_is_no_fault():
    table = column("1", "unknown", "999.0", "<5").take(np.array([2, 1, 0]))
    assert_array_equal(table.numbers("x", missing=[999, "Unknown"]), [np.nan, np.nan, 1])


def test_infinity_and_dates_are_not_numbers():
    with pytest.raises(InputError, match="row 2: 'inf'"):
        column(1, np.inf, dtype=float).numbers("x")
    with pytest.raises(InputError, match="row 1: '2024-03-01'"):
        column("2024-03-01", dtype="datetime64[ns]").numbers("x")


def test_names_ignore_case_unless_two_collide(read):
    table = read("Age ,t,T,note,note\n1,2,3,a,b\n")
    assert [table.numbers(name)[0] for name in ["AGE", "t", "T"]] == [1, 2, 3]
    assert not table.has("ages")
    with pytest.raises(InputError, match=r"'ages': it is not collected there. Did you mean 'Age'"):
        table.require("ages")


def test_spaces_points_and_underscores_in_names_are_alike_unless_two_collide(read):
    table = read("Title\nBody Mass,a.b,A_b\n1,2,3\n", ["body_mass"])
    assert [table.numbers(name)[0] for name in ["body_mass", "a.b", "a_b"]] == [1, 2, 3]
    with pytest.raises(InputError, match="2 columns named 'a b'"):
        table.require("a b")


def test_labels_are_canonical_but_keep_the_digits_of_ids():
    table = column(7.0, "7.0", " a  b", None, "NA", "007", "1.10", "1E5", 2**60 + 1)
    expected = ["7", "7", "a b", "", "", "007", "1.10", "1E5", str(2**60 + 1)]
    assert table.labels("x").tolist() == expected


def test_recoding_is_simultaneous_and_leaves_the_rest():
    table = column(1, 2, 3, None, dtype=float)
    assert_array_equal(table.recode("x", {"1": 2, "2": 1}).numbers("x"), [2, 1, 3, np.nan])
    assert table.recode("x", {"": 0}).recode("x", {"3": ""}).labels("x").tolist() == [
        *"12",
        "",
        "0",
    ]
    assert_array_equal(table.numbers("x"), [1, 2, 3, np.nan])


def test_a_frame_keeps_its_named_index_and_ignores_later_changes():
    frame = pd.DataFrame({"x": [1.0, 2.0]}, index=pd.Index(["a", "b"], name="id"))
    table = read_table(frame)
    frame.loc["a", "x"] = 5
    assert table.to_frame().to_dict("list") == {"id": ["a", "b"], "x": [1, 2]}


def test_join_agrees_with_pandas():
    generator = np.random.default_rng(0)
    for _ in range(20):
        left, right = (
            pd.DataFrame({"id": generator.permutation(30)[:20], name: generator.normal(size=20)})
            for name in "xy"
        )
        padded = right.assign(id=right["id"].map("{:03}".format))
        joined = join(read_table(left), read_table(padded), "id")
        pd.testing.assert_frame_equal(joined.to_frame(), left.merge(right, on="id"))


def test_join_keeps_ids_apart_that_differ_only_in_spelling():
    right = read_table(pd.DataFrame({"x": ["1.10", "1.1"], "y": [10, 1]}))
    assert join(column("1.1", "1.10"), right, "x").numbers("y").tolist() == [1, 10]


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (["a", "a"], "row 2: 'a' is a duplicate of row 1"),
        (["a", ""], "not an id"),
        ("z", "in common"),
    ],
)
def test_join_needs_one_row_for_each_id(ids, message):
    for left, right in [(ids, "ab"), ("ab", ids)]:
        with pytest.raises(InputError, match=message):
            join(column(*left), column(*right), "x")
