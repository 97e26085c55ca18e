"""Lightning, with its checkpoints in a run of ckpt-service.

A boundary lies just before the loop fetches a batch, when validation and schedulers have had their turn. Lightning has
no hook there, so the callback wraps a few methods of the trainer's own loops, for the length of one `fit`.
"""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import lightning
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy

from ckpt_service.errors import CheckpointError
from ckpt_service.integrations.order import Order
from ckpt_service.integrations.plugin import Accessors, loop_state, open_rank, require
from ckpt_service.rank import signals
from ckpt_service.rank.exits import is_failure
from ckpt_service.state import random_states
from ckpt_service.state.values.lifted import tensors_in

__all__ = ["CheckpointCallback"]

_FRAMEWORK = f"lightning {lightning.__version__}"
# An entry of Lightning's checkpoint with more than this in tensors is stored once, and not by each rank.
_SHARED_BYTES = 1 << 20
# A resume never reads the hyperparameters, which may be objects of any class.
_LEFT_OUT = (
    "optimizer_states",
    "hyper_parameters",
    "hparams_type",
    "datamodule_hyper_parameters",
    "datamodule_hparams_type",
)


class CheckpointCallback(Checkpoint):
    """Saves in the background, and makes `fit` go on from the run's latest checkpoint. It replaces `ModelCheckpoint`.

    Args:
        url: The run: a path or an fsspec URL that every rank reaches.
        options: Those of `Checkpointer`. With no `schedule` it saves after each epoch. It always saves at the end.
    """

    def __init__(self, url: str | os.PathLike[str], **options: Any) -> None:
        self.url, self.options = url, options

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if isinstance(trainer.strategy, DeepSpeedStrategy):
            raise CheckpointError("CheckpointCallback cannot checkpoint a DeepSpeed engine. Use FSDP instead")
        require(trainer, _FRAMEWORK, "_checkpoint_connector", "_signal_connector", "_logger_connector")
        require(trainer._checkpoint_connector, _FRAMEWORK, "_loaded_checkpoint", "_get_lightning_module_state_dict")
        require(trainer.fit_loop, _FRAMEWORK, "on_run_end", "on_iteration_done", "_data_fetcher", "_combined_loader")
        require(trainer.fit_loop.epoch_loop, _FRAMEWORK, "advance", "on_iteration_done", "batch_progress")

        def run() -> None:
            del trainer.fit_loop.run
            _Fit(trainer, self.url, self.options).run()

        trainer.fit_loop.run = run


