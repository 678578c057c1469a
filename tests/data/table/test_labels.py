import pytest

from minidl.data import load
from minidl.support.errors import FileError
from tests.data.table import read

pytestmark = pytest.mark.filterwarnings("error")


def labelled(tmp_path, labels, **options):
    rows = (f'{n / 4},"{label}"\n' for n, label in enumerate(labels))
    return read(tmp_path, "x,label\n" + "".join(rows), **options).training


@pytest.mark.parametrize(
    ("text", "choices"),
    [
        ("a,b,Category,Churned\n1,2,x,yes\n3,4,y,no\n5,6,y,no\n", "'Category', 'Churned'"),
        ("Churned,a,Category\n1,2,x\n0,4,y\n0,5,y\n", "'Category', 'Churned'"),
        ("Class,Age,Survived\n1,20,0\n2,30,1\n", "'Class', 'Survived'"),
        ("size,class,target\n1,a,b\n", "'class', 'target'"),
    ],
)
def test_a_doubtful_label_is_an_error_that_lists_the_choices(tmp_path, text, choices):
    with pytest.raises(FileError, match=f"any of {choices}. Name one with --label"):
        read(tmp_path, text)


@pytest.mark.parametrize("header", ["Species,a,b", "label,category,b", "class,a,b"])
def test_a_usual_name_with_no_rival_is_the_label(tmp_path, header):
    assert read(tmp_path, f"{header}\nx,1,2\ny,2,3\nx,4,5\n").training.class_names == ("x", "y")


@pytest.mark.parametrize("gap", ["NA", "", "#N/A", "?", "-", "null"])
def test_a_missing_label_is_no_class(tmp_path, gap):
    with pytest.warns(UserWarning, match=r"for having no 'label': 1 of its rows \(3\)"):
        samples = labelled(tmp_path, ["ant", gap, "bee", "ant "])
    assert (samples.class_names, samples.inputs.tolist()) == (("ant", "bee"), [[0], [0.5], [0.75]])


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["+", "-", "+"], ("+", "-")),
        (["none", "mild", "Na"], ("Na", "mild", "none")),
        (["10", "9.0", "9"], ("9", "10")),
        (["007", "010", "007"], ("007", "010")),
        (["5 mg", "10 mg", "5 mg"], ("10 mg", "5 mg")),
        ([">50K", "<=50K", ">50K."], ("<=50K", ">50K")),
    ],
)
def test_classes_keep_their_names(tmp_path, labels, classes):
    assert labelled(tmp_path, [*labels, labels[0]]).class_names == classes


def test_short_names_that_differ_in_case_are_asked_about(tmp_path):
    with pytest.raises(FileError, match="both 'AA' and 'Aa'"):
        labelled(tmp_path, ["AA", "Aa"])


def test_a_quantity_is_read_as_a_feature_would_be(tmp_path):
    prices = [1000 + 37 * n for n in range(40)]
    samples = labelled(tmp_path, [f"${price:,.2f}" for price in prices])
    assert (samples.task, samples.labels.tolist()) == ("regression", prices)
    with pytest.raises(FileError, match="has 'high', but this label must be a number"):
        labelled(tmp_path, ["high", "low", 3], task="regression")


def test_several_labels_come_from_one_column_or_from_several(tmp_path):
    samples = labelled(tmp_path, ["a;b", "", "b", "a;b"])
    assert (samples.task, samples.labels.tolist()) == ("multilabel", [[1, 1], [0, 0], [0, 1], [1, 1]])
    samples = read(tmp_path, "x,a,b\n1,yes,1\n2,no,0\n3,no,1\n", label="a, b").training
    assert (samples.class_names, samples.labels.tolist()) == (("a", "b"), [[1, 1], [0, 0], [0, 1]])


@pytest.mark.parametrize("labels", ["No no No Yes", "Y y Y N", "M m M F"])
def test_short_answers_are_one_class_in_any_letter_case(tmp_path, labels):
    samples = read(tmp_path, "x,label\n" + "".join(f"{n},{each}\n" for n, each in enumerate(labels.split()))).training
    assert samples.class_names == tuple(sorted(labels.split()[2:]))


@pytest.mark.parametrize(
    "arranged", ["{a} {b} {all}", "{all} {a} {b}", "{a} {of_a} {b} {of_b}", "{of_a} {a} {of_b} {b}"]
)
def test_a_sum_of_the_labels_is_no_sample_even_without_a_name(tmp_path, arranged):
    a, b = [3.5, 9.25, 4, 7.5, 1, 8], [6.5, 2, 5.25, 9, 3, 12]
    texts = {"a": " ".join(map(str, a)), "b": " ".join(map(str, b))}
    labels = arranged.format(**texts, of_a=sum(a), of_b=sum(b), all=sum(a + b)).split()
    assert labelled(tmp_path, labels).labels.tolist() == a + b


def test_classes_that_take_turns_are_no_sums(tmp_path):
    assert len(labelled(tmp_path, [1, 2, 3] * 6)) == 18


@pytest.mark.parametrize("spellings", [("yes", "no", "Y", "n"), ("Male", "Female", "M", "f")])
def test_an_answer_and_its_initial_are_one_class(tmp_path, spellings):
    samples = labelled(tmp_path, [*spellings[:2], *spellings])
    assert [samples.class_names[n] for n in samples.labels] == [*spellings[:2]] * 3


def test_a_column_that_is_the_label_in_other_words_is_named(tmp_path):
    rows = (f"{n / 4},{n % 4 // 2},{['no', 'yes'][n % 2]},{n % 2}\n" for n in range(40))
    (path := tmp_path / "a.csv").write_text("fare,deck,alive,label\n" + "".join(rows))
    with pytest.warns(UserWarning, match="'alive' .* is the label in other words.*--ignore alive"):
        load(path)
    assert load(path, ignore="alive").columns == ("fare", "deck")
