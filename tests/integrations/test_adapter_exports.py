"""An exported adapter is the one that `save_pretrained` of the live model writes, or the export fails."""

import dataclasses
import runpy
import sys

import peft
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model, inject_adapter_in_model
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM

from ckpt_service import list_checkpoints
from tests.support.offline import command, restore
from tests.support.pretrained import (
    assert_same_adapter,
    assert_same_tensors,
    by_accelerate,
    by_config,
    by_loop,
    by_trainer,
    logits,
    nudge,
    save,
    tiny,
    tokenizer,
)
from tests.support.processes import ROOT

TASK = {"task_type": "CAUSAL_LM"}
ENDS = ("embed_tokens", "lm_head")  # PEFT changes a list that it is given


def lora(*targets, **more):
    return LoraConfig(r=2, target_modules=["q_proj", *targets], **TASK | more)


def base_in(folder, vocabulary=8, **more):
    """Give a function that opens one base model, with new random rows for any added tokens."""
    tiny(attention_bias=True, **more).save_pretrained(folder / "base")

    def opened():
        model = AutoModelForCausalLM.from_pretrained(folder / "base")
        if vocabulary != 8:
            model.resize_token_embeddings(vocabulary, mean_resizing=False)
        return model

    return opened


ADDED = {"vocabulary": 12}
TIED = {"tie_word_embeddings": True}
ADAPTERS = {
    "plain": (lora, {}),
    "DoRA, all biases": (lambda: lora(use_dora=True, bias="all", modules_to_save=["lm_head"]), {}),
    "on the embedding": (lambda: lora("embed_tokens", bias="lora_only"), {}),
    "added tokens": (lora, ADDED),
    "added tokens, tied": (lora, ADDED | TIED),
    "added tokens, on both ends": (lambda: lora(*ENDS), ADDED),
    "added tokens, copies of both ends": (lambda: lora(modules_to_save=[*ENDS]), ADDED),
    "tied copies": (lambda: lora(modules_to_save=[*ENDS], ensure_weight_tying=True), TIED),
    "some tokens, tied": (lambda: lora(trainable_token_indices=[3, 5]), TIED),
    "VeRA": (lambda: peft.VeraConfig(r=4, target_modules=["q_proj", "v_proj"], **TASK), {}),
    "IA3": (lambda: peft.IA3Config(**TASK), {}),
}


@pytest.mark.sweep(
    "plain-by_trainer",
    "DoRA, all biases-by_loop",
    "on the embedding-by_loop",
    "added tokens, tied-by_loop",
    "tied copies-by_loop",
    "VeRA-by_loop",
)
@pytest.mark.parametrize("job", [by_loop, by_trainer])
@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_is_that_of_save_pretrained_and_restores(tmp_path, kind, job):
    config, options = ADAPTERS[kind]
    base = base_in(tmp_path, **options)
    model = get_peft_model(base(), config())
    command("export", job(tmp_path, model), tmp_path / "ours")
    model.save_pretrained(tmp_path / "stock")
    assert_same_adapter(tmp_path / "ours", tmp_path / "stock")
    assert torch.equal(logits(PeftModel.from_pretrained(base(), tmp_path / "ours")), logits(model))
    fresh = get_peft_model(base(), config())
    restore({"model": fresh}, tmp_path / "stock", only=["model"])
    assert torch.equal(logits(fresh), logits(model))


@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_with_only_a_config_in_the_state(tmp_path, kind):
    config, options = ADAPTERS[kind]
    base = base_in(tmp_path, **options)
    model = get_peft_model(base(), config())
    command("export", by_config(tmp_path, model, model.active_peft_config.to_dict()), tmp_path / "ours")
    assert torch.equal(logits(PeftModel.from_pretrained(base(), tmp_path / "ours")), logits(model))


# Whichever of these a kind of adapter has make it fit the tiny model.
SMALL = {
    **{"target_modules": ["q_proj", "v_proj"], "feedforward_modules": [], "token_indices": [1], "r": 2},
    **{"num_virtual_tokens": 2, "encoder_hidden_size": 4, "adapter_len": 2, "adapter_layers": 1, "total_step": 10},
    **{"vector_length": 4, "n_frequency": 8, "oft_block_size": 0, "boft_block_size": 4, "block_size": 4},
    **{"group_size": 4, **TASK},
}
OWN_OPTIONS = {
    "LN_TUNING": {"target_modules": ["norm"]},
    "TRAINABLE_TOKENS": {"target_modules": ["embed_tokens"]},
    "ADALORA": {"r": 8},
    "ADAPTION_PROMPT": {"target_modules": None},
}
REFUSED = {"CARTRIDGE", "CPT", "P_TUNING", "SHIRA"}
# One needs scikit-learn, and the other is made of saved adapters.
KINDS = sorted({kind.value for kind in peft.PEFT_TYPE_TO_CONFIG_MAPPING} - {"ADAMSS", "XLORA"})


