"""Models of Transformers and PEFT export and import under each wrapper as they do bare."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM

from ckpt_service import Source
from tests.support.offline import command
from tests.support.pretrained import WORDS, assert_same_adapter, assert_same_tensors, document, logits, nudge, tiny


def fsdp1(rank, model):
    policy = ModuleWrapPolicy([nn.Linear, nn.Embedding])
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=rank.device)


def fsdp2(rank, model):
    for module in [*(inner for inner in model.modules() if is_layer(inner)), model]:
        fully_shard(module, mesh=rank.mesh(rank.size))
    return model


def compiled_ddp(rank, model):
    apply_activation_checkpointing(model, check_fn=is_layer)
    return torch.compile(DistributedDataParallel(model), backend="eager")


def is_layer(module):
    return type(module).__name__.endswith("DecoderLayer")


def adapted(base):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(12, mean_resizing=False)
    config = LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj"], modules_to_save=["lm_head"])
    return nudge(get_peft_model(model, config))


@pytest.mark.parametrize("wrap", [fsdp1, fsdp2, compiled_ddp])
def test_an_adapter_of_a_wrapped_model(cpu_ranks, tmp_path, wrap):
    def save(rank):
        return rank.save({"model": wrap(rank, adapted(tmp_path / "base"))})

    tiny().save_pretrained(tmp_path / "base")
    command("export", cpu_ranks(2, save)[0], tmp_path / "ours")
    adapted(tmp_path / "base").save_pretrained(tmp_path / "stock")
    assert_same_adapter(tmp_path / "ours", tmp_path / "stock")


@pytest.mark.parametrize("wrap", [fsdp1, fsdp2, compiled_ddp])
def test_a_folder_goes_into_a_wrapped_model_and_comes_out_again(cpu_ranks, tmp_path, wrap):
    def through(rank):
        state = {"model": wrap(rank, tiny("mixtral"))}
        rank.restore(state, Source(tmp_path / "stock"))
        if wrap is not compiled_ddp:
            state["model"](input_ids=WORDS).logits.sum().backward()
        return rank.save(state)

    model = tiny("mixtral")
    model.save_pretrained(tmp_path / "stock")
    command("export", cpu_ranks(2, through)[0], tmp_path / "ours")
    assert_same_tensors(load_file(tmp_path / "ours/model.safetensors"), model.state_dict())
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "ours")), logits(model))
    assert document(tmp_path / "ours/config.json") == document(tmp_path / "stock/config.json")
