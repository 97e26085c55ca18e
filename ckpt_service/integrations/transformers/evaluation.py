"""The loaders that a Trainer keeps between evaluations. Their workers draw a seed only once, and go on from it."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from ckpt_service.integrations.patching import iterated_by
from ckpt_service.integrations.places.prepared import UNREAD, Place, Reading


class EvaluationLoaders:
    def __init__(self, patches: ExitStack) -> None:
        self._patches = patches
        self._places: dict[str, Place] = {}
        self._saved: dict[str, Any] = {}

    def watch(self, name: str, loader: Any) -> None:
        if name in self._places or not hasattr(loader, "base_dataloader"):
            return
        place = Place(loader)
        self._places[name] = place
        if name in self._saved:
            place.load_state_dict(self._saved[name])

        def read(iterate: Callable[[], Iterator[Any]]) -> Iterator[Any]:
            return place.read(Reading(), iterate)

        self._patches.enter_context(iterated_by(loader, read))

    def state_dict(self) -> dict[str, Any]:
        return self._saved | {name: place.state_dict(None) for name, place in self._places.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved = state
        for name, place in self._places.items():
            place.load_state_dict(state.get(name, UNREAD))
