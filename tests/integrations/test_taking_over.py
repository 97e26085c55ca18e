"""What `save_pretrained` and the stock Trainer write restores into the live model that they wrote it from."""

import copy

import pytest
import torch
import transformers
from peft import IA3Config, LoraConfig, get_peft_model
from torch.optim.lr_scheduler import LambdaLR

from ckpt_service import CheckpointError, Source
from ckpt_service.interop.formats.lazy import LazyTensor
from ckpt_service.interop.matching.conversions import _Traced
from ckpt_service.interop.matching.foreign import Foreign
from tests.support import zoo
from tests.support.frameworks.trainer import build
from tests.support.local import Checkpointer
from tests.support.zoo import assert_same

SIZES = {"vocab_size": 8, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
MORE = {
    "mixtral": {"num_key_value_heads": 2, "num_local_experts": 11},
    "qwen2_moe": {"num_key_value_heads": 2, "moe_intermediate_size": 4, "shared_expert_intermediate_size": 4},
    "vit": {"image_size": 4, "patch_size": 2},
}


def tiny(kind, seed):
    torch.manual_seed(seed)
    family = transformers.AutoModel if kind == "vit" else transformers.AutoModelForCausalLM
    return family.from_config(transformers.AutoConfig.for_model(kind, **SIZES, **MORE.get(kind, {})))


def restore(state, source):
    with Checkpointer("unused", state, read_only=True) as ckpt:
        return ckpt.restore(source)


@pytest.mark.parametrize("kind", ["mixtral", "qwen2_moe", "gpt_neox", "vit"])
def test_a_model_whose_names_save_pretrained_converts(tmp_path, kind):
    (saved := tiny(kind, 0)).save_pretrained(tmp_path)
    notes = restore({"model": (model := tiny(kind, 1))}, tmp_path).notes
    assert_same(model.state_dict(), saved.state_dict())
    assert any("save_pretrained" in note for note in notes)


def test_experts_that_were_split_on_disk_restore_into_shards(cpu_ranks, tmp_path):
    def scenario(rank):
        model = zoo.wrap(rank, tiny("mixtral", 1), "fsdp2")
        rank.restore({"model": model}, tmp_path)
        return zoo.whole(model)

    (saved := tiny("mixtral", 0)).save_pretrained(tmp_path)
    assert_same(cpu_ranks(2, scenario)[1], zoo.whole(saved))


def test_a_traced_conversion_moves_the_elements_that_the_real_one_does():
    def convert(first, second):
        joined = torch.cat([torch.stack([first, second], dim=-1), torch.stack([second, first], dim=2)], dim=1)
        return torch.split(torch.chunk(torch.transpose(joined, dim0=0, dim1=-1), 3, dim=1)[1], [1, 2], dim=2)[1]

    real = torch.rand(2, 3, 4).unbind()
    traced = convert(*(_Traced(LazyTensor.of(tensor)) for tensor in real))
    assert torch.equal(Foreign("", 0, [], False)._read(traced.lazy), convert(*real))


@pytest.mark.parametrize("config", [LoraConfig(use_dora=True, modules_to_save=["lm_head"]), IA3Config()])
def test_an_adapter_folder_fills_the_adapter_and_leaves_the_base(tmp_path, config):
    saved, model = (get_peft_model(tiny("llama", 0), copy.deepcopy(config)) for _ in range(2))
    for parameter in saved.parameters():
        parameter.data += torch.rand_like(parameter) * parameter.requires_grad
    saved.save_pretrained(tmp_path)
    assert any("only the adapter" in note for note in restore({"model": model}, tmp_path).notes)
    assert_same(model.state_dict(), saved.state_dict())
    with pytest.raises(CheckpointError, match="missing from the checkpoint"):
        restore({"model": get_peft_model(tiny("llama", 0), LoraConfig(target_modules="all-linear"))}, tmp_path)


def test_a_trainers_folder_with_peft_has_the_optimizer_and_groups_that_do_not_fit_its_scheduler_are_refused(tmp_path):
    (stock := build(transformers.Trainer, tmp_path, lora=True, max_steps=3)).train()
    fresh = build(transformers.Trainer, tmp_path, lora=True, max_steps=3)
    fresh.create_optimizer_and_scheduler(3)
    state, before = {"model": fresh.model, "optimizer": fresh.optimizer}, zoo.whole(fresh.model)
    in_one_group = torch.optim.AdamW([parameter for parameter in fresh.model.parameters() if parameter.requires_grad])
    with pytest.raises(CheckpointError, match=r"number of parameter groups.*saved with 2, here 1"):
        unfit = {"optimizer": in_one_group, "scheduler": LambdaLR(in_one_group, lambda _: 1)}
        restore(state | unfit, Source(tmp_path / "checkpoint-3"))
    assert_same(zoo.whole(fresh.model), before)
    assert restore(state | {"scheduler": fresh.lr_scheduler}, tmp_path / "checkpoint-3").step == 3
    assert_same(zoo.whole(fresh.model, fresh.optimizer), zoo.whole(stock.model, stock.optimizer))
