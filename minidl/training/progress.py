"""How far a run has come, as its checkpoint keeps it."""

from typing import Annotated, Any

import msgspec

Count = Annotated[int, msgspec.Meta(ge=0)]


class Metrics(msgspec.Struct, frozen=True):
    """One epoch's results."""

    epoch: int  # The first is 1.
    loss: float  # This is the mean over the training samples.
    scores: dict[str, float]  # These are on the validation samples or, if there are none, the held-out ones.
    seconds: float  # Training and evaluation took this long together.

    def record(self) -> dict[str, Any]:
        """Return the line of metrics.jsonl."""
        return {"epoch": self.epoch, "loss": self.loss, **self.scores, "seconds": self.seconds}


class Kept(msgspec.Struct, frozen=True):
    """The epoch whose weights the run would end with now."""

    epoch: int
    merit: float | None = None  # This is `Task.merit` of the validation samples, if there are any.


class Progress(msgspec.Struct):
    """What a checkpoint needs beside the model, the optimiser and the random state."""

    history: list[Metrics] = []
    kept: Kept | None = None
    # These are of the epoch under way.
    steps: Count = 0
    samples: Count = 0
    loss: float = 0.0  # This is the sum over those samples.
    seconds: float = 0.0
    spent: dict[str, float] = {}  # These are the whole run's seconds, by what they went on.

    @property
    def epoch(self) -> int:
        return len(self.history) + 1
