import numpy as np
import pytest

import minidl as md
from minidl.core.errors import FileError
from minidl.data import table
from tests.data.files import write_pictures

CLEAN = "length,width,label\n5.1,-3.25,rose\n4.9,1200,rosé\n6.125,2e-3,rose\n"
SAVED = {
    "clean": CLEAN,
    "byte-order mark": "\ufeff" + CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "semicolons": CLEAN.replace(",", ";"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs": CLEAN.replace(",", "\t"),
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "title": "Flowers, by label; 2024,,\n,,\n" + CLEAN,
    "title with a label's name": "Species,,\nClass,Biology,\n" + CLEAN,
    "blank rows": CLEAN.replace("\n", "\n\n,,\n"),
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "quotes and spaces": "".join(', '.join(f'"{c} "' for c in line.split(",")) + "\n" for line in CLEAN.splitlines()),
    "upper case": CLEAN.replace("label", "Class"),
    "typographic minus": CLEAN.replace("-3.", "−3."),
    "decomposed accent": CLEAN.replace("é", "e\u0301"),
}  # fmt: skip


def read(tmp_path, text, **options):
    (tmp_path / "a.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return table.read_table(tmp_path / "a.csv", options.get("label"), options.get("features", ()))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", SAVED)
def test_a_file_as_a_spreadsheet_saves_it_reads_as_the_clean_one(tmp_path, form):
    samples, _, _, columns = read(tmp_path, SAVED[form])[:4]
    np.testing.assert_array_equal(samples.inputs, np.float32([[5.1, -3.25], [4.9, 1200], [6.125, 0.002]]), strict=True)
    assert (samples.labels.tolist(), samples.class_names, columns) == ([0, 1, 0], ("rose", "rosé"), ("length", "width"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("1200", ""), "line 3, column 'width', has ''"),
        (CLEAN.replace("1200", "#DIV/0!"), "line 3, column 'width', has '#DIV/0!'"),
        (CLEAN.replace("1200", "NaN"), "line 3, column 'width', has nan"),
        (CLEAN.replace("1200", "1e39"), "line 3, column 'width', has inf"),
        (CLEAN.replace("1200", '"1,200"'), "line 3, column 'width', has '1,200', but .* has '5.1'"),
        (CLEAN.replace("1200", "1,200"), "line 3, has 4 cells, but the header in line 1 has 3"),
        (CLEAN.replace("rosé", '"rosé'), "after line 2, unexpected end of data. Check its quotes"),
        ("mass,label\n5 kg,a\n6 kg,b\n", "line 2, column 'mass', has '5 kg'"),
        ("mass;label\n1.200;a\n950;b\n", "line 2, column 'mass', has '1.200', in which '.' may mark decimals or"),
        ('mass,label\n"1,200",a\n950,b\n', "has '1,200', in which ',' may mark decimals or"),
        (CLEAN.replace("rosé", ""), "line 3, has no 'label'"),
        (CLEAN.replace("rosé", "Rose"), "both 'Rose' and 'rose'"),
        (CLEAN.replace("rosé", "ｒｏｓｅ"), "both 'rose' and 'ｒｏｓｅ'"),
        (CLEAN.replace("rosé", "rose\u200b"), r"both 'rose' and 'rose\\u200b'"),
        ("mass\tlabel\n1.200\ta\n950\tb\n", "has '1.200', in which '.' may mark decimals or"),
        (CLEAN.replace(",", " "), "Separate the columns with commas"),
        ("file,width,label\n,1,a\nb.png,2,b\n", "line 2, has no 'file'"),
        (CLEAN + "16.1,1196,Total\n", "line 5, says 'Total'"),
        (CLEAN.replace("label", "kind"), "starts with 'length', 'width', 'kind'.*--label"),
        (CLEAN.replace("length", "width"), "one column called 'width', but has 2"),
        ("size,class,target\n1,a,b\n", "any of 'class', 'target'"),
        (CLEAN.encode("cp1252"), "not UTF-8"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (CLEAN.encode("utf-16-le")[:40], "zero bytes"),
        ("length,label\n", "no rows"),
        ("", "no header"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_anything_else_gets_a_message_naming_the_cause(tmp_path, text, message):
    with pytest.raises(FileError, match=message):
        read(tmp_path, text)


def test_text_and_row_numbers_are_left_out_with_a_warning_and_the_label_can_be_named(tmp_path):
    with pytest.warns(UserWarning, match=r"'\(no name\)', 'ID', 'note'"):
        found = read(tmp_path, ",ID,x,note,Kind\n0,1,3,odd,10\n1,2,4,,9\n", label="kind")
    assert (found.columns, found.training.class_names) == (("x",), ("9", "10"))


def test_a_models_columns_are_found_by_name_in_any_order(tmp_path):
    assert read(tmp_path, CLEAN, features=("Width", "length")).training.inputs[0].tolist() == [-3.25, np.float32(5.1)]
    with pytest.raises(FileError, match="one column called 'height', but has 0"):
        read(tmp_path, CLEAN, features=("height", "width"))


def test_a_row_wider_than_the_limit_of_one_cell_is_read(tmp_path):
    text = ";".join(f"pixel {n}" for n in range(20_000)) + ";label\n" + "1;" * 20_000 + "a\n"
    assert read(tmp_path, text).training.inputs.shape == (1, 20_000)


def test_image_paths_start_at_the_files_folder(tmp_path):
    write_pictures(tmp_path / "all")
    samples = read(tmp_path, "id,file,label\n1,all/cat/0000.png,b\n2,all\\dog\\0001.jpg,a\n").training
    np.testing.assert_allclose(samples.images[1] / 255, md.data.read_image(tmp_path / "all/dog/0001.jpg"), rtol=1e-6)
    assert samples.labels.tolist() == [1, 0]
    with pytest.raises(FileError, match=r"line 2: there is no file .*gone\.png"):
        read(tmp_path, "file,label\ngone.png,a\n")


def test_a_sample_of_the_class_target_is_no_header_and_an_empty_column_is_named(tmp_path):
    with pytest.warns(UserWarning, match="the columns 'late'"):
        found = read(tmp_path, "0,late,label\n" + "1,,target\n" * 100 + "2,5,other\n")
    assert (found.columns, len(found.training)) == (("0",), 101)


@pytest.mark.parametrize(
    ("rows", "message"), [("9,#N/A\n9,#N/A\n", "missing values: '#N/A'"), ("9,Summe\n", "a single sample: 'Summe'")]
)
def test_a_label_that_seems_to_be_no_class_gets_a_warning(tmp_path, rows, message):
    (tmp_path / "a.csv").write_text("x,label\n1,a\n2,a\n3,b\n4,b\n" + rows)
    with pytest.warns(UserWarning, match=message):
        md.data.load(tmp_path / "a.csv")
