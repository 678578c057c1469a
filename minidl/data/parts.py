"""The parts into which users divide a folder: train/, val/ and test/, under their usual names."""

from collections.abc import Collection
from typing import NamedTuple

TRAINING = ("train", "training")
VALIDATION = ("val", "valid", "validation", "dev")
TEST = ("test", "testing")
HELD_OUT = VALIDATION + TEST


class Parts(NamedTuple):
    """The name of the part that has each role, if there is one."""

    training: str | None
    held_out: str | None
    validation: str | None

    @classmethod
    def among(cls, names: Collection[str], version: int = 2) -> "Parts":
        """`test` gives the final score, and `val` does where there is no `test`. Version 1 preferred `val`."""
        spelt = {name.lower(): name for name in names}
        training, validation, test = (
            next((spelt[name] for name in usual if name in spelt), None) for usual in (TRAINING, VALIDATION, TEST)
        )
        if validation and test and training and version > 1:
            return cls(training, test, validation)
        return cls(training, validation or test, None)

    def origin(self, folder: object) -> str:
        if not self.held_out:
            return f"{folder}/{self.training}" if self.training else str(folder)
        return f"{folder}/{self.training}, with {folder}/{self.held_out} held out"