class _Fit:
    """One call of `fit`, on one rank."""

    def __init__(self, trainer: Any, url: str | os.PathLike[str], options: dict[str, Any]) -> None:
        self._trainer, self._loop, self._options = trainer, trainer.fit_loop, options
        self._orders: list[Order] = []
        self._dumped: tuple[dict[str, Any], dict[str, Any]] | None = None
        self._own: dict[str, Any] | None = None  # what a restore has given, until the loop has taken it up
        self._shared: dict[str, Any] = {}
        self._is_over, self._metric = False, None
        optimizers = trainer.optimizers
        state = {"model": trainer.strategy.model, "optimizer": optimizers[0] if len(optimizers) == 1 else optimizers}
        state["lightning"] = loop_state(lambda: self._dump()[0], functools.partial(setattr, self, "_own"))
        state["extras"] = Accessors(lambda: self._dump()[1], functools.partial(setattr, self, "_shared"))
        if options.get("signals", True):
            trainer._signal_connector.teardown()  # its handler would end the loop with no save
        self._rank = open_rank(url, state, options)

    def run(self) -> None:
        rank, failure = self._rank, None
        try:
            rank.restore(None, None, None, True)
            self._take_up()
            self._step = self._trainer.global_step
            with ExitStack() as stack:
                stack.enter_context(_wrapped(self._trainer.strategy, "process_dataloader", self._process_loader))
                stack.enter_context(_wrapped(self._loop.epoch_loop, "advance", self._advance))
                stack.enter_context(_wrapped(self._loop, "on_run_end", self._end))
                self._loop.run()
        except BaseException as error:
            failure = error
            raise
        finally:
            for order in reversed(self._orders):
                order.remove()
            rank.close(failing=is_failure(failure))

    def _process_loader(self, process: Callable[[Any], Any], loader: Any) -> Any:
        if self._trainer.training and Order.suits(loader) and self._order_of(loader) is None:
            self._orders.append(Order(loader))
        return process(loader)

    def _advance(self, advance: Callable[[Any], None], fetcher: Any) -> None:
        trainer, rank = self._trainer, self._rank
        if not self._own and trainer.global_step != self._step:
            self._step, self._dumped = trainer.global_step, None
            metrics = self._new_metrics()
            saves_epoch = not (self._options.get("schedule") or self._loop.epoch_loop.batch_progress.current.completed)
            rank.step(self._step, None if saves_epoch else metrics)  # a score would save this step twice
            if self._own:
                self._take_up()
            elif rank.should_stop:
                if signals.received(rank):
                    rank.close()
                trainer.should_stop, self._loop.min_epochs, self._loop.epoch_loop.min_steps = True, 0, None
                raise StopIteration
            elif saves_epoch:
                rank.save(self._step, "sharded", metrics)
        if self._own:
            self._find_place(fetcher)
        advance(fetcher)

    def _end(self, end: Callable[[], None]) -> None:
        """Save before the hooks at the end of training, one of which puts averaged weights in the model."""
        if not (self._rank.should_stop or self._own):
            self._is_over, self._dumped = True, None
            self._rank.save(self._trainer.global_step, "sharded", self._new_metrics())
        self._rank.saver.fence()
        end()

    def _new_metrics(self) -> dict[str, Any] | None:
        """Give the metric that `keep` goes by, if it has been logged anew."""
        name = self._rank.session.settings.keep.metric
        before, self._metric = self._metric, self._trainer._logger_connector._callback_metrics.get(name)
        return None if name is None or self._metric is None or self._metric is before else {name: self._metric}

    def _dump(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Have Lightning make its checkpoint, but gather nothing. Returns this rank's own entries, and the others."""
        if self._dumped is None:
            trainer, connector, weights = self._trainer, self._trainer._checkpoint_connector, self._weights()
            with (
                _wrapped(connector, "_get_lightning_module_state_dict", lambda _: weights),
                _wrapped(trainer.strategy, "optimizer_state", lambda *_: {}),
            ):
                dumped = connector.dump_checkpoint(weights_only=False)
            live = [key for key, item in dumped.items() if item is weights]
            entries = {key: item for key, item in dumped.items() if key not in (*live, *_LEFT_OUT)}
            shared = {key: entries.pop(key) for key in list(entries) if _nbytes(entries[key]) > _SHARED_BYTES}
            starts = [order and order.start for order in map(self._order_of, self._loaders())]
            own = {"entries": entries, "live": live, "starts": starts, "ranks": trainer.world_size}
            self._dumped = own | {"is_over": self._is_over}, shared
        return self._dumped

    def _take_up(self) -> None:
        """Give a restored checkpoint to the module, the callbacks and the loops."""
        if not self._own:
            return
        trainer, connector = self._trainer, self._trainer._checkpoint_connector
        with random_states.preserved():
            self._random_states, live = random_states.capture(), dict.fromkeys(self._own["live"], self._weights())
            connector._loaded_checkpoint = {**self._own["entries"], **self._shared, **live}
            trainer.lightning_module.on_load_checkpoint(connector._loaded_checkpoint)
            connector.restore_datamodule()
            connector.restore_callbacks()
            connector.restore_precision_plugin_state()
            connector.restore_loops()
            connector.restore_lr_schedulers()
        connector._loaded_checkpoint, self._shared, self._dumped, self._step = {}, {}, None, trainer.global_step

    def _find_place(self, fetcher: Any) -> None:
        """Go on as if the loops had never stopped: with the next batch, and with no step of a restart."""
        assert self._own
        own, self._own, loop, trainer = self._own, None, self._loop, self._trainer
        progress = loop.epoch_loop.batch_progress.current
        batches = progress.completed * own["ranks"] // trainer.world_size
        if own["ranks"] != trainer.world_size:
            batches = min(batches, max(trainer.num_training_batches - 1, 0))
            batches -= batches % trainer.accumulate_grad_batches
            progress.ready = progress.started = progress.processed = progress.completed = batches
        starts = [] if own["is_over"] and not batches else own["starts"]
        for number, loader in enumerate(self._loaders()):
            for sampler in (
                getattr(loader, "sampler", None),
                getattr(getattr(loader, "batch_sampler", 0), "sampler", 0),
            ):
                if hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(trainer.current_epoch)  # type: ignore[union-attr]
            if order := self._order_of(loader):
                order.resume(starts[number] if number < len(starts) else None, batches)
        if not own["is_over"]:
            loop._combined_loader._load_state_dicts(
                own["entries"]["loops"]["fit_loop"]["state_dict"].get("combined_loader")
            )
        random_states.put_back(self._random_states)
        iter(fetcher)
        if not own["is_over"]:
            random_states.put_back(self._random_states)  # the epoch's iterator had been made before the save
        fetcher.fetched += batches
        for one in (loop, loop.epoch_loop, loop.epoch_loop.val_loop):
            one.on_iteration_done()

    def _weights(self) -> dict[str, Any]:
        """For the hooks. FSDP1 would gather them."""
        is_flat = isinstance(self._trainer.strategy, FSDPStrategy)
        return {} if is_flat else self._trainer.lightning_module.state_dict()

    def _loaders(self) -> list[Any]:
        return self._loop._combined_loader.flattened if self._loop._combined_loader else []

    @staticmethod
    def _order_of(loader: Any) -> Order | None:
        found = (getattr(loader, field, None) for field in ("batch_sampler", "sampler"))
        return next((item for item in found if isinstance(item, Order)), None)


def _nbytes(entry: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(entry).values())


@contextmanager
def _wrapped(owner: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Send one object's calls of a method to `wrapper`, which is given that method first."""
    before = dict(vars(owner))
    setattr(owner, name, functools.partial(wrapper, getattr(owner, name)))
    try:
        yield
    finally:
        setattr(owner, name, before[name]) if name in before else delattr(owner, name)
