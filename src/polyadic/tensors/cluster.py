"""The block store for a Dask array whose chunks stay on the workers of a cluster.

Each worker's chunks form one group, so an operation costs one task and one small result per
worker, whatever the number of chunks. Tasks depend only on chunks that Dask can recompute and on
caches, so a failed worker loses nothing.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import batched
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np
from dask.array.core import slices_from_chunks
from dask.base import annotate
from dask.task_spec import Task, TaskRef
from distributed import Client, futures_of

from polyadic.kernels.arrays import HostArray
from polyadic.kernels.products import are_passes_compiled, enable_compiled_passes
from polyadic.kernels.threads import (
    bind_thread_count,
    map_ordered,
    single_blas_thread,
    split_evenly,
)
from polyadic.tensors.blocks import (
    BlockOperation,
    ModeMatrices,
    PartialResult,
    Region,
    TensorBlock,
    combine_results,
    select_rows,
)
from polyadic.tensors.stores import BlockMapper, choose_block_shape

#: Below this many cells a chunk's call overhead exceeds its arithmetic, so chunks are merged.
MIN_CHUNK_CELLS = 1 << 18
#: A task needs all its chunks at once, and Dask spills above this fraction of a worker's memory.
_TASK_MEMORY_FRACTION = 0.6
#: The size of the cached partial products, relative to that of their chunks.
_CACHE_FRACTION = 0.25
#: The number of results that the scheduler and the client hold at a time.
_GATHER_BATCH_SIZE = 16


class WorkerSlot(NamedTuple):
    """The worker that runs a task, and the threads that the task may use."""

    address: str
    thread_count: int


class BlockGroup:
    """The blocks of one task, renumbered as a tensor of only the ``rows`` that they cover."""

    def __init__(self, client: Client, slot: WorkerSlot, blocks: Sequence[TensorBlock]) -> None:
        self.slot, self.blocks = slot, blocks
        by_mode = zip(*(block.region for block in blocks), strict=True)
        self.rows = [np.unique(np.r_[tuple(set(extents))]) for extents in by_mode]
        local = _Opaque([replace(b, key=None, region=self._renumber(b.region)) for b in blocks])
        affinity = {"workers": [slot.address], "allow_other_workers": True}
        self._state = client.submit(_Opaque.get_self, local, pure=False, **affinity)
        self.inputs = [TaskRef(future.key) for future in (self._state, *(b.key for b in blocks))]

    def _renumber(self, region: tuple[slice, ...]) -> tuple[slice, ...]:
        pairs = zip(self.rows, region, strict=True)
        return tuple(slice(*rows.searchsorted([e.start, e.stop]).tolist()) for rows, e in pairs)


type Assignment = tuple[WorkerSlot, Sequence[TensorBlock]]


class ClusterStore:
    """Blocks whose keys are futures, grouped by the worker that holds them."""

    def __init__(
        self, client: Client, shape: tuple[int, ...], assignments: Sequence[Assignment]
    ) -> None:
        self.shape, self._client = shape, client
        nonempty = [(slot, [b for b in blocks if 0 not in b.shape]) for slot, blocks in assignments]
        self._groups = [BlockGroup(client, slot, blocks) for slot, blocks in nonempty if blocks]

    def reduce_blocks(
        self, operation: BlockOperation, matrices: ModeMatrices
    ) -> list[PartialResult]:
        groups = {f"polyadic-{uuid4().hex}": group for group in self._groups}
        graph = {
            key: Task(key, _GroupRequest(operation, matrices, group).run, *group.inputs)
            for key, group in groups.items()
        }
        addresses = {key: [group.slot.address] for key, group in groups.items()}
        # A client sends at most one message in 10 ms. So all tasks go in one graph, and the
        # previous futures stay alive until it is sent.
        with annotate(workers=addresses.get, allow_other_workers=True):
            self._futures = self._client.get(graph, list(graph), sync=False)
        batches = batched(self._futures, _GATHER_BATCH_SIZE, strict=False)
        results = (result.content for batch in batches for result in self._client.gather(batch))
        regions = (group.rows for group in self._groups)
        return combine_results(self.shape, zip(regions, results, strict=True))

    def map_blocks(self, function: BlockMapper, shape: tuple[int, ...]) -> ClusterStore:
        assignments = [(group.slot, list(map(function, group.blocks))) for group in self._groups]
        return ClusterStore(self._client, shape, assignments)


def create_cluster_store(client: Client, array: Any) -> ClusterStore:
    """Persist a Dask array on the cluster, and group its chunks by worker."""
    if math.prod(array.chunksize) < MIN_CHUNK_CELLS:
        modes = range(array.ndim)
        steps = choose_block_shape(array.shape, array.chunksize, modes, 4 * MIN_CHUNK_CELLS)
        array = array.rechunk(tuple(steps))
    array = client.persist(array)
    futures = {future.key: future for future in futures_of(array)}
    for future in futures.values():
        if error := future.exception():  # This waits for the chunk, but does not fetch it.
            raise error
    holders = client.who_has(list(futures.values()))
    blocks_by_address: dict[str, list[TensorBlock]] = defaultdict(list)
    regions = slices_from_chunks(array.chunks)
    for index, region in zip(np.ndindex(*array.numblocks), regions, strict=True):
        future = futures[(array.name, *index)]
        blocks_by_address[min(holders[future.key], default="")].append(TensorBlock(future, region))
    workers = client.scheduler_info(n_workers=-1)["workers"]
    assignments: list[Assignment] = []
    for address, blocks in blocks_by_address.items():
        assignments += assign_blocks(blocks, array.itemsize, address, workers.get(address, {}))
    return ClusterStore(client, array.shape, assignments)


def assign_blocks(
    blocks: list[TensorBlock], itemsize: int, address: str, worker: dict[str, Any]
) -> list[Assignment]:
    """Make one task of a worker's blocks or, if they would spill, one-thread tasks that fit."""
    thread_count = worker.get("nthreads", 1)
    max_bytes = _TASK_MEMORY_FRACTION * (worker.get("memory_limit") or math.inf)
    total_bytes = itemsize * sum(math.prod(block.shape) for block in blocks)
    if total_bytes <= max_bytes:
        return [(WorkerSlot(address, thread_count), blocks)]
    count = min(thread_count * math.ceil(2 * total_bytes / max_bytes), len(blocks))
    return [(WorkerSlot(address, 1), blocks[span]) for span in split_evenly(len(blocks), count)]


