import datetime
import gzip
import itertools
import re
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
import xlsxwriter
from pyarrow import parquet

import minidl as md
from minidl.data import sources
from minidl.data.dataset import Reading, features
from minidl.data.table import files
from minidl.support.errors import FileError
from tests.data.files import write_pictures
from tests.data.table import column, read

pytestmark = pytest.mark.filterwarnings("error")

HEADER = "length,mass,laid,pen,ringed,label\n"
ROWS = "5.1,3800,2007-11-11,1A,TRUE,rose\n4.9,-3.25,2007-11-26,2,FALSE,rosé\n6.125,NA,2008-01-02,1A,TRUE,rose\n"
CLEAN = HEADER + ROWS
VALUES = np.float32([[5.1, 3800, 13828, 0, 1], [4.9, -3.25, 13843, 1, 0], [6.125, np.nan, 13880, 0, 1]])


def dated(*dates):
    return CLEAN.replace("2007-11-11", dates[0]).replace("2007-11-26", dates[1]).replace("2008-01-02", dates[2])


SAVED = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "Windows-1252": CLEAN.encode("cp1252"),
    "UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ",").replace("3800", "3.800"),
    "spaces": CLEAN.replace(",", "  "),
    "bars": CLEAN.replace(",", "|"),
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "title": 'Flowers, by label; 2024,,\n"open\n,,\n' + CLEAN,
    "title with a label's name": "Species,,\nClass,Biology,\n" + CLEAN,
    "an instrument's settings": "Gain,4\n" * 70 + CLEAN,
    "two rows of names": "size,,,,,what\n" + CLEAN,
    "units": HEADER + "mm,(g),,,,\n" + ROWS,
    "summaries": CLEAN + ",,,,,\n5.4,1898,,,,Mean\n0.7,#DIV/0!,,,,SD\n3,2,,,,n\nSource: our garden,,,,,\n",
    "total in a column of numbers": CLEAN + "Total:,3796.75\n",
    "note": CLEAN + "\nExported by our lab\n",
    "header repeated": CLEAN.replace("6.125", HEADER + "6.125"),
    "files joined": CLEAN.replace("6.125", '\ufeff"Length"' + HEADER[6:].upper() + "6.125"),
    "blank rows": CLEAN.replace("\n", "\n\n,,\n \n"),
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "quotes and spaces": "".join(" , ".join(f'"{c} "' for c in line.split(",")) + "\n" for line in CLEAN.splitlines()),
    "letter case": CLEAN.replace("label", "Class").replace("1A,TRUE,rose", "1a,yes,ROSE", 1),
    "invisible characters": CLEAN.replace("rose\n", "rose\u200b\xa0\n", 1),
    "decomposed accent": CLEAN.replace("é", "e\u0301"),
    "thousands": CLEAN.replace("3800", '"3,800.0"'),
    "thousands with no decimals": CLEAN.replace("3800", '"3,800"'),
    "thousands by spaces": CLEAN.replace("3800", "3\u202f800"),
    "currency": CLEAN.replace("3800", '"$3,800"').replace("-3.25", "($3.25)"),
    "units in cells": CLEAN.replace("3800", "3800 g").replace("-3.25", "-3.25g"),
    "typographic minus": CLEAN.replace("-3.", "−3."),
    "trailing minus": CLEAN.replace("-3.25", "3.25-"),
    "inches": CLEAN.replace("5.1", '5.1"').replace("4.9", '4.9"'),
    "exponent": CLEAN.replace("3800", "3.8E+03"),
    **{f"gap as {gap}": CLEAN.replace("NA", gap) for gap in ("", "#DIV/0!", "n/a", "?", "-", "NaN", "inf")},
    "dates with dots": dated("11.11.2007", "26.11.2007", "2.1.2008"),
    "day first": dated("11/11/2007", "26/11/2007", "02/01/08"),
    "month first": dated("11/11/2007", "11/26/2007", "1/2/2008"),
    "named months": dated("11 Nov 2007", '"November 26, 2007"', "02-JAN-08"),
    "dates with other marks": dated("2007年11月11日", "2007. 11. 26.", '"2008:01:02 00:00:00,000"'),
    "dates in words": dated("2007-Nov-11", "Mon Nov 26 00:00:00 2007", "2 January 2008 at 12:00 a.m."),
    "dates with spaces": dated("11 11 2007", "26 11 2007", "02 01 2008"),
    "times": dated("2007/11/11 00:00", "2007-11-26T05:30:00+05:30", "2008-01-02 12:00 AM"),
}  # fmt: skip


