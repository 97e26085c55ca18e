"""An export opens in Hugging Face's own loaders, with the logits of the model that was trained."""

import copy
import runpy
import sys

import pytest
import torch
import transformers
from peft import IA3Config, LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast, TrainingArguments

from ckpt_service import list_checkpoints
from ckpt_service.integrations.transformers import Trainer
from tests.support.local import Checkpointer
from tests.support.offline import command
from tests.support.processes import ROOT

WORDS = torch.arange(8)[None]
SIZES = {"vocab_size": 8, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def tiny(kind="llama", **more):
    return AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **SIZES, **more))


def tokenizer():
    inner = Tokenizer(models.WordLevel({word: at for at, word in enumerate(["?", "the", "é", "of"])}, "?"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=inner)


def logits(model):
    return model.eval()(input_ids=WORDS).logits


@pytest.mark.parametrize("kind", ["llama", "mixtral", "gpt_neox"])
def test_a_whole_model_comes_with_its_generation_config_and_its_tokenizer(tmp_path, kind):
    model = tiny(kind, **{} if kind == "gpt_neox" else {"num_key_value_heads": 2})
    model.generation_config.max_new_tokens = 17
    arguments = TrainingArguments(str(tmp_path), max_steps=1, use_cpu=True, disable_tqdm=True, learning_rate=0.1)
    data = [{"input_ids": WORDS[0], "labels": WORDS[0]}]
    Trainer(model, arguments, transformers.default_data_collator, data, processing_class=tokenizer()).train()
    command("export", tmp_path / "ckpt-service", tmp_path / "out")
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert torch.equal(logits(exported), logits(model)) and exported.generation_config.max_new_tokens == 17
    assert AutoTokenizer.from_pretrained(tmp_path / "out")("é the")["input_ids"] == [2, 1]


def saved_with(tmp_path, config, name="default"):
    base = tiny(attention_bias=True)
    model = get_peft_model(copy.deepcopy(base), config, name)
    for parameter in model.parameters():
        parameter.data += torch.rand_like(parameter) * parameter.requires_grad
    with Checkpointer(tmp_path / "run", {"model": model, "config": model.active_peft_config.to_dict()}) as ckpt:
        ckpt.save(1)
    return base, model


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (LoraConfig(task_type="CAUSAL_LM", bias="lora_only", target_modules=["q_proj", "embed_tokens"]), "default"),
        (LoraConfig(use_dora=True, bias="all", modules_to_save=["lm_head"]), "mine"),
        (IA3Config(), "default"),
    ],
)
def test_an_adapter_opens_in_peft(tmp_path, config, name):
    base, model = saved_with(tmp_path, config, name)
    command("export", tmp_path / "run", tmp_path / "out", "--format", "peft")
    assert not torch.equal(logits(base), logits(model))
    assert torch.equal(logits(PeftModel.from_pretrained(base, tmp_path / "out")), logits(model))
    assert "already has an adapter" in command("export", tmp_path / "run", tmp_path / "out", "--format=peft", status=1)


def test_what_is_no_adapter_of_weights_is_refused(tmp_path):
    saved_with(tmp_path, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    assert "learns a prompt" in command("export", tmp_path / "run", tmp_path / "out", "--format=peft", status=1)
    with Checkpointer(tmp_path / "plain", {"model": tiny()}) as ckpt:
        ckpt.save(1)
    assert "no config of an" in command("export", tmp_path / "plain", tmp_path / "out", "--format=peft", status=1)
    assert not (tmp_path / "out").exists()


def test_the_lora_example_trains_resumes_and_exports(tmp_path, monkeypatch):
    tiny().save_pretrained(tmp_path / "base")
    tokenizer().save_pretrained(tmp_path / "base")
    for steps in (2, 4):
        arguments = [
            tmp_path / "out",
            "--model",
            tmp_path / "base",
            "--steps",
            steps,
            "--adapter",
            tmp_path / str(steps),
        ]
        monkeypatch.setattr(sys, "argv", ["", *map(str, arguments)])
        model = runpy.run_path(ROOT / "examples/trainer_lora.py")["main"]()
    assert [(info.step, bool(info.base)) for info in list_checkpoints(tmp_path / "out/ckpt-service")] == [
        (2, False),
        (4, True),
    ]
    exported = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), tmp_path / "4")
    assert torch.equal(logits(exported), logits(model.cpu()))
