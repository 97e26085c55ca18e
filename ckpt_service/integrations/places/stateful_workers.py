"""The random states of a StatefulDataLoader's workers, which go into its snapshots. Touches its private iterator."""

from collections.abc import Callable
from typing import Any

from torchdata.stateful_dataloader.stateful_dataloader import _StatefulMultiProcessingDataLoaderIter

from ckpt_service.integrations.patching import replaced
from ckpt_service.integrations.places.workers import InWorker, Sent

_STATES = "_ckpt_service_workers"


class _Receiving(_StatefulMultiProcessingDataLoaderIter):
    def __init__(self, loader: Any, saved: dict[str, Any] | None) -> None:
        self._states: dict[int, bytes] = {}
        if saved:
            self._states = saved[self._SNAPSHOT].get(_STATES, {})
        in_worker = InWorker(loader, self._states)
        with replaced(loader, worker_init_fn=in_worker.init, collate_fn=in_worker.collate):
            super().__init__(loader, saved)

    def _process_data(self, data: Any, *args: Any) -> Any:
        if isinstance(data, Sent):  # or else it is a worker's exception
            self._states = self._states | {data.worker: data.states}
            data = data.batch
        return super()._process_data(data, *args)

    def _update_snapshot(self, *args: Any, **kwargs: Any) -> None:
        super()._update_snapshot(*args, **kwargs)
        self._snapshot[_STATES] = self._states


def get_iterator(loader: Any, _: Callable[[], Any]) -> Any:
    """Stand in for the loader's own `_get_iterator`."""
    saved = loader.next_iter_state
    loader.next_iter_state = None
    return _Receiving(loader, saved)
