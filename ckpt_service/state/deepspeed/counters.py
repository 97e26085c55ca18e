"""What an engine counts: its steps and samples, and its loss scale."""

from typing import Any

from ckpt_service.state.deepspeed import kinds
from ckpt_service.state.deepspeed.transient import is_accumulating

_COUNTS = ("global_steps", "global_samples", "skipped_steps", "micro_steps")
_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class Counters:
    """The settings stay those of the live engine, and so does a scale that is not dynamic."""

    def __init__(self, engine: Any) -> None:
        self.engine = engine

    def state_dict(self) -> dict[str, Any]:
        engine = self.engine
        state = {name: getattr(engine, name) for name in _COUNTS}
        state["gradient_accumulation_steps"] = engine.gradient_accumulation_steps()
        state["is_accumulating"] = is_accumulating(engine)
        if scaler := self._dynamic_scaler():
            state["loss_scale"] = {name: getattr(scaler, name) for name in _SCALE}
        if scaler := self._autocast_scaler():
            state["autocast_scale"] = scaler.state_dict()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        engine = self.engine
        for name in _COUNTS:
            setattr(engine, name, state[name])
        # A loop that sets the boundaries itself, as Accelerate does, leaves a count that says nothing of them.
        is_misled = is_accumulating(engine) and not state["is_accumulating"]
        if is_misled or state["gradient_accumulation_steps"] != engine.gradient_accumulation_steps():
            self._open_window()
        if scaler := self._dynamic_scaler():
            vars(scaler).update(state.get("loss_scale", {}))
        if (scaler := self._autocast_scaler()) and state.get("autocast_scale"):
            scaler.load_state_dict(state["autocast_scale"])

    def start_at(self, step: int) -> None:
        """Go on from a checkpoint that no engine has saved."""
        engine = self.engine
        engine.global_steps = step
        engine.global_samples = step * engine.train_batch_size()
        engine.skipped_steps = 0
        self._open_window()

    def _open_window(self) -> None:
        """The engine finds the end of a window of accumulation by dividing this count."""
        engine = self.engine
        engine.micro_steps = engine.global_steps * engine.gradient_accumulation_steps()

    def _dynamic_scaler(self) -> Any:
        fields = getattr(kinds.wrapper_of(self.engine), "__dict__", {})
        if getattr(fields.get("loss_scaler"), "dynamic", False):
            return fields["loss_scaler"]
        if getattr(fields.get("loss_scale_config"), "dynamic_loss_scale", False):
            return fields["loss_scale_config"]
        return None

    def _autocast_scaler(self) -> Any:
        in_wrapper = getattr(self.engine.optimizer, "torch_autocast_gradscaler", None)
        return in_wrapper or self.engine.torch_autocast_z0_gradscaler
