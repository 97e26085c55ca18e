"""What a save costs training, as the loop itself sees it."""

import statistics
from collections import deque


class SaveCost:
    """Compares the steps that run beside a save with those that do not. Steps are slower even when nothing waits."""

    def __init__(self) -> None:
        self._quiet_s: deque[float] = deque(maxlen=15)
        self._costs_s: deque[float] = deque(maxlen=5)
        self._beside: deque[tuple[float, float]] = deque(maxlen=1000)  # each step's time, and how much of it we held
        self._held_s = 0.0
        self._is_saving = False
        self.seconds: float | None = None

    def on_save(self) -> None:
        self._is_saving = True

    def on_boundary(self, step_s: float, total_held_s: float, is_saving: bool) -> None:
        """Note a step. `total_held_s` is for how long training has been held up so far."""
        held_s = total_held_s - self._held_s
        self._held_s = total_held_s
        if self._is_saving:
            self._beside.append((step_s, held_s))
            if not is_saving:
                self._on_save_ended()
        elif step_s:
            self._quiet_s.append(step_s)

    def _on_save_ended(self) -> None:
        held_s = sum(held for _, held in self._beside)
        usual_s = statistics.median(self._quiet_s or [0])
        # A step that takes over twice as long has done something else, such as an evaluation.
        slower_s = sum(took - held - usual_s for took, held in self._beside if 0 < took - held < 2 * usual_s)
        self._costs_s.append(held_s + max(slower_s, 0))
        self.seconds = statistics.median_low(self._costs_s)
        self._is_saving = False
        self._beside.clear()
