"""A location whose store counts its operations, so that something can happen before or after any one of them."""

import threading
from dataclasses import dataclass, field

from ckpt_service.errors import StorageError
from ckpt_service.storage.stores.location import Location
from ckpt_service.storage.stores.store import Folder, Store


class Points:
    """Each operation has two points: just before it and just after. One process's stores share these."""

    def __init__(self):
        self._lock = threading.Lock()
        self.is_dead = False
        self.at(None, None)

    def at(self, point, event):
        """Call `event` at that point, counted from now."""
        self.passed, self._point, self._event = 0, point, event

    def fail(self):
        raise StorageError("storage failed")

    def kill(self):
        """As far as storage can tell: nothing more arrives from this process."""
        self.is_dead = True
        self.fail()

    def reach(self):
        with self._lock:
            is_due, self.passed = self.passed == self._point, self.passed + 1
        if self.is_dead:
            self.fail()
        if is_due:
            self._event()


def _counted(name):
    def operation(self, *args):
        self.points.reach()
        try:
            return getattr(self.inner, name)(*args)
        finally:
            self.points.reach()

    return operation


class CountingStore(Store):
    def __init__(self, inner, points):
        self.inner, self.points = inner, points

    put, create, get, put_file = map(_counted, ("put", "create", "get", "put_file"))
    size, read_into, names, modified_at = map(_counted, ("size", "read_into", "names", "modified_at"))
    _delete = _counted("delete")

    def delete(self, paths):
        for path in paths:
            self._delete([path])

    def remove_empty(self, path):
        if not self.points.is_dead:
            self.inner.remove_empty(path)


@dataclass(frozen=True)
class CountingLocation(Location):
    points: Points = field(default_factory=Points, compare=False)

    def open(self, *args, **options):
        folder = super().open(*args, **options)
        return Folder(CountingStore(folder.store, self.points), folder.path, folder.url)

    def beside(self, url, storage_options=None):
        return CountingLocation(**vars(super().beside(url, storage_options)), points=self.points)
