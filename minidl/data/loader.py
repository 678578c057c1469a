"""Batches on a device, read and sent there while it works on earlier ones."""

from __future__ import annotations

import itertools
import math
import time
import weakref
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

import numpy as np

from minidl.core.arguments import integer
from minidl.core.conversion import upload
from minidl.core.device import Device, strided
from minidl.core.device import device as find_device
from minidl.core.errors import ArgumentError, FileError
from minidl.core.spec import INT32, Array, Spec
from minidl.core.tensor import Tensor
from minidl.data import decoders
from minidl.data.dataset import Lazy, Samples, batches, shuffled_batches
from minidl.ops.indexing import rows_at

RESIDENT_BYTES = 2**30
# Samples travel in blocks of whole batches, so that small batches share the cost of a transfer.
BLOCK_BYTES, BLOCK_BATCHES = 2**23, 16
BLOCKS_AHEAD = 4
GATHERED_BYTES = 2**26  # a block's size where it is gathered on the device


class _Arranged(NamedTuple):
    """An epoch's rows, batch by batch, and on the device all of them in order, with their labels and draws."""

    plan: list[Array]
    order: Tensor
    labels: Tensor
    draws: Tensor


class Loader:
    """Feeds samples to a device, by default the best there is, in bounded memory.

    Each loop over it is the next epoch, in batches of (inputs, labels); 8-bit images are still uint8. With a `seed`
    they are shuffled, in an order that depends only on that and the epoch. `workers` read at once: by default one for
    each core, but only one for a user's own object. With 0, no process is started.
    """

    def __init__(
        self,
        samples: Samples,
        batch_size: int,
        *,
        device: str | Device | None = None,
        seed: int | None = None,
        workers: int | None = None,
    ) -> None:
        if not isinstance(samples, Samples) or not len(samples):
            raise ArgumentError(f"a Loader takes samples, such as data.load(...).training, but got {samples!r:.80}.")
        inputs = samples.inputs
        foreign = isinstance(inputs, Lazy) and inputs.foreign
        usual = 1 if foreign else decoders.default_workers()
        self._samples, self._batch_size = samples, integer("the batch size", batch_size)
        self._device, self._seed = find_device(device), None if seed is None else integer("a seed", seed, least=0)
        self._workers = usual if workers is None else integer("the number of workers", workers, least=0)
        if self._workers > decoders.MOST_WORKERS:
            raise ArgumentError(f"the number of workers must be at most {decoders.MOST_WORKERS}, but got {workers}.")
        # The layout in which the samples already lie, so that filling a block is a plain copy.
        lying = Spec.row_major if isinstance(inputs, np.ndarray) and inputs.flags.c_contiguous else Spec
        self._row = lying((1, *inputs.shape[1:]), inputs.dtype)
        self._stays = self._device.asynchronous and not foreign and self._row.nbytes * len(samples) <= RESIDENT_BYTES
        self._resident: Tensor | None = None
        self._upcoming: dict[int, _Arranged] = {}
        self._loops = itertools.count(1)
        self._seconds_waited = 0.0  # for samples that had not been read yet
        if samples.files is not None:
            weakref.finalize(self, decoders.release)

    def __len__(self) -> int:
        return len(batches(len(self._samples), self._batch_size))

    def __iter__(self) -> Generator[tuple[Tensor, ...]]:
        return self.epoch(next(self._loops))

    def epoch(self, number: int, *, start: int = 0, draws: bool = False) -> Generator[tuple[Tensor, ...]]:
        """The batches of this epoch, counted from 1, but for the first `start` of them.

        With `draws`, each has a third item: a random int32 of at least 0 for each sample, to augment it with.
        """
        number, start = integer("the epoch", number), integer("start", start, least=0)
        arranged = self._upcoming.get(number) or self._arranged(number)
        done, plan = sum(map(len, arranged.plan[:start])), arranged.plan[start:]
        if not plan:
            return
        beside = [_Rows(arranged.labels), _Rows(arranged.draws)] if draws else [_Rows(arranged.labels)]
        blocks = self._blocks(plan, gathered=self._stays)
        arrivals = self._gathered(blocks, arranged.order, done) if self._stays else self._streamed(blocks)
        with closing(arrivals):
            for block, inputs in zip(blocks, map(_Rows, arrivals), strict=True):
                first = done
                for count in map(len, block):
                    yield inputs.at(done - first, count), *(each.at(done, count) for each in beside)
                    done += count
        if self._seed is None:
            self._upcoming = {number: arranged}
        else:
            self._upcoming = {number + 1: self._arranged(number + 1)}  # while the device still has steps to run

    def _arranged(self, epoch: int) -> _Arranged:
        generator = np.random.default_rng(np.random.SeedSequence(self._seed or 0, spawn_key=[epoch, 1]))
        order, draws = np.concatenate(plan := self._plan(epoch)), generator.integers(2**31, size=len(self._samples))
        listed = order, self._samples.labels[order], draws[order].astype(INT32)
        return _Arranged(plan, *(upload(array, self._device) for array in listed))

    def _plan(self, epoch: int) -> list[Array]:
        """The rows of each batch. Nothing else here assumes that they cover the set, or are of one size."""
        if self._seed is None:
            return [np.arange(rows.start, rows.stop) for rows in batches(len(self._samples), self._batch_size)]
        return shuffled_batches(len(self._samples), self._batch_size, self._seed, epoch)

    def _blocks(self, plan: list[Array], gathered: bool) -> list[list[Array]]:
        batch_bytes = self._batch_size * self._row.nbytes
        size = max(GATHERED_BYTES // batch_bytes if gathered else min(BLOCK_BYTES // batch_bytes, BLOCK_BATCHES), 1)
        return [plan[first : first + size] for first in range(0, len(plan), size)]

    def _spec(self, count: int) -> Spec:
        return self._row._replace(shape=(count, *self._row.shape[1:]))

    def _gathered(self, blocks: Sequence[list[Array]], order: Tensor, first: int) -> Generator[Tensor]:
        """From a copy of the whole set that stays on the device, as a row of values for each sample."""
        device, count = self._device, len(self._samples)
        if self._resident is None:
            whole, done = device.allocate(count * self._row.nbytes), 0
            for block in self._streamed(self._blocks([np.arange(count)[r] for r in batches(count, 64)], False)):
                device.copy(whole.part(done, block._spec.nbytes), block._storage)
                done += block._spec.nbytes
            self._resident = Tensor(Spec((count, self._row.size), self._row.dtype), device, whole)
        for size in (sum(map(len, block)) for block in blocks):
            yield Tensor(self._spec(size), device, rows_at(self._resident, _Rows(order).at(first, size))._storage)
            first += size

    def _streamed(self, blocks: Sequence[list[Array]]) -> Generator[Tensor]:
        """While the device works on one block, the next is on its way, and threads fill pinned memory with more."""
        from concurrent.futures import Future, ThreadPoolExecutor

        device, threads = self._device, max(self._workers, 1)
        largest = max(sum(map(len, block)) for block in blocks) * self._row.nbytes
        stages = itertools.cycle([device.pinned(largest) for _ in blocks[:BLOCKS_AHEAD]])
        waiting, filling = map(np.concatenate, blocks), deque[tuple[Array, Spec, list[Future[None]]]]()

        def fill(count: int) -> None:
            for rows in itertools.islice(waiting, count):
                stage, spec = next(stages), self._spec(len(rows))
                # Copying from memory is so quick that a thread needs a good share to be worth waking.
                shares = min(threads, len(rows), threads if self._lazy else spec.nbytes // 2**21 + 1) or 1
                parts = zip(np.array_split(rows, shares), np.array_split(strided(stage, 0, spec), shares), strict=True)
                filling.append((stage, spec, [pool.submit(self._read, *part) for part in parts]))

        def send() -> Iterator[Tensor]:
            while filling:
                (stage, spec, reads), start = filling.popleft(), time.perf_counter()
                for read in reads:
                    read.result()
                self._seconds_waited += time.perf_counter() - start
                block = Tensor(spec, device, device.allocate(spec.nbytes))
                device.send(block._storage, stage[: spec.nbytes])
                yield block

        pool, sent = ThreadPoolExecutor(threads, "minidl-loader"), send()
        try:
            fill(BLOCKS_AHEAD)
            arriving = next(sent, None)
            while arriving is not None:
                device.await_sent()
                fill(1)  # the stage that has just been emptied
                arrived, arriving = arriving, next(sent, None)
                yield arrived
        finally:
            pool.shutdown(cancel_futures=True)
            device.await_sent()

    @property
    def _lazy(self) -> bool:
        return isinstance(self._samples.inputs, Lazy)

    def _read(self, rows: Array, out: Array) -> None:
        inputs, files = self._samples.inputs, self._samples.files
        if files is not None and self._workers and len(files) >= decoders.FEWEST_FILES:
            if error := next(filter(None, decoders.decode_elsewhere(files[rows].tolist(), out)), None):
                raise FileError(error)
        elif isinstance(inputs, Lazy):
            inputs[rows].read_into(out)
        else:
            out[...] = inputs[rows]


class _Rows:
    """Cuts a tensor into runs of rows, which share its memory where they are aligned as the device needs."""

    def __init__(self, whole: Tensor) -> None:
        (_, *self._sample), self._dtype, self._layout = whole._spec
        self._device, self._buffer = whole.device, whole._storage
        self._row_bytes = math.prod(self._sample) * whole.dtype.itemsize

    def at(self, first: int, count: int) -> Tensor:
        buffer = part = self._buffer.part(first * self._row_bytes, count * self._row_bytes)
        if part.address % self._device.alignment:
            self._device.copy(buffer := self._device.allocate(part.nbytes), part)
        return Tensor(Spec((count, *self._sample), self._dtype, self._layout), self._device, buffer)
