import numpy as np
import pytest

from minidl.support.errors import ArgumentError, FileError
from tests.data.table import column, read

pytestmark = pytest.mark.filterwarnings("error")

DRAWS = np.random.default_rng(0)
COUNT = 200
AGES = DRAWS.integers(18, 90, COUNT)


@pytest.mark.parametrize(
    ("name", "cells", "role"),
    [
        ("education", ["11th", "HS-grad", "9th", "Bachelors"] * 50, "category"),
        ("class room", ["1", "2", "1A", "3"] * 50, "category"),
        ("children", ["0", "1", "2"] * 60 + ["3+"] * 5, "category"),
        ("term", ["6 months", "1 year", "2 years"] * 50, "category"),
        ("zip", DRAWS.integers(10_000, 10_030, COUNT), "category"),
        ("shop_id", [1, 2, 3] * 60, "category"),
        ("late", [""] * 100 + [1.5, 2.5], "number"),
        ("education-num", AGES, "number"),
        ("heat index", AGES, "number"),
        ("income", DRAWS.choice(10**6, COUNT, replace=False), "number"),
        ("hour", np.arange(COUNT) % 24, "number"),
        ("year", 1820 + np.arange(COUNT), "number"),
        ("paid", ["TRUE", "FALSE", ""] * 9, "boolean"),
        ("sex", ["F", "M"] * 9, "category"),
        ("seen", np.datetime64("2020-01-01") + np.arange(COUNT), "date"),
        ("Date Egg", 39_000 + AGES, "date"),
        ("subject", ["Biology", "History"] * 9, "category"),
        ("subject", [f"S{age}" for age in range(9)], "identifier"),
        ("sample_id", DRAWS.choice(10**6, COUNT, replace=False), "identifier"),
        ("PassengerId", range(9), "identifier"),
        ("Sample Number", [*range(1, 70), *range(1, 60), *range(1, 70)], "identifier"),
        ("x", DRAWS.permutation([*range(1000, 1100), *range(5000, 5100)]), "identifier"),
        ("x", np.cumsum(AGES), "identifier"),
        ("x", np.arange(COUNT) // 2, "identifier"),
        ("tag", [f"N{n}A" for n in range(COUNT)], "identifier"),
        ("note", [f"it was seen {n} times" for n in range(COUNT)], "unused"),
        ("region", ["Anvers"] * 9, "unused"),
        ("nothing", ["NA"] * 9, "unused"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_column_is_taken_for_what_it_holds(tmp_path, name, cells, role):
    assert column(tmp_path, cells, name)[0].role == role


def test_a_slip_among_numbers_is_a_gap_and_is_named(tmp_path):
    with pytest.warns(UserWarning, match="row 3, column 'x', has 'about 7', which is not a number"):
        found, values = column(tmp_path, [5, "about 7", *AGES])
    np.testing.assert_array_equal(values, [5, np.nan, *AGES])
    assert (found.role, found.detail) == ("number", "1 missing")


def test_many_amounts_in_two_units_are_refused(tmp_path):
    with pytest.raises(FileError, match="the units 'g', 'kg' in its column 'x'"):
        column(tmp_path, [f"{age} {'kg' if age % 2 else 'g'}" for age in AGES])


def test_whole_numbers_beside_grouped_ones_show_that_the_mark_is_for_thousands(tmp_path):
    assert column(tmp_path, [f"{age * 20:,}" for age in AGES])[1].tolist() == (AGES * 20).tolist()


def test_one_slip_of_the_decimal_mark_casts_no_doubt_on_the_rest(tmp_path):
    assert column(tmp_path, ["5,5", "64.125", *(AGES + 0.5)])[1][:2].tolist() == [5.5, 64.125]


def test_a_quantity_that_grows_from_row_to_row_is_no_identifier(tmp_path):
    rows = (f"{1900 + n},{count},{'ab'[n % 2]}\n" for n, count in enumerate(np.cumsum(AGES)))
    assert [each.role for each in read(tmp_path, "year,cars,label\n" + "".join(rows)).columns[:2]] == ["number"] * 2


def test_two_letters_keep_their_case(tmp_path):
    assert column(tmp_path, ["AA", "Aa", "aa", "Aa"])[1].tolist() == [0, 1, 2, 1]


def test_one_row_is_read_in_the_spelling_of_the_training_file(tmp_path):
    columns = read(tmp_path, "mass;laid;label\n1,5 kg;30/01/1970;a\n2 kg;02/01/1970;b\n").columns
    rows = "mass;laid\n1.200;01/02/1970\n5 g;25570\n"
    samples = read(tmp_path, rows, columns=columns, labelled=False).training
    np.testing.assert_array_equal(samples.inputs, [[1200, 31], [np.nan, 1]])
    assert samples.records.remarks == {1: "mass: '5 g' is not clearly a number in kg"}


def test_an_identifier_that_repeats_suggests_groups_and_a_group_is_no_feature(tmp_path):
    text = "patient_id,x,y,label\n" + "".join(
        f"{'pP'[n % 2]}{n // 6},{age},1,{'ab'[n % 2]}\n" for n, age in enumerate(AGES)
    )
    with pytest.warns(UserWarning, match="--group patient_id"):
        assert read(tmp_path, text).training.name(1) == "row 3 (patient_id P0)"
    found = read(tmp_path, text, group="Patient ID", ignore=("Y",))
    assert [each.role for each in found.columns] == ["group", "number", "ignored", "label"]
    assert found.training.groups[:7].tolist() == ["p0"] * 6 + ["p1"]
    with pytest.raises(FileError, match=r"no column called 'z'.*--ignore"):
        read(tmp_path, text, ignore=("x,z",))
    with pytest.raises(ArgumentError, match="is the label"):
        read(tmp_path, text, group="label", label="label")


def test_patients_who_are_listed_again_for_each_visit_suggest_groups_but_a_count_that_restarts_does_not(tmp_path):
    cells = [n % 50 + 1 for n in range(COUNT)]
    with pytest.warns(UserWarning, match="only 50 values of 'patient_id'"):
        column(tmp_path, cells, "patient_id")
    assert column(tmp_path, cells, "sample_no")[0].role == "identifier"


def test_eight_digits_are_a_date_only_under_such_a_name(tmp_path):
    cells = ["20071111", "20071126", "20080102"]
    found, values = column(tmp_path, cells, "order date")
    assert (found.role, values.tolist()) == ("date", [13828, 13843, 13880])
    assert [column(tmp_path, cells, name)[0].role for name in ("x", "code")] == ["number", "category"]


@pytest.mark.parametrize(
    ("spelling", "kind"), [("{}. März 2024", "date"), ("2024-01-{:02} 09:30 EST", "date"), ("{}.5mph", "number")]
)
def test_a_column_in_a_spelling_that_is_not_read_is_named(tmp_path, spelling, kind):
    with pytest.warns(UserWarning, match=f"row 2, column 'x', .* cannot be read as a {kind}"):
        column(tmp_path, [spelling.format(day) for day in range(1, 30)])


def test_a_measure_that_the_rows_are_sorted_by_is_no_counter(tmp_path):
    assert column(tmp_path, range(500, 2500, 40), "Floor area")[0].role == "number"


def test_a_counter_is_a_feature_if_there_is_no_other(tmp_path):
    found = read(tmp_path, "id,x,target\n" + "".join(f"{n},{n},{n**2 / 8}\n" for n in range(30)))
    assert [each.role for each in found.columns] == ["identifier", "number", "label"]
    assert found.training.inputs.tolist() == [[n] for n in range(30)]
