"""Every block of code in the manual runs, page by page, and its links are real."""

import re
import shlex
import tomllib
from pathlib import Path

import pytest

from minidl.cli import main
from tests import distributed
from tests.data.files import write_pictures, write_segmented, write_table
from tests.support.hub import use_weights

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def code(page, language):
    return "".join(text for name, text in blocks(page) if name == language)


def each_page(language=None):
    pages = [page for page in PAGES if language is None or code(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@each_page()
def test_a_block_is_code_that_is_run_or_is_output(page):
    assert {language for language, _ in blocks(page)} <= {"python", "sh", "json", "text"}


@each_page("python")
@pytest.mark.thorough
def test_the_python_of_a_page_runs_as_one_program(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(code(page, "python"), page.name, "exec"), {"__name__": "__main__"})


def write_what_the_commands_name(folder):
    pictures = sorted(write_pictures(folder / "photos", count=6).glob("cat/*"))
    (folder / "new").mkdir()
    for picture, name in zip(pictures, ["b.png", "a.jpg"], strict=True):
        (folder / "new" / name).write_bytes(picture.read_bytes())
    table = write_table(folder / "flowers.csv")
    table.write_text(table.read_text().replace("label", "kind"))
    write_segmented(folder / "cells")
    scans = write_pictures(folder / "scans", names=["images"] * 3, count=12).glob("images/*")
    ages = [f"{scan.name},{20.5 + 3.7 * number}" for number, scan in enumerate(sorted(scans))]
    (folder / "scans" / "labels.csv").write_text("\n".join(["file,age", *ages]))
    (folder / "convolutions.txt").write_text("conv -n 2 -c 4 -H 8 -W 8 -k 4 -y 1 -x 1\n")


def run_commands(page, folder, monkeypatch, device=None):
    write_what_the_commands_name(folder)
    monkeypatch.chdir(folder)
    for line in re.split(r"\n|&&", code(page, "sh")):
        if "--pretrained" in line:
            use_weights("resnet18", monkeypatch)
        if not re.search("--epochs|--resume", line):  # Other tests check how well the defaults learn.
            line = line.replace("minidl train", "minidl train --epochs 1")
        if device:
            line = re.sub("minidl (train|evaluate|predict)", rf"\g<0> --device {device}", line)
        match shlex.split(line, comments=True):
            case ["minidl", *arguments]:
                assert main(arguments) == 0, line
            case ["mpiexec", "-n", ranks, "minidl", *arguments]:
                distributed.run(ranks, "-m", "minidl", *arguments, cwd=folder)
            case words:  # installing, and running these tests, are left to .ci/run
                assert words[:2] in ([], ["pip", "install"], ["pytest"]), line


WITH_LARGE_NETWORKS = ["images.md", "training.md"]  # Compiling these takes far longer than an epoch on the reference.


@each_page("sh")
@pytest.mark.thorough
def test_the_commands_of_a_page_succeed_in_order(page, tmp_path, monkeypatch):
    run_commands(page, tmp_path, monkeypatch, "reference" if page.name in WITH_LARGE_NETWORKS else None)


@pytest.mark.parametrize("name", WITH_LARGE_NETWORKS)
@pytest.mark.exhaustive
def test_the_commands_with_large_networks_succeed_on_the_default_device(name, tmp_path, monkeypatch):
    run_commands(ROOT / "docs" / name, tmp_path, monkeypatch)


@each_page()
def test_every_extra_exists(page):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(re.findall(r"(?:\.\[|extra `)([\w-]+)", page.read_text())) <= set(extras)


@each_page()
def test_every_link_leads_to_a_file_and_a_heading(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], anchor
