"""Batches on a device, read and sent there while it works on earlier ones."""

from __future__ import annotations

import itertools
import math
import time
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from minidl.core.conversion import as_array
from minidl.core.device import Buffer, Device, strided
from minidl.core.device import device as find_device
from minidl.core.tensor import Tensor, upload
from minidl.data.dataset import Samples, batches, shuffled_batches
from minidl.data.images import decoders
from minidl.data.lazy import Lazy
from minidl.data.readers import Readers
from minidl.ir import bounds
from minidl.ir.dtypes import INT32, Array, as_dtype
from minidl.ir.layout import Order, channels_last, completed, moving_axes, row_major
from minidl.ir.spec import Spec
from minidl.ops.gathering import taken
from minidl.support import tree
from minidl.support.arguments import integer
from minidl.support.errors import ArgumentError, DTypeError, FileError, ShapeError

RESIDENT_BYTES = 2**30
# Samples travel in blocks of whole batches, so that small batches share the cost of a transfer.
BLOCK_BYTES, BLOCK_BATCHES = 2**23, 16
BLOCKS_AHEAD = 4
GATHERED_BYTES = 2**26  # A block has this size where it is gathered on the device.
BYTES_FOR_A_THREAD = 2**21  # Copying less than this from memory is not worth waking another thread.


def _sample_order(rows: Array | Lazy) -> Order:
    """Return the order in which samples lie in memory, with the samples' own axis outermost."""
    rank = len(rows.shape)
    if isinstance(rows, Lazy):  # Images are decoded a pixel at a time.
        return channels_last(rank) if rank == 4 else row_major(rank)
    return completed([axis for axis in moving_axes(rows.shape, rows.strides) if axis], rank)


class _Field:
    """One of the arrays that a loader feeds, with a row for each sample."""

    def __init__(self, rows: Array | Lazy) -> None:
        self.rows, self.lazy = rows, isinstance(rows, Lazy)
        # Blocks get the layout in which the samples already lie, so that filling one is a plain copy.
        self.row = Spec.dense((1, *rows.shape[1:]), as_dtype(rows.dtype), _sample_order(rows))
        # A single number for each sample, such as a class, is sent for a whole epoch at once, and not in blocks.
        self.in_blocks = self.lazy or (len(rows.shape) > 1 and self.row.size > 0)

    def spec(self, count: int) -> Spec:
        return self.row.resized((count, *self.row.shape[1:]))


class _Arranged(NamedTuple):
    """An epoch's rows, batch by batch, and on the device all of them in order, with their draws and small fields."""

    plan: list[Array]
    order: Tensor
    draws: Tensor
    small: dict[_Field, Tensor]


Block = dict[_Field, Tensor]