def assert_clean(found):
    np.testing.assert_array_equal(found.training.inputs, VALUES, strict=True)
    assert (found.training.labels.tolist(), found.training.class_names) == ([0, 1, 0], ("rose", "rosé"))
    assert features(found.columns) == ("length", "mass", "laid", "pen", "ringed")
    assert [column.role for column in found.columns] == ["number", "number", "date", "category", "boolean", "label"]


@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_people_save_it_reads_as_the_clean_one(tmp_path, form):
    found = read(tmp_path, SAVED[form])
    assert_clean(found)
    np.testing.assert_array_equal(found.training.digests, read(tmp_path, CLEAN).training.digests)


@pytest.mark.parametrize("name", ["✓", "€5", "°°", "№ 猫"])
def test_text_that_looks_like_noise_keeps_its_characters(tmp_path, name):
    text = f"{name},label\n" + f"1,{name}\n2,b\n" * 400
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252"):
        if text.encode(encoding, "ignore").decode(encoding) == text:
            found = read(tmp_path, text.encode(encoding))
            assert (found.columns[0].name, set(found.training.class_names)) == (name, {name, "b"})


def test_what_is_said_of_a_file_in_a_legacy_encoding_names_the_one_assumed(tmp_path):
    assumed = "a.csv (not UTF-8, so read as Windows-1252)"
    assert read(tmp_path, CLEAN.encode("cp1252")).origin.endswith(assumed)
    assert read(tmp_path, CLEAN).origin.endswith("a.csv")
    with pytest.raises(FileError, match=re.escape(f"{assumed} has no column called 'цена'")):
        read(tmp_path, "x,цена\n1,2\n".encode("cp1251"), label="цена")


def test_a_quoted_text_of_several_lines_is_one_cell_whatever_its_commas(tmp_path):
    assert len(read(tmp_path, 'x,note,label\n1,"so, so\nbut, still",a\n2,b,b\n').training) == 2


def test_numpys_mark_before_a_header_is_no_part_of_a_name(tmp_path):
    assert read(tmp_path, "# label,x\na,1\nb,2\n").training.class_names == ("a", "b")


@pytest.mark.parametrize("form", ["%d/%m/%y", "%d-%b-%y", "%b-%y"])
def test_a_year_of_two_digits_means_the_same_in_every_spelling(tmp_path, form):
    dates = [datetime.date(year, 1, 20 if "%d" in form else 1) for year in (1955, 1970, 2024)]
    found, values = column(tmp_path, [f"{date:{form}}" for date in dates])
    assert (found.role, values.tolist()) == ("date", [(date - datetime.date(1970, 1, 1)).days for date in dates])


def test_thirds_among_whole_numbers_are_no_thousands(tmp_path):
    thirds = [round(n / 3, 3) for n in range(3, 21)]
    np.testing.assert_array_equal(column(tmp_path, [f"{x:g}" for x in thirds])[1], np.float32(thirds))


def workbook(path, *rows):
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        for number, row in enumerate(rows):
            sheet.write_row(number, 0, row)
    return path


def test_a_stored_number_is_not_read_by_the_decimal_mark_of_any_text(tmp_path):
    reading = Reading(columns=read(tmp_path, "x;label\n1,5;a\n2,5;b\n").columns, labelled=False)
    for source in (workbook(tmp_path / "a.xlsx", ["x"], [1.125]), pa.table({"x": [1.125], "y": ["2,5"]})):
        assert sources.read(source, reading).training.inputs.tolist() == [[1.125]]


