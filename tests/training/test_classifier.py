from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import minidl as md
from minidl import layers, training
from minidl.support.errors import ArgumentError, FileError, ShapeError
from tests.data.files import stripes, write_pictures, write_table

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


def trained(data, out="run", **options):
    model = layers.Sequential(layers.Flatten(), layers.Dense(3))
    return training.fit(data, model, out=out, epochs=1, device="reference", verbose=False, **options)


def test_one_colour_image_is_never_taken_for_several_grey_ones():
    classifier = trained(write_pictures(Path("all")))
    expected = classifier.predict(path := "all/cat/0000.png")
    with Image.open(path) as image:
        pixels = np.asarray(image)
        for given in (image, [image.convert("P", palette=Image.Palette.ADAPTIVE)], [pixels], np.array([path], object)):
            np.testing.assert_array_equal(classifier.predict(given), expected, strict=True)
    for alone in (pixels, pixels.transpose(2, 0, 1)):
        with pytest.raises(ShapeError, match="seems to be one sample"):
            classifier.predict(alone)
    with pytest.raises(FileError, match="all is a folder"):
        classifier.predict("all")


def test_a_data_set_with_its_columns_in_another_order_is_refused():
    classifier = trained(table := write_table(Path("a.csv")))
    table.write_text(table.read_text().replace("mass,tilt", "tilt,mass"))
    with pytest.raises(ArgumentError, match="takes the columns 'mass', 'tilt', 'legs', but the data set has 'tilt'"):
        classifier.evaluate(md.data.load(table))


def test_without_data_the_runs_own_held_out_samples_are_evaluated():
    classifier = trained(table := write_table(Path("a.csv")), seed=4)
    np.testing.assert_array_equal(classifier.evaluate().labels, md.data.load(table, seed=4).held_out.labels)
    write_table(table, count=60)
    with pytest.raises(FileError, match="has changed"):
        classifier.evaluate()
    for without_data in (trained(stripes(30), "arrays").evaluate, lambda: trained(None, "arrays", resume=True)):
        with pytest.raises(FileError, match="came from Python"):
            without_data()


def test_a_run_keeps_the_split_of_a_data_set_that_had_its_own_seed():
    images, labels = stripes(60)
    labels = np.random.default_rng(0).permutation(labels)  # so that each split has its own order of labels
    classifier = trained(dataset := md.data.load((images, labels), seed=3))
    np.testing.assert_array_equal(classifier.evaluate((images, labels)).labels, dataset.held_out.labels)
    trained((images, labels), resume=True)
    with pytest.raises(FileError, match=r"not the data that run began with.*seed 0"):
        trained(md.data.load((images, labels)), resume=True)


def test_an_exported_model_of_grey_images_says_how_to_read_them():
    images, labels = stripes(30)
    classifier = trained(([Image.fromarray(image) for image in images], labels))
    assert "read_image(path, (8, 12), grey=True)" in classifier._preparation.explanation()
    Image.fromarray(images[0]).save("a.png")
    np.testing.assert_allclose(md.data.read_image("a.png", (8, 12), grey=True), images[:1] / 255, rtol=1e-6)


def test_an_export_never_replaces_the_weights():
    classifier = trained(stripes(30))
    before = (best := Path("run/best.safetensors")).read_bytes()
    with pytest.raises(ArgumentError, match=r"must end in \.onnx"):
        classifier.export(best)
    assert best.read_bytes() == before
