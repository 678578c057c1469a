from minidl.data import sources
from minidl.data.dataset import Reading


def read(tmp_path, text, name="a.csv", **options):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return sources.read(tmp_path / name, Reading(**options))


def column(tmp_path, cells, name="x", separator=",", **options):
    """Read a table with one column of interest, and return what it was taken for and its values."""
    rows = [[name, "other", "label"], *([f'"{cell}"', str(n * 7 % 5), "ab"[n % 2]] for n, cell in enumerate(cells))]
    found = read(tmp_path, "\n".join(map(separator.join, rows)), **options)
    return found.columns[0], found.training.inputs[:, 0]
