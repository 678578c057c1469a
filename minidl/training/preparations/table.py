"""The rows of a table."""

from minidl.training.preparations.arrays import Arrays


class Table(Arrays, frozen=True, tag="table"):
    """Each numeric column is standardised."""
