"""What an engine holds between steps and no checkpoint has: accumulated gradients, and gathered parameters."""

from typing import Any

from ckpt_service.state.deepspeed import kinds
from ckpt_service.state.deepspeed.kinds import is_a


def is_accumulating(engine: Any) -> bool:
    """Whether a backward pass has run since the last update."""
    if not engine.managed_gradient_accumulation():
        return bool(engine._unmanaged_backward_count)
    if engine._is_gradient_accumulation_boundary is not None:  # as Accelerate sets it before each pass
        return not engine._is_gradient_accumulation_boundary
    return bool(engine.micro_steps % engine.gradient_accumulation_steps())


def release(engine: Any) -> None:
    """Call it before a restore writes. The next pass then starts from the partitions, and from no gradient."""
    if engine.zero_optimization_partition_weights():
        engine.optimizer.empty_partition_cache()
        for parameter in engine.module.parameters():
            parameter.ds_secondary_tensor = None
    engine.losses = None
    engine._unmanaged_backward_count = 0
    if engine._is_gradient_accumulation_boundary is False:
        engine.set_gradient_accumulation_boundary(True)
    if not kinds.has_masters(engine):
        return
    wrapper = kinds.wrapper_of(engine)
    wrapper.zero_grad()
    if is_a(wrapper, kinds.ZERO_3) and wrapper.offload_optimizer:
        wrapper.reset_cpu_buffers()
    if is_a(wrapper, kinds.ZERO_1_AND_2):
        _drop_partitioned_gradients(wrapper)


def relink(engine: Any) -> None:
    """Call it after a restore, which may have given the optimizer new tensors. `safe_get_*` read views of those."""
    wrapper = kinds.wrapper_of(engine)
    has_views = is_a(wrapper, kinds.ZERO_1_AND_2) or is_a(wrapper, kinds.ZERO_1_BF16)
    if has_views and kinds.has_masters(engine):
        wrapper._relink_hp_params_optimizer_state()


def _drop_partitioned_gradients(wrapper: Any) -> None:
    wrapper.micro_step_id = -1
    wrapper._release_preflattened_grad_buffers()
    for number in list(wrapper.averaged_gradients):
        wrapper.averaged_gradients[number] = None
    for number in list(wrapper.all_grad_tensors):
        wrapper.all_grad_tensors[number] = None
    if wrapper.cpu_offload:
        wrapper.reset_cpu_buffers()
        wrapper._offload_accumulated_param_ids.clear()
        wrapper._offload_partition_only_param_ids.clear()
        wrapper._offload_unpublished_param_ids.clear()