@pytest.mark.slow
@pytest.mark.sweep("LORA", "IA3", "ADALORA", "PREFIX_TUNING", "TRAINABLE_TOKENS")
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_adapter_is_exact_or_refused(tmp_path, kind):
    config = peft.PEFT_TYPE_TO_CONFIG_MAPPING[kind]
    options = {field.name: SMALL[field.name] for field in dataclasses.fields(config) if field.name in SMALL}
    model = get_peft_model(base_in(tmp_path)(), config(**options | OWN_OPTIONS.get(kind, {})))
    run = by_loop(tmp_path, model)
    if kind in REFUSED:
        assert "only PEFT's save_pretrained" in command("export", run, tmp_path / "ours", status=1)
    else:
        command("export", run, tmp_path / "ours")
        model.save_pretrained(tmp_path / "stock")
        assert_same_adapter(tmp_path / "ours", tmp_path / "stock")


def added(model, _):
    model.add_adapter(lora(modules_to_save=["lm_head"]), "mine")
    return model


def loaded(model, folder):
    model.load_adapter(str(folder), is_trainable=True)
    return model


WAYS = {
    "under a name": lambda model, _: get_peft_model(model, lora(), "mine"),
    "from_pretrained": lambda model, folder: PeftModel.from_pretrained(model, folder, is_trainable=True),
    "add_adapter": added,
    "load_adapter": loaded,
    "injected": lambda model, _: inject_adapter_in_model(lora(), model),
}


@pytest.mark.sweep(
    "under a name-by_trainer",
    "from_pretrained-by_accelerate",
    "add_adapter-by_accelerate",
    "load_adapter-by_accelerate",
    "injected-by_accelerate",
)
@pytest.mark.parametrize("job", [by_accelerate, by_trainer])
@pytest.mark.parametrize("way", WAYS)
def test_each_way_of_adding_an_adapter(tmp_path, way, job):
    base = base_in(tmp_path)
    nudge(get_peft_model(base(), lora())).save_pretrained(tmp_path / "earlier")
    model = WAYS[way](base(), tmp_path / "earlier")
    run = job(tmp_path, model)
    command("export", run, tmp_path / "ours", "--format=peft")
    assert not torch.equal(logits(base()), logits(model))
    assert torch.equal(logits(PeftModel.from_pretrained(base(), tmp_path / "ours")), logits(model))
    if way != "injected":  # whose save_pretrained knows nothing of the adapter
        model.save_pretrained(tmp_path / "stock")
        assert_same_adapter(tmp_path / "ours", next((tmp_path / "stock").rglob("adapter_config.json")).parent)
    fresh = WAYS[way](base(), tmp_path / "earlier")
    restore({"model": fresh}, tmp_path / "ours")
    assert torch.equal(logits(fresh), logits(model))
    assert "already has an adapter" in command("export", run, tmp_path / "ours", status=1)


def test_an_adapter_of_a_model_of_diffusers_opens_in_both_loaders(tmp_path):
    import diffusers

    def base():
        torch.manual_seed(0)
        blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
        return diffusers.UNet2DConditionModel(8, norm_num_groups=2, cross_attention_dim=4, **blocks)

    def output(model):
        return model.eval()(torch.ones(1, 4, 8, 8), 1, torch.ones(1, 2, 4)).sample

    model = base()
    model.add_adapter(LoraConfig(r=2, lora_alpha=6, target_modules=["to_q", "conv1"]))
    command("export", by_loop(tmp_path, model), tmp_path / "ours")
    model.save_lora_adapter(tmp_path / "stock")
    assert_same_tensors(
        *(load_file(tmp_path / name / "pytorch_lora_weights.safetensors") for name in ("ours", "stock"))
    )
    opened = base()
    opened.load_lora_adapter(tmp_path / "ours", prefix=None, weight_name="pytorch_lora_weights.safetensors")
    assert torch.equal(output(opened), output(model))
    assert torch.equal(output(PeftModel.from_pretrained(base(), tmp_path / "ours")), output(model))


def test_several_adapters(tmp_path):
    model = get_peft_model(base_in(tmp_path)(), lora(modules_to_save=["lm_head"]))
    model.add_adapter("ref", lora("v_proj", lora_alpha=3))
    run = by_loop(tmp_path, model)
    model.save_pretrained(tmp_path / "stock")
    command("export", run, tmp_path / "all")
    command("export", run, tmp_path / "one", "--adapter=ref")
    assert_same_adapter(tmp_path / "all", tmp_path / "stock")
    assert_same_adapter(tmp_path / "all/ref", tmp_path / "stock/ref")
    assert_same_adapter(tmp_path / "one", tmp_path / "stock/ref")
    assert "it has default, ref" in command("export", run, tmp_path / "none", "--adapter=other", status=1)


