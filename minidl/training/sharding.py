"""How the ranks of a job divide a run: its folder, its batches and its held-out samples. One rank takes them whole."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from minidl.compiler.function import Compiled
from minidl.data.dataset import Samples
from minidl.data.loader import Loader
from minidl.distributed import share, size, world
from minidl.ir.dtypes import FLOAT32, Array
from minidl.support.sizes import ceil_div
from minidl.training import run_folder
from minidl.training.classifier import Classifier

FEWEST_FOR_STATISTICS = 16  # Batch norm is synchronised where a usual share has fewer samples.


@contextmanager
def claimed(path: Path | None, resume: bool) -> Iterator[tuple[Path, bool]]:
    """Yield the folder that rank 0 has claimed, and whether a run has begun in it."""
    with ExitStack() as stack:
        folder = stack.enter_context(run_folder.claimed(path, resume)) if world.leads() else Path()
        begun = world.broadcast(np.array(run_folder.holds_run(folder)))
        yield Path(world.broadcast_text(str(folder))), bool(begun)


class SharesLoader(Loader):
    """Gives this rank's share of each batch."""

    def _plan(self, epoch: int) -> list[Array]:
        plan = super()._plan(epoch)
        shares = {count: share(count) for count in set(map(len, plan))}
        return [rows[shares[len(rows)]] for rows in plan]


def too_small_for_batch_norm(batch_sizes: Sequence[int]) -> bool:
    return size() > 1 and (max(batch_sizes) < FEWEST_FOR_STATISTICS * size() or min(batch_sizes) < 2 * size())


def evaluator(
    classifier: Classifier, summarised: Compiled, samples: Samples, batch_size: int, workers: int | None
) -> Callable[[Callable[[], None]], Array]:
    """Return a function that summarises every sample once, with the statistics of rank 0, which are the ones saved."""
    rows = share(len(samples))
    own = samples.take(rows)
    loader = Loader(own, ceil_div(batch_size, size()), device=classifier._device, workers=workers) if len(own) else None

    def summarise(between: Callable[[], None]) -> Array:
        if loader is not None and size() == 1:
            return classifier._summaries(loader, summarised, between)
        world.broadcast_variables(variable for variable in classifier.model.variables() if not variable.trainable)
        # The ranks' numbers of batches differ, so they do nothing together between batches.
        found = np.zeros((0, 0)) if loader is None else classifier._summaries(loader, summarised)
        summaries = np.zeros((len(samples), int(world.all_gather(np.array(found.shape[1])).max())), FLOAT32)
        summaries[rows, : found.shape[1]] = found
        world.add_up(summaries)
        return summaries

    return summarise
