"""Tiny models of Hugging Face's libraries, and the ways in which a job saves one."""

import json

import torch
import transformers
from accelerate import Accelerator
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast, TrainingArguments

from ckpt_service import Parts
from ckpt_service.integrations.accelerate import checkpointer
from ckpt_service.integrations.transformers import Trainer
from tests.support.local import Checkpointer

WORDS = torch.arange(8)[None]
SIZES = {
    "vocab_size": 8,
    "hidden_size": 16,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}


def tiny(kind="llama", **more):
    return AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **SIZES | more))


def tokenizer(*words):
    inner = Tokenizer(models.WordLevel({word: at for at, word in enumerate(["?", *words])}, "?"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=inner)


def logits(model):
    torch.manual_seed(0)
    with torch.no_grad():
        return model.eval()(input_ids=WORDS).logits


def nudge(model):
    """Move the trained weights, as training would."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.rand_like(parameter) / 8
    return model


def save(url, state):
    with Checkpointer(url, state) as ckpt:
        ckpt.save(1).wait()
    return url


def by_loop(folder, model):
    return save(folder / "run", {"model": nudge(model)})


def by_config(folder, model, config):
    """Save with no card, as a pipeline's stage does and release 0.2.0 did, and with a config in the state."""
    return save(folder / "run", {"model": Parts(nudge(model), rename=str), "config": config})


def by_accelerate(folder, model):
    accelerator = Accelerator(cpu=True)
    accelerator.prepare(nudge(model))
    with checkpointer(accelerator, folder / "run") as ckpt:
        ckpt.save(1).wait()
    return folder / "run"


def by_trainer(folder, model, labels=WORDS[0], **more):
    arguments = TrainingArguments(str(folder), max_steps=1, use_cpu=True, disable_tqdm=True, learning_rate=0.1)
    data = [{"input_ids": WORDS[0], "labels": labels}]
    Trainer(nudge(model), arguments, transformers.default_data_collator, data, **more).train()
    return folder / "ckpt-service"


def document(path):
    return json.loads(path.read_text())


def assert_same_tensors(ours, stock):
    assert ours.keys() == stock.keys()
    for name, tensor in stock.items():
        assert ours[name].dtype == tensor.dtype, name
        assert torch.equal(ours[name], tensor), name


def assert_same_adapter(ours, stock):
    def config(folder):
        fields = document(folder / "adapter_config.json")
        return fields | {"inference_mode": True, "auto_mapping": None, "target_modules": None}

    assert_same_tensors(*(load_file(folder / "adapter_model.safetensors") for folder in (ours, stock)))
    assert config(ours) == config(stock)
