import numpy as np
import pytest
from PIL import Image, ImageFilter

import minidl as md
from minidl.data import sources
from minidl.data.dataset import Reading, resized
from minidl.data.images import masks
from minidl.support.errors import FileError
from tests.data.files import write_segmented

COLOURS = np.array([[0, 0, 0], [0, 128, 0], [128, 0, 0]], np.uint8)


def with_palette(mask, order=(0, 1, 2)):
    image = Image.fromarray(np.argsort(order).astype("u1")[mask])
    image.putpalette(COLOURS[list(order)].tobytes())
    return image


def renumbered(mask):
    return with_palette(mask, np.roll([0, 1, 2], mask.argmax()))


def read(folder, **options):
    return sources.read(folder, Reading(**options)).training


def boxes(samples):
    """The masks that the images themselves show."""
    return (samples.images[:, :2] >= 150).transpose(0, 2, 3, 1) @ [1, 2]


@pytest.mark.parametrize(
    ("mask_image", "classes"),
    [
        (Image.fromarray, ("0", "1", "2")),
        (with_palette, ("0", "1", "2")),
        (renumbered, ("0", "#008000", "#800000")),
        (lambda mask: Image.fromarray(COLOURS[mask]), ("0", "#008000", "#800000")),
        (lambda mask: Image.fromarray(np.array([0, 128, 255], "u1")[mask]).convert("RGB"), ("0", "128", "255")),
        (lambda mask: Image.fromarray(mask.astype("u2") * 1000), ("0", "1000", "2000")),
    ],
    ids=["grey", "palette", "renumbered palettes", "colours", "visible greys", "16 bits"],
)
def test_every_kind_of_mask_gives_the_same_class_numbers_and_is_written_back_alike(tmp_path, mask_image, classes):
    samples = read(write_segmented(tmp_path, mask_image=mask_image))
    assert (samples.task, samples.class_names) == ("segmentation", classes)
    np.testing.assert_array_equal(samples.labels, boxes(samples))
    for number, mask in enumerate(boxes(samples)):
        masks.write_mask(tmp_path / f"masks/{number}.png", mask, classes)
    np.testing.assert_array_equal(read(tmp_path, classes=classes).labels, boxes(samples))


def white(mask):
    return Image.fromarray((mask > 0) * np.uint8(255))


@pytest.mark.parametrize(
    ("mask_image", "name"),
    [
        (white, "{}_mask.png"),
        (white, "mask_{}.JPG"),
        (lambda mask: Image.fromarray(mask > 0), "{}.png.png"),
        (lambda mask: white(mask).filter(ImageFilter.GaussianBlur(0.5)), "{}.png"),
        (lambda mask: Image.merge("LA", [Image.fromarray(0 * mask), white(mask)]), "{}.png"),
        (lambda mask: white(mask) if mask.argmax() % 2 else Image.fromarray(np.minimum(mask, 1)), "{}.png"),
    ],
    ids=["white", "JPEG", "one bit", "smoothed", "black on transparent", "1 or 255"],
)
def test_black_and_white_masks_have_two_classes(tmp_path, mask_image, name):
    samples = read(write_segmented(tmp_path, mask_image=mask_image, name=name))
    assert samples.class_names == ("0", "255")
    np.testing.assert_array_equal(samples.labels, boxes(samples) > 0)


def test_255_beside_class_numbers_counts_for_no_class_and_nor_does_padding(tmp_path):
    def with_void(mask):
        return Image.fromarray(np.where(np.arange(22) == 0, np.uint8(255), mask))

    samples = resized(read(write_segmented(tmp_path, mask_image=with_void)), (3, 20, 22))
    labels = np.asarray(samples.labels)
    assert samples.class_names == ("0", "1", "2")
    assert (labels == 255).sum() == 6 * (6 * 22 + 14)
    np.testing.assert_array_equal(labels[:, 3:-3, 1:], boxes(samples)[:, 3:-3, 1:])


@pytest.mark.parametrize("layout", ["{part}/{kind}", "{kind}/{part}", "{part}_{kind}"])
def test_the_parts_may_lie_above_below_or_in_the_names(tmp_path, layout):
    for part, size in (("train", 22), ("val", 20), ("test", 18)):
        for kind in write_segmented(tmp_path / "scratch", size - 16, ((14, size),)).iterdir():
            (place := tmp_path / "data" / layout.format(part=part, kind=kind.name)).parent.mkdir(
                parents=True, exist_ok=True
            )
            kind.rename(place)
    dataset = md.data.load(tmp_path / "data")
    assert list(map(len, (dataset.training, dataset.validation, dataset.held_out))) == [6, 4, 2]
    assert np.asarray(dataset.held_out.labels).shape == (2, 14, 22)


def test_files_without_a_partner_are_counted_and_wrong_masks_are_refused(tmp_path):
    (write_segmented(tmp_path) / "masks/0.png").rename(tmp_path / "masks/x.png")
    with pytest.warns(
        UserWarning, match=r"passed over 1 (images that have no mask: .*0|masks that have no image: .*x)\.png"
    ):
        assert len(read(tmp_path)) == 5
    (tmp_path / "masks/x.png").rename(tmp_path / "masks/0.png")
    with pytest.raises(FileError, match=r"0\.png has the class 2, but the model has only '0', '1'"):
        read(tmp_path, classes=("0", "1"))
    Image.new("L", (14, 22)).save(tmp_path / "masks/0.png")
    with pytest.raises(FileError, match=r"0\.png has the height and width \(22, 14\)"):
        read(tmp_path)
    with pytest.warns(UserWarning, match="skipped 1 of 6 images"):
        assert len(read(tmp_path, skip_damaged=True)) == 5
    with pytest.raises(FileError, match="blends of its classes"):
        read(write_segmented(tmp_path / "lossy", mask_image=lambda mask: Image.fromarray(COLOURS[mask]), name="{}.jpg"))
