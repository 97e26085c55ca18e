"""What Transformers loads without a warning restores by default, with the values that `from_pretrained` gives."""

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import conversion_mapping
from transformers.core_model_loading import Interleave, WeightConverter

from ckpt_service import CheckpointError
from ckpt_service.interop.formats.lazy import LazyTensor
from ckpt_service.interop.matching.finding import as_step
from tests.support.offline import command, restore
from tests.support.pretrained import SIZES, assert_same_tensors, nudge, tiny


def bert(kind):
    return lambda: kind(transformers.BertConfig(**SIZES))


def gpt2(kind):
    return lambda: kind(transformers.GPT2Config(vocab_size=8, n_embd=16, n_layer=1, n_head=2, n_positions=8))


def bart():
    sizes = {
        f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
    }
    return transformers.BartForConditionalGeneration(transformers.BartConfig(vocab_size=8, d_model=8, **sizes))


def experts():
    text = SIZES | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 12, "head_dim": 8}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 16}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision | {"deepstack_visual_indexes": [0]})
    return transformers.Qwen3VLMoeForConditionalGeneration(config)


def old_norms(tensors):
    return {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): one
        for name, one in tensors.items()
    }


def transposed(tensors):
    return {name: one.transpose(1, 2) if ".experts." in name else one for name, one in tensors.items()}


def adding(name, *shape):
    return lambda tensors: tensors | {name: torch.ones(shape)}


def without(ending):
    return lambda tensors: {name: one for name, one in tensors.items() if not name.endswith(ending)}


def renaming(old, new):
    return lambda tensors: {name.replace(old, new): one for name, one in tensors.items()}


def folder_of(folder, make, edit):
    nudge(make()).save_pretrained(folder)
    edited = edit(load_file(folder / "model.safetensors"))
    save_file({name: one.contiguous() for name, one in edited.items()}, folder / "model.safetensors", {"format": "pt"})
    return folder


ENCODER = bert(transformers.BertModel)
PRETRAINING = bert(transformers.BertForPreTraining)
GPT2 = gpt2(transformers.GPT2LMHeadModel)
# The model that was saved, what is done to its file, and the model to restore into.
QUIRKS = {
    "gamma and beta": (PRETRAINING, old_norms, PRETRAINING),
    "into the base model": (PRETRAINING, old_norms, ENCODER),
    "from the base model": (gpt2(transformers.GPT2Model), adding("h.0.attn.bias", 1, 1, 8, 8), GPT2),
    "a mask": (GPT2, adding("transformer.h.0.attn.bias", 1, 1, 8, 8), GPT2),
    "positions": (ENCODER, adding("embeddings.position_ids", 1, 512), ENCODER),
    "rotary tables": (tiny, adding("model.layers.0.self_attn.rotary_emb.inv_freq", 4), tiny),
    "a missing bias": (bart, without("final_logits_bias"), bart),
    "a tie under its other name": (GPT2, renaming("transformer.wte", "lm_head"), GPT2),
    "transposed experts": (experts, transposed, experts),
    "experts as they are": (experts, dict, experts),
    "split experts into the base model": (lambda: tiny("mixtral"), dict, lambda: tiny("mixtral").model),
}


@pytest.mark.parametrize("quirk", QUIRKS)
def test_a_folder_restores_as_from_pretrained_loads_it(tmp_path, quirk):
    saved, edit, wanted = QUIRKS[quirk]
    model = wanted()
    restore({"model": model}, folder_of(tmp_path, saved, edit))
    assert_same_tensors(model.state_dict(), type(model).from_pretrained(tmp_path).state_dict())


def test_a_model_inside_a_module_of_the_users(tmp_path):
    model = ENCODER()
    notes = restore({"model": nn.ModuleDict({"net": model})}, folder_of(tmp_path, PRETRAINING, old_norms))
    assert_same_tensors(model.state_dict(), type(model).from_pretrained(tmp_path).state_dict())
    assert "base model alone: cls.predictions.bias" in notes


def test_a_tie_that_to_empty_has_broken_is_filled_on_both_sides(tmp_path):
    model = GPT2().to("meta").to_empty(device="cpu")
    assert model.lm_head.weight is not model.transformer.wte.weight
    restore({"model": model}, folder_of(tmp_path, GPT2, dict))
    assert_same_tensors(model.state_dict(), type(model).from_pretrained(tmp_path).state_dict())


def test_a_conversion_that_reorders_elements_is_computed(tmp_path, monkeypatch):
    def converters(name):
        if name == "llama":
            return [WeightConverter("self_attn.wq.weight", "self_attn.q_proj.weight", [Interleave()])]
        return known(name)

    known = conversion_mapping.get_checkpoint_conversion_mapping
    folder_of(tmp_path, tiny, renaming("q_proj", "wq"))
    monkeypatch.setattr(conversion_mapping, "get_checkpoint_conversion_mapping", converters)
    model = tiny()
    restore({"model": model}, tmp_path)
    assert_same_tensors(model.state_dict(), type(model).from_pretrained(tmp_path).state_dict())
    stored = load_file(tmp_path / "model.safetensors")["model.layers.0.self_attn.wq.weight"]
    assert not torch.equal(model.model.layers[0].self_attn.q_proj.weight, stored)


REFUSALS = {
    "not in the model": (tiny, adding("model.layers.1.mlp.up_proj.weight", 8, 16), tiny),
    "missing from the checkpoint: model.lm_head": (lambda: tiny(tie_word_embeddings=True), dict, tiny),
    "missing from the checkpoint: model.classifier": (ENCODER, dict, bert(transformers.BertForTokenClassification)),
    "under two names": (ENCODER, adding("embeddings.LayerNorm.gamma", 16), ENCODER),
    "saved as different tensors": (GPT2, adding("lm_head.weight", 8, 16), GPT2),
}


@pytest.mark.parametrize("words", REFUSALS)
def test_a_weight_that_would_be_lost_or_wrong_is_refused(tmp_path, words):
    saved, edit, wanted = REFUSALS[words]
    with pytest.raises(CheckpointError, match=words):
        restore({"model": wanted()}, folder_of(tmp_path, saved, edit))


def test_a_name_that_only_looks_stale_is_restored(tmp_path):
    saved, model = nudge(GPT2()), GPT2()
    torch.save({f"net.{name}": one for name, one in saved.state_dict().items()}, tmp_path / "net.pt")
    restore({"model": model}, tmp_path / "net.pt")
    assert_same_tensors(model.state_dict(), saved.state_dict())


@pytest.mark.parametrize("step", [1200, 1200.0, "1200", "1200.0", np.float32(1200), torch.tensor(1200.0)])
def test_a_step_is_read_however_it_was_written(tmp_path, step):
    torch.save({"model": nn.Linear(2, 2).state_dict(), "step": step}, tmp_path / "saved.pt")
    assert "step 1200 is at" in command("export", tmp_path / "saved.pt", tmp_path / "out")


def test_what_is_no_whole_number_is_no_step():
    items = 0.5, -1, True, "last", "nan", "sNaN", float("inf"), "1e999999", None, LazyTensor.of(torch.ones(2))
    assert [as_step(item) for item in items] == [None] * len(items)
