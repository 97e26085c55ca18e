"""Whether the keeper spreads a save's upload, and telling it to stop that once somebody waits."""

from collections.abc import Callable
from enum import Enum, auto


class _Pace(Enum):
    FULL_SPEED = auto()  # from the start
    SPREAD = auto()
    HURRIED = auto()  # it was to be spread


class UploadPace:
    """Any thread may call `hurry`, before the upload has begun or after."""

    def __init__(self, spread_s: float) -> None:
        self._spread_s = spread_s
        self._pace = _Pace.SPREAD if spread_s else _Pace.FULL_SPEED
        self._tell_to_hurry: Callable[[], None] | None = None

    @property
    def spread_s(self) -> float:
        """Over how long an upload that begins now is spread."""
        if self._pace is _Pace.SPREAD:
            return self._spread_s
        return 0

    def on_begin(self, tell_to_hurry: Callable[[], None]) -> None:
        self._tell_to_hurry = tell_to_hurry
        if self._pace is _Pace.HURRIED:
            tell_to_hurry()

    def hurry(self) -> None:
        if self._pace is not _Pace.SPREAD:
            return
        self._pace = _Pace.HURRIED
        if self._tell_to_hurry:
            self._tell_to_hurry()
