"""Training on images with default settings, from the files to the score."""

import json
import zipfile

import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, ImageDraw

import minidl as md
from minidl import training
from minidl.cli import main
from minidl.data.images import masks
from tests.data.files import write_pictures, write_segmented

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

QUICK = {"model": "dense", "device": "reference"}  # This compiles no kernels.


def fit(data, *model, out="run", **options):
    return training.fit(data, *model, **{"out": out, "device": "cpu", "verbose": False} | options)


def write_classes(folder, draw, suffix=".png", counts=(12, 8)):
    """`draw(generator, label)` gives an image of Pillow's, or the values of a TIFF."""
    generator = np.random.default_rng(0)
    for part, count in zip(("train", "test"), counts, strict=True):
        for number in range(2 * count):
            path, image = folder / part / "ab"[number % 2] / f"{number}{suffix}", draw(generator, number % 2)
            path.parent.mkdir(parents=True, exist_ok=True)
            tifffile.imwrite(path, image) if isinstance(image, np.ndarray) else image.save(path)
    return folder


def arrow(generator, label):
    image = Image.fromarray(generator.integers(200, 256, (100, 100), np.uint8))
    (x, y), way = generator.integers(38, 62, 2), 1 - 2 * label
    outline = [(-28, -4), (8, -4), (8, -16), (28, 0), (8, 16), (8, 4), (-28, 4)]
    ImageDraw.Draw(image).polygon([(x + way * a, y + b) for a, b in outline], fill=0)
    return image


@pytest.mark.exhaustive
def test_arrows_are_not_mirrored(tmp_path):
    assert fit(write_classes(tmp_path / "arrows", arrow, counts=(24, 12))).evaluate().accuracy == 1


@pytest.mark.thorough
def test_evidence_at_the_edge_of_a_wide_image_counts(tmp_path):
    def wide(generator, label):
        pixels, top = generator.integers(0, 100, (80, 320), np.uint8), generator.integers(50)
        pixels[top : top + 30, -8:] = 255 if label else pixels[:30, :8]
        return Image.fromarray(pixels)

    model = fit(write_classes(tmp_path / "wide", wide))
    assert model._preparation.shape == (3, 32, 128)
    assert model.evaluate().accuracy == 1


def half(generator, label):
    values = generator.uniform(0, 0.3, (12, 12))
    values[6 * label : 6 * label + 6, generator.integers(6) :] += 0.7
    return values


@pytest.mark.parametrize(
    "stored",
    [lambda x: (100 + x).astype("f4"), lambda x: (4095 * x).astype("u2")],
    ids=["floats near 100", "12 bits"],
)
def test_deep_images_are_scaled_by_the_range_of_the_training_data(tmp_path, stored):
    folder = write_classes(tmp_path / "deep", lambda *given: stored(half(*given)), ".tif", counts=(9, 4))
    fit(folder, epochs=6, **QUICK)
    model, path = training.open_run("run", device="reference"), folder / "test/a/0.tif"
    assert model.evaluate().accuracy == 1
    ends = stored(np.array([[0.0, 1.0]]))
    np.testing.assert_allclose(
        model._preparation.decoding.value_range, (ends.min(), ends.max()), atol=np.ptp(ends) / 99
    )
    tifffile.imwrite(path, tifffile.imread(path) * 9)
    with pytest.warns(UserWarning, match="but those of the training images from"):
        model.predict(path)


def test_every_jpeg_and_heic_file_gets_an_answer(tmp_path, capsys):
    fit(write_pictures(tmp_path / "pictures"), epochs=1, **QUICK)
    (new := tmp_path / "new").mkdir()
    image = Image.open(tmp_path / "pictures/cat/0000.png").resize((96, 64))
    pillow_heif.from_pillow(image).save(heic := tmp_path / "a.heic", quality=90)
    for number in range(8):
        image.save(new / f"{number}.jpg", quality=95)
    for number in range(16):
        (new / f"IMG_{number}.HEIC").write_bytes(heic.read_bytes())
    assert not main(["predict", "run", str(new), "--json", "--device", "reference"])
    answers = [json.loads(line)["probability"] for line in capsys.readouterr().out.splitlines()]
    np.testing.assert_allclose(answers, [answers[0]] * 24, atol=0.02)


def test_a_zip_of_class_folders_trains_as_the_folder_does(tmp_path):
    folder = write_pictures(tmp_path / "pictures")
    with zipfile.ZipFile("pictures.zip", "w") as archive:
        for path in folder.glob("*/*"):
            archive.write(path, path.relative_to(tmp_path))
            archive.writestr(f"__MACOSX/pictures/{path.parent.name}/._{path.name}", "litter")
    plain, zipped = fit(folder, epochs=1, **QUICK), fit("pictures.zip", epochs=1, out="zipped", **QUICK)
    np.testing.assert_equal(zipped.model.state_dict(), plain.model.state_dict())
    assert zipped.evaluate().labels.tolist() == [0, 1, 2]


@pytest.mark.thorough
def test_a_unet_learns_masks_and_gives_them_at_each_images_own_size(tmp_path):
    folder = write_segmented(tmp_path / "cells", count=20, sizes=((14, 22), (14, 22), (10, 10)))
    model = fit(folder, md.models.unet(3, widths=(8, 8)), epochs=12, batch_size=6, lr=0.03, mirror=True)
    assert (model.task, model.classes) == ("segmentation", ("0", "1", "2"))
    assert model.evaluate().metrics["iou"] > 0.85
    path = str(folder / "images/2.png")
    masks.write_mask(tmp_path / "mask.png", model._preparation.mask(model.predict(path)[0], path), model.classes)
    assert (np.asarray(Image.open("mask.png")) == np.asarray(Image.open(folder / "masks/2.png"))).mean() > 0.9
