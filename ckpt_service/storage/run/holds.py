"""Keeping a checkpoint from being deleted while it is read or restored."""

import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ckpt_service.errors import StorageError
from ckpt_service.storage.run.marks import IntentMarkers, Purpose, reader
from ckpt_service.storage.run.run import Attempt, Run, place_of
from ckpt_service.storage.run.standing import Standings
from ckpt_service.storage.stores import Folder

# A reader that was killed holds its checkpoint for this long.
LEASE_S = 300


class Hold:
    """Marks a checkpoint, and renews the mark for as long as this process lives and has not let go."""

    def __init__(self, markers: IntentMarkers, purpose: Purpose, attempt: Attempt) -> None:
        self._markers = markers
        self._marker = purpose, [attempt]
        self._is_over = threading.Event()
        markers.add(*self._marker)
        self._renewer = threading.Thread(target=self._renew, name="ckpt-hold", daemon=True)
        self._renewer.start()

    def release(self) -> None:
        self.let_lapse()
        self._renewer.join()
        with suppress(StorageError):
            self._markers.remove(*self._marker)

    def let_lapse(self) -> None:
        """Leave the mark, which then counts for a bounded time."""
        self._is_over.set()

    def _renew(self) -> None:
        while not self._is_over.wait(LEASE_S / 3):
            with suppress(StorageError):
                self._markers.add(*self._marker)


def hold_for_reading(folder: Folder, owner: str | None = None) -> Hold | None:
    """Hold a checkpoint, if it lies in a run that this process may write to."""
    if (place := place_of(folder)) is None:
        return None
    markers = IntentMarkers(place[0], owner or reader(uuid.uuid4().hex, LEASE_S))
    with suppress(StorageError):
        if not markers.lack_folder():
            return Hold(markers, Purpose.READING, place[1])
    return None


@contextmanager
def held(folder: Folder) -> Iterator[None]:
    hold = hold_for_reading(folder)
    try:
        yield
    finally:
        if hold:
            hold.release()


def is_gone(folder: Folder) -> bool:
    """Whether a checkpoint of a run has been deleted. Its manifest goes first, so a missing file is then no damage."""
    place = place_of(folder)
    return place is not None and not place[0].is_committed(place[1])


def is_too_late(folder: Folder) -> bool:
    """Whether a checkpoint was on its way out before it was held."""
    place = place_of(folder)
    return place is not None and (is_being_deleted(*place) or is_gone(folder))


def is_being_deleted(run: Run, attempt: Attempt) -> bool:
    """Ask once a mark of your own is written."""
    if attempt not in IntentMarkers(run).held(Purpose.DELETING):
        return False
    # Nobody goes on to delete the latest checkpoint or the latest good one, whatever mark they have left on it.
    newest = Standings(run).back_to_good()
    return run.folder_of(attempt).url not in [info.path for info in newest[:1] + newest[-1:]]
