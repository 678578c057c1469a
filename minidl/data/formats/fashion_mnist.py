"""Where Fashion-MNIST's files are: Zalando Research's 70,000 images of clothes, under the MIT licence."""

import os
from pathlib import Path

from minidl.data.formats.download import Content, fetch
from minidl.support.files import cache_folder

SLICE_FOLDER = Path(__file__).parents[1] / "fashion_mnist_slice"
DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")  # The package dataset-fashion-mnist fills it.
URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"  # It has no TLS, so checksums vouch for the files.
CLASSES = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")
FILES = {
    "train-images-idx3-ubyte.gz": Content(
        47_040_016, "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888"
    ),
    "train-labels-idx1-ubyte.gz": Content(60_008, "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9"),
    "t10k-images-idx3-ubyte.gz": Content(7_840_016, "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b"),
    "t10k-labels-idx1-ubyte.gz": Content(10_008, "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34"),
}


def folder() -> Path:
    """Return a folder with the whole set: Debian's copy if there is one, else the cache, filled by download."""
    if all(os.access(DEBIAN_FOLDER / name, os.R_OK) for name in FILES):
        return DEBIAN_FOLDER
    cached = cache_folder() / "datasets" / "fashion-mnist"
    for name, content in FILES.items():
        fetch(f"{URL}/{name}", cached / name, content)
    return cached
