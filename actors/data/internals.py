"""What we use of Ray Data's private interfaces. It is apart from the runtime's, since Ray Data needs an extra."""

import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from typing import Any

from ray.data import DataContext, Dataset, ExecutionOptions
from ray.data._internal.block_batching.interfaces import Batch, BatchMetadata, ResolvedBlock
from ray.data._internal.block_batching.iter_batches import BatchIterator
from ray.data._internal.block_batching.util import blocks_to_batches, iter_threaded
from ray.data._internal.logical.operators import Limit, ListFiles, MapBatches, Project, ReadFiles
from ray.data._internal.logical.rules.bind_generated_id_column import BindGeneratedIdColumn
from ray.data.block import Block, _apply_batch_format
from ray.data.checkpoint import CheckpointConfig
from ray.train import DataConfig

from ckpt_service.errors import CheckpointError


def is_split(config: DataConfig, name: str) -> bool:
    return config._datasets_to_split == "all" or name in config._datasets_to_split


def execution_options(config: DataConfig, name: str) -> ExecutionOptions:
    return config._resolve_execution_options(name)


def with_generated_ids(dataset: Dataset, name: str, id_column: str) -> Dataset:
    """Have its reads add Ray's own ids, which name a file, a row group and a row."""
    dataset = Dataset.copy(dataset, _deep_copy=True)
    # Only this rule sees the config, so its path is never used.
    dataset.context.checkpoint_config = CheckpointConfig(generated_id_column=id_column, checkpoint_path="/unused")
    plan = BindGeneratedIdColumn().apply(dataset._logical_plan)
    dataset.context.checkpoint_config = None
    for source in plan.sources():
        reads = [step for step in plan.dag.post_order_iter() if isinstance(step, ReadFiles)]
        if not any(source in read.input_dependencies and _generates(read, id_column) for read in reads):
            raise CheckpointError(
                f"generate_id_column needs a dataset that comes from read_parquet, and {name!r} comes from "
                f"{source.name}. Give its rows ids, and name that column"
            )
    return Dataset._from_parent(dataset, plan)


def _generates(read: Any, id_column: str) -> bool:
    return any(column.name == id_column for column in getattr(read.scanner, "synthesized_columns", ()))


def is_drawn_afresh(dataset: Dataset, column: str) -> bool:
    """Whether the column is made by an expression such as `uuid()` or `monotonically_increasing_id()`."""
    steps = [step for step in dataset._logical_plan.dag.post_order_iter() if isinstance(step, Project)]
    return any(item.name == column and not item.is_idempotent() for step in steps for item in step.exprs)


def has_limit(dataset: Dataset) -> bool:
    return any(isinstance(step, Limit) for step in dataset._logical_plan.dag.post_order_iter())


def unseeded_choice(dataset: Dataset) -> str | None:
    """Name the operation that keeps other rows at each execution, if Ray's plan shows one."""
    for step in dataset._logical_plan.dag.post_order_iter():
        if _is_unseeded_sample(step):
            return "random_sample"
        if isinstance(step, Limit) and any(map(_is_unseeded_shuffle, step.post_order_iter())):
            return "a limit after a shuffle"
    return None


def _is_unseeded_sample(step: Any) -> bool:
    is_sample = isinstance(step, MapBatches) and "Dataset.random_sample." in getattr(step.fn, "__qualname__", "")
    return is_sample and step.fn_args[0].seed is None


def _is_unseeded_shuffle(step: Any) -> bool:
    config = getattr(step, "seed_config", None)
    if isinstance(step, ListFiles):
        config = step.shuffle_config_factory()
        if config != step.shuffle_config_factory():  # `shuffle="files"` takes its seed from the clock
            return True
    return config is not None and config.seed is None


class Execution:
    """One execution of a dataset for so many ranks. Any thread may stop it."""

    def __init__(self, name: str, dataset: Dataset, options: ExecutionOptions, world_size: int) -> None:
        self._dataset = Dataset.copy(dataset, _deep_copy=True)
        self._dataset.set_name(dataset.name or name)
        self._dataset.context.execution_options = options
        self._dataset.context.checkpoint_config = None  # Ray Train sets one when it is asked for a shard of its own
        self._world_size = world_size
        self._lock = threading.Lock()
        self._executor: Any = None
        self._is_stopped = False

    def blocks(self, epoch: int) -> Iterator[Any]:
        """Yield a reference to each block that has rows. A shuffle that Ray seeds anew each time goes by `epoch`."""
        context = self._dataset.context
        context._execution_idx = epoch
        with self._lock:
            if self._is_stopped:
                return
            DataContext._set_current(context)
            self._executor = self._dataset._create_executor()
            bundles = self._dataset._build_bundle_iterator(self._executor)
            self._executor.set_external_consumer_bytes(0)  # or it would not wait for slow ranks
        for bundle in bundles:
            self._executor.set_external_consumer_bytes(bundle.size_bytes() * self._world_size)
            yield from (entry.ref for entry in bundle.blocks if entry.metadata.num_rows)

    def stop(self) -> None:
        with self._lock:
            self._is_stopped = True
            if self._executor:
                self._executor.shutdown(force=True)

    def stats(self) -> str:
        with self._lock:
            if not self._executor:
                return ""
            return self._executor.get_stats().to_summary().to_string()


def batched(
    blocks: Iterator[Block], size: int, drop_last: bool, shuffle_rows: int | None, shuffle_seed: int | None
) -> Iterator[Block]:
    """Cut blocks into batches, through Ray's local shuffle if there is one. A thread fetches the next block."""
    with closing(iter_threaded(blocks, lambda fetched: map(ResolvedBlock, fetched))) as ahead:
        batches = blocks_to_batches(
            ahead,
            batch_size=size,
            drop_last=drop_last,
            shuffle_buffer_min_size=shuffle_rows,
            shuffle_seed=shuffle_seed,
        )
        yield from (batch.data for batch in batches)


def formatted(
    batches: Iterator[tuple[Block, Any]],
    prefetch_batches: int,
    batch_format: str | None,
    _collate_fn: Callable[[Any], Any] | None = None,
    _finalize_fn: Callable[[Any], Any] | None = None,
) -> Generator[tuple[Any, Any], None, None]:
    """Format, collate and move batches on Ray's threads, in their order. Each keeps the tag that it comes with."""
    pipeline = _Pipeline(
        batches,  # type: ignore[arg-type]
        batch_format=_apply_batch_format(batch_format),
        collate_fn=_collate_fn,
        finalize_fn=_finalize_fn,
        prefetch_batches=prefetch_batches,
    )
    with closing(pipeline._iter_batches()) as items:  # type: ignore[type-var]
        for item in items:
            yield item, pipeline.tag


class _Pipeline(BatchIterator):
    tag: Any  # of the batch that it has last yielded

    def _pipeline(self, batches: Iterator[Any]) -> Iterator[Any]:
        tagged = (Batch(BatchMetadata(at, row_ids=tag), block) for at, (block, tag) in enumerate(batches))
        return self._finalize_batches(self._restore_original_batch_order(self._format_batches(tagged)))

    @contextmanager
    def yield_batch_context(self, batch: Any) -> Iterator[None]:
        self.tag = batch.metadata.row_ids
        with super().yield_batch_context(batch):
            yield
