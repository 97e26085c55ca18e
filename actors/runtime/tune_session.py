"""What we use of Tune's private interfaces."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

from ray.train._internal.session import get_session
from ray.tune import Checkpoint
from ray.tune.result import RESULT_DUPLICATE

T = TypeVar("T")
Metrics = dict[str, Any]

# How long Tune is made to wait for a trial's function to end, once it has stopped or paused the trial.
_ENDING_S = 30.0


class TuneSession:
    """The link between a trial's function and Tune. With `reuse_actors`, one serves many trials in turn."""

    def __init__(self, session: Any) -> None:
        self._session = session
        self.filesystem = session.storage.storage_filesystem
        self.trial_path: str = session.storage.trial_fs_path

    @classmethod
    def current(cls) -> Self | None:
        session = get_session()
        if session is None or session.world_rank is not None:  # which a worker of Ray Train V1 has
            return None
        return cls(session)

    def first(self, name: str, value: T) -> T:
        """Give the first value that was given for `name` since the trial's function began."""
        key = f"ckpt_service.{name}"
        if self._session.get_state(key) is None:
            self._session.set_state(key, value)
        return self._session.get_state(key)

    def report(self, metrics: Metrics, checkpoint: Checkpoint | None) -> None:
        """Block until Tune has decided on the trial. If it stops or pauses it, this raises SystemExit."""
        type(self._session).report(self._session, metrics, checkpoint)

    def intercept(self, on_report: Callable[[Metrics, Checkpoint | None], None], on_return: Callable[[], None]) -> None:
        """Until the trial leaves this process, serve its `tune.report`, and hear when its function has returned.

        Tune also gives the function time to end. Left alone it would kill the process at once, or with `reuse_actors`
        fail the next trial after two seconds.
        """
        session = self._session

        def report(metrics: Metrics, checkpoint: Checkpoint | None = None) -> None:
            if RESULT_DUPLICATE in metrics:
                on_return()
                self.report(metrics, checkpoint)
            else:
                on_report(metrics, checkpoint)

        def finish(timeout: float | None = None) -> Any:
            del session.report
            del session.finish
            return session.finish(max(timeout or 0, _ENDING_S))

        session.report = report
        session.finish = finish