class _Opaque:
    """A wrapper that stops Dask from traversing and rebuilding lists, tuples and dictionaries."""

    def __init__(self, content: Any) -> None:
        self.content = content

    def get_self(self) -> _Opaque:
        return self


class _GroupRequest:
    """An operation on one group of blocks, with that group's rows of the matrices."""

    def __init__(
        self, operation: BlockOperation, matrices: ModeMatrices, group: BlockGroup
    ) -> None:
        self.operation, self.matrices = operation, select_rows(matrices, group.rows)
        self.shape, self.thread_count = list(map(len, group.rows)), group.slot.thread_count
        self.is_compiled = are_passes_compiled()

    def run(self, blocks: _Opaque, *chunks: HostArray) -> _Opaque:
        def process_block(index: int) -> tuple[Region, list[PartialResult]]:
            block: TensorBlock = blocks.content[index]
            chunk, cache_bytes = chunks[index], _CACHE_FRACTION * chunks[index].itemsize
            return block.apply_operation(self.operation, lambda: chunk, self.matrices, cache_bytes)

        results = map_ordered(
            process_block, range(len(chunks)), min(self.thread_count, len(chunks))
        )
        with enable_compiled_passes() if self.is_compiled else single_blas_thread:
            job = bind_thread_count(self.thread_count, combine_results, self.shape, results)
            return _Opaque(job())