class Loader:
    """Feeds samples to a device, by default the best there is, in bounded memory.

    `samples` is an array with a row for each sample, a tuple or dict of such arrays, or a part of a data set. Each
    loop over the loader is the next epoch. Its batches have the same structure and dtypes; those of a data set are
    (inputs, labels), and 8-bit images are still uint8. With a `seed` they are shuffled, in an order that depends only
    on that and the epoch. `workers` read at once: by default one for each core, but only one for a user's own object.
    With 0, no process is started.
    """

    def __init__(
        self,
        samples: Any,
        batch_size: int,
        *,
        device: str | Device | None = None,
        seed: int | None = None,
        workers: int | None = None,
    ) -> None:
        arrays, self._structure = tree.flatten(_as_arrays(samples))
        self._count, self._fields = _common_length(arrays), list(map(_Field, arrays))
        self._large = [field for field in self._fields if field.in_blocks]
        self._sample_bytes = sum(field.row.nbytes for field in self._large)
        foreign = any(isinstance(array, Lazy) and array.foreign for array in arrays)
        usual = 1 if foreign else decoders.default_workers()
        self._batch_size = integer("the batch size", batch_size)
        self._device, self._seed = find_device(device), None if seed is None else integer("a seed", seed, least=0)
        self._workers = usual if workers is None else integer("the number of workers", workers, least=0)
        if self._workers > decoders.MOST_WORKERS:
            raise ArgumentError(f"the number of workers must be at most {decoders.MOST_WORKERS}, but got {workers}.")
        self._stays = self._device.asynchronous and not foreign and self._sample_bytes * self._count <= RESIDENT_BYTES
        self._resident: Block | None = None
        self._upcoming: dict[int, _Arranged] = {}
        self._loops = itertools.count(1)
        self._seconds_waited = 0.0  # So long was spent waiting for samples to be read.
        if any(isinstance(array, Lazy) and array.get is None for array in arrays):
            weakref.finalize(self, decoders.release)

    def __len__(self) -> int:
        return len(batches(self._count, self._batch_size))

    def __iter__(self) -> Generator[Any]:
        return self.epoch(next(self._loops))

    def epoch(self, number: int, *, start: int = 0, draws: bool = False) -> Generator[Any]:
        """The batches of an epoch, skipping the first `start` of them. Epochs are numbered from 1.

        With `draws`, each is a tuple with one more item: a random int32 of at least 0 for each sample, to augment it
        with.
        """
        number, start = integer("the epoch", number), integer("start", start, least=0)
        arranged = self._upcoming.get(number) or self._arranged(number)
        done, plan = sum(map(len, arranged.plan[:start])), arranged.plan[start:]
        if not plan:
            return
        # Each field's rows on the device, and the position in the epoch at which they begin.
        at_hand = {field: (_Rows(tensor), 0) for field, tensor in arranged.small.items()}
        blocks, all_draws = self._blocks(plan, gathered=self._stays), _Rows(arranged.draws)
        arrivals = self._gathered(blocks, arranged.order, done) if self._stays else self._streamed(blocks)
        with closing(arrivals):
            for block, arrived in zip(blocks, arrivals, strict=True):
                at_hand |= {field: (_Rows(tensor), done) for field, tensor in arrived.items()}
                sources = [at_hand[field] for field in self._fields]
                for count in map(len, block):
                    batch = self._structure.unflatten(rows.at(done - first, count) for rows, first in sources)
                    if draws:
                        batch = (*(batch if isinstance(batch, tuple) else [batch]), all_draws.at(done, count))
                    yield batch
                    done += count
        if self._seed is None:
            self._upcoming = {number: arranged}
        else:
            self._upcoming = {number + 1: self._arranged(number + 1)}  # The device is still busy meanwhile.

    def _arranged(self, epoch: int) -> _Arranged:
        generator = np.random.default_rng(np.random.SeedSequence(self._seed or 0, spawn_key=[epoch, 1]))
        order, draws = np.concatenate(plan := self._plan(epoch)), generator.integers(2**31, size=self._count)
        small = {
            field: upload(np.asarray(field.rows[order], field.row.dtype), self._device)
            for field in self._fields
            if not field.in_blocks
        }
        return _Arranged(plan, upload(order, self._device), upload(draws[order].astype(INT32), self._device), small)

    def _plan(self, epoch: int) -> list[Array]:
        """The rows of each batch. Nothing else here assumes that they cover the set, or are of one size."""
        if self._seed is None:
            return [np.arange(rows.start, rows.stop) for rows in batches(self._count, self._batch_size)]
        return shuffled_batches(self._count, self._batch_size, self._seed, epoch)

    def _blocks(self, plan: list[Array], gathered: bool) -> list[list[Array]]:
        batch_bytes = self._batch_size * self._sample_bytes or 1
        size = max(GATHERED_BYTES // batch_bytes if gathered else min(BLOCK_BYTES // batch_bytes, BLOCK_BATCHES), 1)
        return [plan[first : first + size] for first in range(0, len(plan), size)]

    def _gathered(self, blocks: Sequence[list[Array]], order: Tensor, first: int) -> Generator[Block]:
        """Blocks taken from a copy of the whole set that stays on the device."""
        if self._resident is None:
            self._resident = self._uploaded()
        for size in (sum(map(len, block)) for block in blocks):
            rows = _Rows(order).at(first, size)
            yield {
                field: _tensor(field.spec(size), self._device, taken(whole, rows)._storage, whole._bounds)
                for field, whole in self._resident.items()
            }
            first += size

    def _uploaded(self) -> Block:
        """The whole of each large field on the device, as a flat row of values for each sample."""
        device, count, done = self._device, self._count, 0
        buffers = {field: device.allocate(count * field.row.nbytes) for field in self._large}
        blocks = self._blocks([np.arange(rows.start, rows.stop) for rows in batches(count, 64)], gathered=False)
        known: dict[_Field, list[bounds.Bounds | None]] = {field: [] for field in self._large}
        for block, arrived in zip(blocks, self._streamed(blocks), strict=True):
            for field, tensor in arrived.items():
                known[field].append(tensor._bounds)
                device.copy(buffers[field].part(done * field.row.nbytes, tensor._spec.nbytes), tensor._storage)
            done += sum(map(len, block))
        return {
            field: _tensor(Spec((count, field.row.size), field.row.dtype), device, buffer, bounds.hull(known[field]))
            for field, buffer in buffers.items()
        }

    def _streamed(self, blocks: Sequence[list[Array]]) -> Generator[Block]:
        """While the device works on one block, the next is on its way, and threads fill pinned memory with more."""
        device, threads = self._device, max(self._workers, 1)
        largest = max(sum(map(len, block)) for block in blocks)
        stages = itertools.cycle(
            [{field: device.pinned(largest * field.row.nbytes) for field in self._large} for _ in blocks[:BLOCKS_AHEAD]]
        )
        waiting, filling = (
            map(np.concatenate, blocks),
            deque[tuple[dict[_Field, Array], int, list[Callable[[], None]]]](),
        )

        def fill(count: int) -> None:
            for rows in itertools.islice(waiting, count):
                stage, reads = next(stages), []
                for field, memory in stage.items():
                    out = strided(memory, 0, field.spec(len(rows)))
                    worthwhile = threads if field.lazy else out.nbytes // BYTES_FOR_A_THREAD + 1
                    shares = min(threads, len(rows), worthwhile) or 1
                    for part in zip(np.array_split(rows, shares), np.array_split(out, shares), strict=True):
                        reads.append(readers.start(partial(self._read, field.rows, *part)))
                filling.append((stage, len(rows), reads))

        def send() -> Iterator[Block]:
            while filling:
                (stage, count, reads), start = filling.popleft(), time.perf_counter()
                for wait in reads:
                    wait()
                self._seconds_waited += time.perf_counter() - start
                block = {}
                for field, memory in stage.items():
                    spec = field.spec(count)
                    known = None if device.on_host else bounds.worth_noting(strided(memory, 0, spec))
                    block[field] = _tensor(spec, device, device.allocate(spec.nbytes), known)
                    device.send(block[field]._storage, memory[: spec.nbytes])
                yield block

        readers, sent = Readers(threads), send()
        try:
            fill(BLOCKS_AHEAD)
            arriving = next(sent, None)
            while arriving is not None:
                device.await_sent()
                fill(1)  # This refills the stage that has just been emptied.
                arrived, arriving = arriving, next(sent, None)
                yield arrived
        finally:
            readers.stop()
            device.await_sent()

    def _read(self, array: Array | Lazy, rows: Array, out: Array) -> None:
        if not isinstance(array, Lazy):
            out[...] = array[rows]
        elif array.get is None and self._workers and len(array) >= decoders.FEWEST_FILES:
            errors = decoders.decode_elsewhere(array.keys[rows].tolist(), out, array.decoding)
            if error := next(filter(None, errors), None):
                raise FileError(error)
        else:
            array[rows].read_into(out)


def _as_arrays(given: Any) -> Any:
    """The same tuples and dicts, with an array in the place of whatever can be read as one."""
    if isinstance(given, Samples):
        return _as_arrays((given.inputs, given.labels))
    if isinstance(given, Mapping):
        return {name: _as_arrays(item) for name, item in given.items()}
    if isinstance(given, tuple):
        items = map(_as_arrays, given)
        return given._make(items) if hasattr(given, "_make") else tuple(items)
    if isinstance(given, list) and given and (isinstance(given[0], tuple) or len(getattr(given[0], "shape", ())) > 0):
        raise ArgumentError(
            "a list of arrays could be the samples, or their inputs and labels. Join samples with numpy.stack, and "
            "give several arrays as a tuple or a dict."
        )
    try:
        array = given if isinstance(given, np.ndarray | Lazy) else as_array(given)
        as_dtype(array.dtype)
    except DTypeError:
        array = None
    if array is None or not array.shape:
        got = f"an array of {given.dtype}" if isinstance(given, np.ndarray) and given.shape else f"{given!r:.80}"
        raise ArgumentError(
            "a Loader takes arrays of numbers, tuples and dicts of them, or samples such as data.load(...).training, "
            f"but got {got}."
        )
    return array


def _common_length(arrays: Sequence[Array | Lazy]) -> int:
    lengths = list(map(len, arrays))
    if len(set(lengths)) > 1:
        raise ShapeError(f"each of a Loader's arrays needs a row for each sample, but their lengths are {lengths}.")
    if not any(lengths):
        raise ArgumentError("a Loader needs at least one sample, but got none.")
    return lengths[0]


def _tensor(spec: Spec, device: Device, buffer: Buffer, known: bounds.Bounds | None) -> Tensor:
    tensor = Tensor(spec, device, buffer)
    tensor._bounds = known
    return tensor


class _Rows:
    """Cuts a tensor into runs of rows, which share its memory where they are aligned as the device needs."""

    def __init__(self, whole: Tensor) -> None:
        spec, sample = whole._spec, whole.shape[1:]
        self._spec_of = cache(lambda count: spec.resized((count, *sample)))
        self._device, self._buffer, self._bounds = whole.device, whole._storage, whole._bounds
        self._row_bytes = math.prod(sample) * whole.dtype.itemsize

    def at(self, first: int, count: int) -> Tensor:
        buffer = part = self._buffer.part(first * self._row_bytes, count * self._row_bytes)
        if part.address % self._device.alignment:
            self._device.copy(buffer := self._device.allocate(part.nbytes), part)
        return _tensor(self._spec_of(count), self._device, buffer, self._bounds)