def test_small_numbers_in_a_frame_are_not_guessed_to_be_fractions_or_percentages(tmp_path):
    reading = Reading(columns=read(tmp_path, "x,label\n25%,a\n0.5%,b\n").columns, labelled=False)
    with pytest.raises(FileError, match=r"0\.5.*may be a fraction or a percentage"):
        sources.read(pa.table({"x": [0.5]}), reading)
    for values in (["0.5%", "25%"], [0.5, 25.0, 30.0]):
        assert sources.read(pa.table({"x": values}), reading).training.inputs[:2, 0].tolist() == [0.5, 25]


def test_percentages_mean_the_same_in_a_workbook_and_in_the_csv_file_saved_from_it(tmp_path):
    (tmp_path / "a.csv").write_text("x,label\n25%,a\n50%,b\n")
    both = [tmp_path / "a.csv", workbook(tmp_path / "a.xlsx", ["x", "label"], [0.25, "a"], [0.5, "b"])]
    for first, later in itertools.product(both, both):
        trained = sources.read(first)
        found = sources.read(later, Reading(columns=trained.columns, labelled=False))
        np.testing.assert_array_equal(found.training.inputs, trained.training.inputs)


def test_a_far_cell_that_has_only_a_format_does_not_count_against_the_limit(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_column("A1", ["x", 1, 2])
        sheet.write_column("B1", ["label", "a", "b"])
        sheet.write_blank("AMJ1048576", None, book.add_format({"bold": True}))
    assert len(sources.read(tmp_path / "a.xlsx").training) == 2


def test_one_very_long_row_adds_few_columns_and_loses_no_cell(tmp_path):
    columns = read(tmp_path, "x,label\n1,a\n2,b\n").columns
    cells = list(map(str, range(5000)))
    sheet = read(tmp_path, "x,y\n1,2\n" + ",".join(cells), columns=columns, labelled=False).training.records.sheet
    assert len(sheet.columns) < 100
    assert ",".join(column[1].as_py() for column in sheet.columns) == ",".join(cells)


def test_quotes_that_reopen_in_every_row_are_refused_before_they_take_quadratic_time(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MOST_LINES_READ_AGAIN", 1000)
    with pytest.raises(FileError, match=r"many rows.*quote that is not closed"):
        read(tmp_path, "x,y,label\n" + '5","a,b\n' * 500)


def test_rows_that_are_passed_over_are_named_and_the_rest_keep_a_spreadsheets_numbers(tmp_path):
    found = read(tmp_path, "Title\n\n" + SAVED["units"] + "5,,,,,Mean")
    assert found.notes == ("passed over: row 4, a row of units; row 8, a summary (Mean)",)
    assert found.training.name(0) == "row 5"


@pytest.mark.parametrize("last", ["7,average", "7,Max"])
def test_a_last_row_that_only_resembles_a_summary_is_a_sample(tmp_path, last):
    assert len(read(tmp_path, f"x,label\n1,average\n2,good\n{last}\n").training) == 3


TYPED = {
    "length": [5.1, 4.9, 6.125],
    "mass": [3800, -3.25, None],
    "laid": [datetime.date(2007, 11, 11), datetime.date(2007, 11, 26), datetime.date(2008, 1, 2)],
    "pen": ["1A", "2", "1A"],
    "ringed": [True, False, True],
    "label": ["rose", "rosé", "rose"],
}


def test_gzip_parquet_a_frame_and_a_workbook_read_as_the_clean_file(tmp_path):
    assert_clean(read(tmp_path, gzip.compress(CLEAN.encode()), "a.CSV.gz"))
    assert_clean(sources.read(pa.table(TYPED)))
    parquet.write_table(pa.table(TYPED), tmp_path / "a.parquet")
    assert_clean(sources.read(tmp_path / "a.parquet"))
    with xlsxwriter.Workbook(tmp_path / "a.xlsx", {"default_date_format": "d/m/yy"}) as book:
        book.add_worksheet("About").write_row(0, 0, ["Made", "by us"])
        sheet = book.add_worksheet("Data")
        sheet.write(0, 0, "Flowers")
        for n, (name, cells) in enumerate(TYPED.items()):
            sheet.write_column(2, n + 1, [name, *cells])
        sheet.write_formula(5, 2, "=1/0", value="#DIV/0!")
    assert_clean(found := sources.read(tmp_path / "a.xlsx"))
    assert (found.training.name(0), found.origin) == ("row 4", f"{tmp_path / 'a.xlsx'} (sheet 'Data')")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("3800", "3,800"), "row 2, has 7 cells, but the header has 6"),
        (CLEAN.replace("rosé", '"rosé'), "row 3, has a quote that is not closed"),
        (CLEAN.replace("1A", '"'), "row 2, has a quote that is not closed"),
        (CLEAN + HEADER.replace("length,mass", "mass,length") + ROWS, "row 5, is a header with other columns"),
        (CLEAN + HEADER.replace("mass,", "") + ROWS, "row 5, is a header with other columns"),
        ('"x,label"\n"1,a"\n', "Each row is a single cell"),
        (dated("20/1/35", "20/1/45", "20/1/70"), "has '20/1/35', whose century is not clear"),
        (CLEAN.replace("rosé", "x" * 200_000), "row 3, has a cell of more than 131,072 characters"),
        ("mass;label\n1.200;a\n950;b\n", "row 2, column 'mass', has '1.200', in which the mark may stand for"),
        ('mass,label\n"1,200",a\n950,b\n', "has '1,200', in which the mark may stand for"),
        ('mass,label\n"1,200",a\n9.5,b\n"9,5",b\n', "has '1,200', in which the mark may stand for"),
        (dated("01/02/2007", "01/03/2007", "01/04/2007"), "row 2, column 'laid', has '01/02/2007', in which the day"),
        (CLEAN.replace("3800,", ",").replace(",", " "), "Separate the columns with commas"),
        ("x y label\n" + "1 2 a\n" * 100 + "1 a\n", "row 102, has 2 cells, but the header has 3"),
        (CLEAN.replace("label", "kind"), "only 'length', 'mass', .*--label"),
        (CLEAN.replace("length", "mass"), "one column called 'mass', but has 2"),
        (CLEAN.encode("utf-16-le")[:60], "zero bytes"),
        (b"x,label\n\x81\x8d\xff,a\n", "not text in UTF-8"),
        ("id,label\n1,a\n2,b\n", "no column to learn from .*'id': by its name"),
        ("length,label\n", "no rows"),
        ("", "is empty"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_anything_else_gets_a_message_naming_the_cause(tmp_path, text, message):
    with pytest.raises(FileError, match=message):
        read(tmp_path, text)


@pytest.mark.parametrize("name", ["a.xlsx", "a.parquet", "a.csv.gz"])
def test_a_file_that_is_not_what_its_name_says_is_refused(tmp_path, name):
    with pytest.raises(FileError, match=f"{name}.*(Save|save) it again"):
        read(tmp_path, CLEAN, name)


def test_a_table_past_a_limit_is_refused_before_it_is_held(tmp_path, monkeypatch):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write("A1", "label")
        sheet.write("XFD1048576", 1)
    with pytest.raises(FileError, match=r"limit exceeded.*stray cell"):
        sources.read(tmp_path / "a.xlsx")
    with monkeypatch.context() as patch, pytest.raises(FileError, match="the limits are 65,536 columns"):
        patch.setattr(files, "_gathered", None)  # The first rows are enough to refuse it.
        read(tmp_path, "label" + ",x" * 70_000 + "\na" + ",1" * 70_000)
    monkeypatch.setattr(files, "LARGEST_BYTES", 2**16)
    with pytest.raises(FileError, match="more than the limit"):
        read(tmp_path, gzip.compress(b"1,a\n" * 2**16), "a.csv.gz")


def test_a_models_columns_are_found_by_name_in_any_order_and_spelling(tmp_path):
    columns = read(tmp_path, "bodyMass,Length,label\n1.5,2,a\n3,4,b\n").columns
    found = read(tmp_path, "note;LENGTH ;body mass\nx;7;8,5\n", columns=columns, labelled=False)
    assert found.training.inputs.tolist() == [[8.5, 7]]
    with pytest.raises(FileError, match="no column called 'bodyMass', but only 'length'"):
        read(tmp_path, "length\n1\n", columns=columns, labelled=False)


def test_a_sample_of_the_class_target_is_no_header(tmp_path):
    found = read(tmp_path, "0,1,label\n" + "1,3,target\n" * 5 + "2,5,other\n")
    assert (features(found.columns), len(found.training)) == (("0", "1"), 6)


def test_image_paths_start_at_the_files_folder(tmp_path):
    write_pictures(tmp_path / "all")
    with pytest.warns(UserWarning, match="does not name"):
        samples = read(tmp_path, "id,file,label\n1,all/cat/0000.png,b\n2,all\\dog\\0001.jpg,a\n").training
    np.testing.assert_allclose(samples.images[1] / 255, md.data.read_image(tmp_path / "all/dog/0001.jpg"), rtol=1e-6)
    assert samples.labels.tolist() == [1, 0]


def test_beside_images_a_lone_column_is_the_label_and_a_repeated_identifier_suggests_groups(tmp_path):
    paths = [path.relative_to(tmp_path) for path in sorted(write_pictures(tmp_path / "all", count=6).glob("*/*"))]
    samples = read(tmp_path, "id,breed\n" + "".join(f"{path},{path.parent.name}\n" for path in paths)).training
    assert samples.class_names == ("cat", "dog", "fox")
    with pytest.warns(UserWarning, match="--group patient_id"):
        read(tmp_path, "file,patient_id,label\n" + "".join(f"{p},P{n // 3},{n % 2}\n" for n, p in enumerate(paths)))


def test_a_run_of_the_first_release_finds_the_rows_and_classes_that_it_had(tmp_path):
    (tmp_path / "a.csv").write_text("x,Category,y\n1,1.0,a\n2,NA,b\n3,Mean,\n")
    samples = sources.read(tmp_path / "a.csv", Reading(task="classification", version=1)).training
    assert samples.class_names == ("1.0", "Mean", "NA")


def test_no_library_for_tables_is_loaded_until_one_is_read():
    code = "import sys, minidl.training; print({'pyarrow', 'python_calamine', 'xlsxwriter'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_table_of_images_with_no_header_does_not_lose_its_first_row(tmp_path):
    with pytest.raises(FileError, match=r"starts with the image 'a\.png'\. Add a header"):
        read(tmp_path, "a.png,cat\nb.png,dog\nc.png,cat\n")


def test_a_header_in_two_rows_gives_each_column_under_a_merged_cell_its_own_name(tmp_path):
    rows = [["", "length", "depth", "g"], *(["ab"[n % 2], 39.5 + n, 18.5 - n, 3750.5 + n * n] for n in range(4))]
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["label", "", "", "mass"])
        sheet.merge_range("B1:C1", "bill")
        for number, row in enumerate(rows, 1):
            sheet.write_row(number, 0, row)
    saved = "label,bill,,mass\n" + "\n".join(",".join(map(str, row)) for row in rows)
    for found in (sources.read(tmp_path / "a.xlsx", Reading()), read(tmp_path, saved)):
        assert [column.name for column in found.columns] == ["label", "bill length", "bill depth", "mass"]
        assert found.training.inputs.tolist() == [row[1:] for row in rows[1:]]
        assert (found.notes, found.training.name(0)) == ((), "row 3")
