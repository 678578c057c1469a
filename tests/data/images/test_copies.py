import numpy as np
from PIL import Image

import minidl as md
from minidl.data.images import copies


def photograph(generator):
    return Image.fromarray(generator.integers(0, 256, (9, 12, 3), np.uint8)).resize((96, 72))


def saved(folder, pictures):
    for number, picture in enumerate(pictures):
        picture.save(folder / f"{number}.png")
    return copies.sketches([str(folder / f"{number}.png") for number in range(len(pictures))])


def test_copies_that_were_saved_again_or_resized_stay_on_one_side_of_the_split(tmp_path):
    generator = np.random.default_rng(0)
    for number in range(30):
        (folder := tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        (picture := photograph(generator)).save(folder / f"{number}-0.png")
        picture.save(folder / f"{number}-1.jpg", quality=50)
        picture.resize((48, 36)).save(folder / f"{number}-2.webp")
    held_out = md.data.load(tmp_path).held_out.files
    assert len(held_out) == 12
    assert len({path.rpartition("-")[0] for path in held_out}) == 4


def test_one_scene_with_small_changes_and_drawings_on_a_plain_ground_are_no_copies(tmp_path):
    for ground in (photograph(np.random.default_rng(0)), Image.new("RGB", (96, 72), "white")):
        pictures = [ground.copy() for _ in range(20)]
        for number, picture in enumerate(pictures):
            picture.paste(0, (4 * number + 6, 30, 4 * number + 12, 36))
        np.testing.assert_array_equal(copies.families(saved(tmp_path, pictures)), np.arange(20))


def test_copies_are_found_among_more_images_than_are_compared_at_once(monkeypatch):
    monkeypatch.setattr(copies, "LEAF", 64)
    generator = np.random.default_rng(0)
    originals = generator.integers(0, 250, (200, copies.SKETCH_BYTES), np.uint8)
    found = copies.families(
        np.concatenate([originals, originals + generator.integers(0, 4, originals.shape, np.uint8)])
    )
    np.testing.assert_array_equal(found, np.tile(np.arange(200), 2))


def test_copies_of_a_texture_with_little_contrast_are_found(tmp_path):
    textures = [Image.fromarray(each) for each in np.random.default_rng(0).integers(100, 156, (16, 72, 96), np.uint8)]
    np.testing.assert_array_equal(copies.families(saved(tmp_path, textures * 2)), np.tile(np.arange(16), 2))
