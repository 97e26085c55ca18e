"""Quantized weights and their scales resume as they do with torch."""

import pytest
import torch
from torch import nn

from ckpt_service import CheckpointError, list_checkpoints, load
from tests.support.local import saved_at
from tests.support.offline import restore
from tests.support.resuming import assert_resumes, mlp


def test_quantization_aware_training_resumes_though_its_scales_change_shape(tmp_path):
    from torch.ao import quantization

    def build():
        model = nn.Sequential(quantization.QuantStub(), mlp(), quantization.DeQuantStub())
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        optimizer = torch.optim.AdamW((model := quantization.prepare_qat(model)).parameters(), lr=0.01)
        return {"model": model, "optimizer": optimizer}, optimizer

    assert_resumes(tmp_path, build)


def test_four_bit_weights_get_their_own_scales_back(tmp_path):
    from bitsandbytes.nn import Linear4bit

    def build(kind="nf4"):
        model = nn.Sequential(
            Linear4bit(64, 64, quant_type=kind, compress_statistics=False).to("cpu"), nn.Linear(64, 2)
        )
        return {"model": model, "optimizer": (optimizer := torch.optim.AdamW(model[1].parameters()))}, optimizer

    assert assert_resumes(tmp_path, build, width=64) == []
    with pytest.raises(CheckpointError, match=r"missing from the checkpoint: model.0.weight.quant_state.\w+fp4"):
        restore(build("fp4")[0], list_checkpoints(tmp_path)[0].path)


def test_weights_of_a_subclass_that_flattens_are_restored_in_place(tmp_path):
    from torchao import quantization

    def build(seed, config):
        torch.manual_seed(seed)
        quantization.quantize_(model := mlp(32), config)
        return model

    saved, restored = (build(seed, quantization.Int8WeightOnlyConfig()) for seed in (0, 1))
    weight, path, ones = restored[0].weight, saved_at(tmp_path, {"model": saved}), torch.ones(1, 32)
    restore({"model": restored}, path)
    assert restored[0].weight is weight and torch.equal(restored(ones), saved(ones))
    (loaded := build(2, quantization.Int8WeightOnlyConfig())).load_state_dict(load(path)["model"])
    assert torch.equal(loaded(ones), saved(ones))
    with pytest.raises(CheckpointError, match=r"saved in another form .*: model.0.weight"):
        restore({"model": build(1, quantization.Int8DynamicActivationInt8WeightConfig())}, path)
