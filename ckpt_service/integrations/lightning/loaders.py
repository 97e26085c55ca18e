"""The loaders of Lightning's training loop, or of its validation loop: how they were made, and where they are."""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.trainer.states import RunningStage

from ckpt_service.integrations.patching import iterated_by, replaced, wrapped
from ckpt_service.integrations.places.bookmark import Bookmark, moved
from ckpt_service.integrations.places.generators import batch_size_of
from ckpt_service.state import random_states


class Loaders:
    def __init__(self, loop: Any, stage: Any, patches: ExitStack) -> None:
        self._loop = loop
        self._trainer = loop.trainer
        self._stage = stage
        self._is_training = stage is RunningStage.TRAINING
        self._combined: Any = None
        self._patch = patches.enter_context(ExitStack())
        self.bookmarks: list[Bookmark] = []
        self._made_with: dict[str, Any] | None = None  # all that the hook that gives them may have gone by
        self._is_remaking = False
        self.is_held = False  # while the loops are not yet where a restore has put them
        patches.enter_context(wrapped(loop, "setup_data", self._set_up))
        if self._is_training:  # its last call before it starts an iterator
            patches.enter_context(wrapped(loop, "_load_combined_loader_states", self._watch))

    def _set_up(self, set_up: Callable[[], None]) -> None:
        loop = self._loop
        if self._is_training:
            is_stale = loop._should_reload_train_dl
        else:
            is_stale = loop._should_reload_val_dl
        if self.is_held or not (is_stale or loop._combined_loader is None):
            return
        self._made_with = {"epoch": self._trainer.current_epoch, "random_states": random_states.capture()}
        if datamodule := self._trainer.datamodule:
            with suppress(Exception), random_states.preserved():  # its state may be that of a loader to come
                self._made_with["datamodule"] = copy.deepcopy(datamodule.state_dict())
        set_up()
        self._made_with["reloaded_at"] = getattr(loop, self._reload_field)
        if not self._is_training and loop._combined_loader is not None:
            self._watch(lambda: None)

    @property
    def _reload_field(self) -> str:
        if self._is_training:
            return "_last_train_dl_reload_epoch"
        return "_last_val_dl_reload_epoch"

    def _watch(self, call: Callable[[], None]) -> None:
        call()
        self._patch.close()
        self._combined = self._loop._combined_loader
        known = {id(bookmark.loader): bookmark for bookmark in self.bookmarks}
        loaders = self._combined.flattened
        # The fetcher reads ahead if it has no other way to tell the last batch.
        ahead = 0
        if self._is_training and any(sized_len(loader) is None for loader in loaders):
            ahead = 1
        self.bookmarks = []
        for loader in loaders:
            bookmark = known.pop(id(loader), None)
            if bookmark is None:
                bookmark = Bookmark(loader, ahead)
            self.bookmarks.append(bookmark)
        self._patch.enter_context(iterated_by(self._combined, self._iterate))

    def _iterate(self, iterate: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        stand_ins: list[Any] = self.bookmarks
        if self._is_remaking:
            stand_ins = list(map(_Unread, self.bookmarks))
        with replaced(self._combined, _flattened=stand_ins):
            return iterate()

    @property
    def batch_size(self) -> int:
        """That of the first loader, on one rank."""
        if not self.bookmarks:
            return 1
        return batch_size_of(self.bookmarks[0].loader)

    def state_dict(self, is_mid_epoch: bool) -> dict[str, Any]:
        state: dict[str, Any] = {"made_with": self._made_with, "batch_size": self.batch_size}
        ahead = None
        if is_mid_epoch:
            fetcher = self._loop._data_fetcher
            ahead = len(getattr(fetcher, "batches", ()))
            state["taken"] = fetcher.fetched - ahead
            state["consumed"] = list(getattr(self._combined._iterator, "_consumed", ()))
        return state | {"bookmarks": [bookmark.state_dict(ahead) for bookmark in self.bookmarks]}

    def remake(self, state: dict[str, Any]) -> None:
        """Ask for the loaders again, in the circumstances in which the job that saved did. Nothing is read."""
        loop = self._loop
        made_with = state["made_with"]
        loop._combined_loader = None
        self._made_with = None
        if made_with is None:
            self.bookmarks = []
            return
        if made_with.get("datamodule") and self._trainer.datamodule:
            self._trainer.datamodule.load_state_dict(copy.deepcopy(made_with["datamodule"]))
        with self._as_when(made_with), replaced(self, is_held=False, _is_remaking=True):
            loop.setup_data()
        self._made_with = made_with
        setattr(loop, self._reload_field, made_with["reloaded_at"])

    @contextmanager
    def _as_when(self, made_with: dict[str, Any]) -> Iterator[None]:
        epochs = self._trainer.fit_loop.epoch_progress.current
        with (
            random_states.preserved(),
            replaced(epochs, processed=made_with["epoch"], completed=made_with["epoch"]),
            replaced(self._trainer.state, stage=self._stage),
        ):
            random_states.put_back(made_with["random_states"])
            yield

    def go_to(self, state: dict[str, Any], batches: int | None = None) -> None:
        """Put the loaders where they were. With `batches`, that many of their present size are skipped instead."""
        for bookmark, saved in zip(self.bookmarks, state["bookmarks"], strict=False):
            if batches is not None and saved["pass"] and "loader" not in saved:
                saved = moved(saved, _position_after(batches, bookmark, self._combined._mode))
            bookmark.load_state_dict(saved)
        if "taken" not in state:
            return
        if batches is None:
            taken = state["taken"]
        else:
            taken = batches
        fetcher = self._loop._data_fetcher
        iter(fetcher)
        # The loop adds the batches that it has counted.
        fetcher.fetched += taken - self._loop.epoch_loop.batch_progress.current.ready
        self._combined._iterator._idx += taken
        if state["consumed"]:
            self._combined._iterator._consumed = list(state["consumed"])


def _position_after(batches: int, bookmark: Bookmark, mode: str) -> int:
    length = sized_len(bookmark.loader)
    if batches and length and mode == "max_size_cycle":
        return (batches - 1) % length + 1
    return batches


class _Unread:
    """Has a loader's length, and no batch."""

    def __init__(self, bookmark: Bookmark) -> None:
        self._length = functools.partial(len, bookmark)

    def __len__(self) -> int:
        return self._length()

    def __iter__(self) -> Iterator[Any]:
        return iter(())
