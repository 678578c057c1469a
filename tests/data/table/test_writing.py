import csv
import datetime
import errno
import zipfile

import pyarrow as pa
import pytest
from pyarrow import parquet
from python_calamine import CalamineWorkbook

from minidl.data import sources, table
from minidl.data.dataset import Column, Reading
from minidl.support.errors import ArgumentError, FileError
from tests.data.table import read

COLUMNS = (Column("x", "number"),)


def write(tmp_path, text, added, name="out.csv"):
    records = read(tmp_path, text, columns=COLUMNS, labelled=False).training.records
    table.write_predictions(tmp_path / name, added, records)
    return tmp_path / name


def cells(path):
    return CalamineWorkbook.from_object(path).get_sheet_by_index(0, load_merged_cells=False).to_python()


def test_rows_come_back_as_they_were_in_their_own_separator_and_decimal_mark(tmp_path):
    text = "Title\nx;prediction\n(g);\n1,5;été\nNA;007\n2;b\nMean;1,75\n".encode("cp1252")
    with pytest.warns(UserWarning, match="no prediction: row 3, a row of units; row 7, a summary"):
        written = write(tmp_path, text, {"prediction": [0.25, 1.0, None]}).read_bytes().decode()
    assert written.split("\r\n") == [
        *["\ufeffx;prediction;prediction 2", "(g);;", "1,5;été;0,25", "NA;007;1,0", "2;b;", "Mean;1,75;", ""]
    ]


def test_text_that_a_spreadsheet_would_run_stays_text(tmp_path):
    texts = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1"]
    text = "x,=name\n" + "".join(f'-1.5,"{each}"\n' for each in texts)
    with write(tmp_path, text, {"class": texts}).open(encoding="utf-8-sig", newline="") as file:
        assert list(csv.reader(file)) == [["x", "'=name", "class"], *(["-1.5", f"'{t}", f"'{t}"] for t in texts)]
    path = write(tmp_path, text + "2,007\n", {"class": [*texts, "7"]}, "out.xlsx")
    assert cells(path)[1:] == [*([-1.5, each, each] for each in texts), [2, "007", "7"]]
    with zipfile.ZipFile(path) as archive:
        assert b"<f>" not in archive.read("xl/worksheets/sheet1.xml")
    markup = "<r><t>a</t></r>"
    assert cells(write(tmp_path, "x\n1\n", {"class": [markup]}, "out.xlsx"))[1] == [1, markup]


def test_a_bad_row_is_remarked_on_and_stops_no_other(tmp_path):
    text = 'x,note\n1,a\n2,"open\n3,b,extra\nthree,c\n5\n'
    samples = read(tmp_path, text, columns=COLUMNS, labelled=False).training
    assert samples.inputs[[0, 1, 2, 4], 0].tolist() == [1, 2, 3, 5]
    assert samples.records.remarks == {
        1: "the row has a quote that is not closed",
        2: "the row has 3 cells, but the header has 2",
        3: "x: 'three' is not clearly a number",
    }
    assert "3,b,extra,2" in write(tmp_path, text, {"p": range(5)}).read_text("utf-8")


def test_an_empty_cell_of_a_table_with_one_column_is_a_row(tmp_path):
    written = write(tmp_path, "x\n\n1\n\n3\n\n", {"p": "abcd"}).read_text("utf-8-sig")
    assert written.split() == ["x,p", ",a", "1,b", ",c", "3,d"]


@pytest.mark.parametrize("name", ["out.parquet", "out.xlsx"])
def test_a_typed_table_keeps_its_types(tmp_path, name):
    given = {"x": [1.5, 2.0], "day": [datetime.date(2024, 1, 31)] * 2, "code": ["12", "=A1"], "ok": [True, False]}
    records = sources.read(pa.table(given), Reading(columns=COLUMNS, labelled=False)).training.records
    table.write_predictions(tmp_path / name, {"p": [0.5, 1.0]}, records)
    if name.endswith("xlsx"):
        records = sources.read(tmp_path / name, Reading(columns=COLUMNS, labelled=False)).training.records
        table.write_predictions(tmp_path / "again.xlsx", {"q": [1, 2]}, records)
        found = {column[0]: list(column[1:]) for column in zip(*cells(tmp_path / "again.xlsx"), strict=True)}
        assert found.pop("q") == [1, 2]
    else:
        found = parquet.read_table(tmp_path / name).to_pydict()
    assert found == given | {"p": [0.5, 1.0]}


def test_a_full_temporary_folder_is_named(tmp_path, monkeypatch):
    def full(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("xlsxwriter.Workbook._store_workbook", full)
    with pytest.raises(FileError, match=r"cannot make .*out\.xlsx .*No space.*Make room in"):
        write(tmp_path, "x\n1\n", {"p": [1]}, "out.xlsx")


def test_a_feature_that_is_empty_throughout_is_named(tmp_path):
    with pytest.warns(UserWarning, match="the column 'x' .* is empty"):
        write(tmp_path, "x,note\n,a\n,b\n", {"p": [1, 2]})


def test_a_read_only_file_is_not_replaced(tmp_path, monkeypatch):
    (path := tmp_path / "mine.csv").write_text("kept")
    monkeypatch.setattr("os.access", lambda *args: False)  # No mode would stop the superuser.
    with pytest.raises(ArgumentError, match="is read-only"):
        table.write_predictions(path, {"p": [1]}, None)
    assert path.read_text() == "kept"


def test_a_date_before_a_workbooks_first_is_written_as_text(tmp_path):
    table.write_predictions(tmp_path / "a.xlsx", {"day": [datetime.date(1850, 1, 31)]}, None)
    assert cells(tmp_path / "a.xlsx") == [["day"], ["1850-01-31"]]