def test_the_active_adapter_of_a_model_of_transformers_is_at_the_top(tmp_path):
    model = base_in(tmp_path)()
    model.add_adapter(lora())
    model.add_adapter(lora("v_proj"), "second")
    command("export", by_loop(tmp_path, model), tmp_path / "ours")
    model.save_pretrained(tmp_path / "stock")
    assert_same_adapter(tmp_path / "ours", tmp_path / "stock")
    assert (tmp_path / "ours/default/adapter_config.json").exists()


@pytest.mark.parametrize(("targets", "options"), [([], {}), (["embed_tokens"], ADDED)])
def test_embeddings_that_are_not_the_base_models_go_along(tmp_path, targets, options):
    base = base_in(tmp_path, **options)
    model = get_peft_model(base(), lora(*targets))
    model.get_input_embeddings().requires_grad_()
    command("export", by_loop(tmp_path, model), tmp_path / "ours")
    assert torch.equal(logits(PeftModel.from_pretrained(base(), tmp_path / "ours")), logits(model))


def test_the_adapter_of_a_model_inside_a_module_of_the_users(tmp_path):
    model = get_peft_model(base_in(tmp_path)(), lora())
    outer = nn.ModuleDict({"net": model, "teacher": tiny().requires_grad_(False)})
    outer.peft_config = lora()
    command("export", by_loop(tmp_path, outer), tmp_path / "ours")
    model.save_pretrained(tmp_path / "stock")
    assert_same_adapter(tmp_path / "ours", tmp_path / "stock")

    outer["head"] = nn.Linear(2, 2)
    command("export", save(tmp_path / "more", {"model": outer}), tmp_path / "all")
    assert torch.equal(load_file(tmp_path / "all/model.safetensors")["head.weight"], outer["head"].weight)


def test_a_folder_of_pefts_own_is_passed_on(tmp_path):
    nudge(get_peft_model(base_in(tmp_path)(), lora())).save_pretrained(tmp_path / "stock")
    command("export", tmp_path / "stock", tmp_path / "ours")
    assert_same_adapter(tmp_path / "ours", tmp_path / "stock")


def test_what_no_adapter_can_hold_is_refused(tmp_path):
    thawed = get_peft_model(tiny(), lora())
    thawed.get_base_model().model.norm.requires_grad_()
    encoded = get_peft_model(tiny(), peft.PromptEncoderConfig(num_virtual_tokens=2, encoder_hidden_size=4, **TASK))
    for words, model in (("lack weights", thawed), ("learns a prompt", encoded), ("no config of an", tiny())):
        run = save(tmp_path / words, {"model": model})
        assert words in command("export", run, tmp_path / "ours", "--format=peft", status=1)
    assert not (tmp_path / "ours").exists()


def pruned():
    model = get_peft_model(tiny(), peft.AdaLoraConfig(init_r=2, total_step=4, target_modules=["q_proj"]))
    model.active_peft_config.rank_pattern = {"model.layers.0.self_attn.q_proj.lora_E.default": [True, False]}
    return model


def with_config(kind, **options):
    return lambda: get_peft_model(tiny(), kind(**options, **TASK))


COMPUTED = [
    pruned,
    with_config(peft.PrefixTuningConfig, num_virtual_tokens=2, prefix_projection=True, encoder_hidden_size=4),
    with_config(peft.VBLoRAConfig, vector_length=4, save_only_topk_weights=True),
]


@pytest.mark.parametrize("make", COMPUTED)
def test_an_adapter_that_peft_computes_is_refused_with_or_without_a_card(tmp_path, make):
    model = make()
    before = model.active_peft_config.to_dict()
    for run in (by_loop(tmp_path / "card", model), by_config(tmp_path, model, before)):
        assert "cannot be exported" in command("export", run, tmp_path / "ours", status=1)
    assert model.active_peft_config.to_dict() == before


def test_all_weights_of_a_model_with_an_adapter_do_not_pass_for_a_model(tmp_path):
    model = get_peft_model(tiny(), lora())
    command("export", by_trainer(tmp_path, model), tmp_path / "ours", "--format=safetensors")
    assert_same_tensors(load_file(tmp_path / "ours/model.safetensors"), model.state_dict())
    assert not (tmp_path / "ours/config.json").exists()


def test_the_lora_example_trains_resumes_and_exports(tmp_path, monkeypatch):
    tiny().save_pretrained(tmp_path / "base")
    tokenizer("the", "of").save_pretrained(tmp_path / "base")
    for steps in (2, 4):
        options = "--model", tmp_path / "base", "--steps", steps, "--adapter", tmp_path / str(steps)
        monkeypatch.setattr(sys, "argv", ["", *map(str, [tmp_path / "out", *options])])
        model = runpy.run_path(ROOT / "examples/trainer_lora.py")["main"]()
    checkpoints = list_checkpoints(tmp_path / "out/ckpt-service")
    assert [(info.step, bool(info.base)) for info in checkpoints] == [(2, False), (4, True)]
    exported = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), tmp_path / "4")
    assert torch.equal(logits(exported), logits(model.cpu()))
