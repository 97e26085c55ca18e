"""An export of a whole model opens as its library's `save_pretrained` of the live model does, or it fails."""

import copy

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.optim.swa_utils import AveragedModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from ckpt_service.integrations.pretrained import pretrained_state
from ckpt_service.state.describer import Describer
from ckpt_service.state.pretrained.card import card_name
from tests.support.local import Checkpointer
from tests.support.offline import command
from tests.support.pretrained import (
    SIZES,
    assert_same_tensors,
    by_accelerate,
    by_config,
    by_loop,
    by_trainer,
    document,
    logits,
    nudge,
    save,
    tiny,
    tokenizer,
)


def stored(folder, model):
    model.save_pretrained(folder / "base")
    return folder / "base"


def resized(model):
    model.resize_token_embeddings(12, mean_resizing=False)
    return model


def untied():
    model = tiny(tie_word_embeddings=True)
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())
    return model


def llava():
    vision = {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4, **SIZES}
    text = SIZES | {"model_type": "llama"}
    config = transformers.LlavaConfig(text_config=text, vision_config=vision, image_token_index=9)
    return transformers.LlavaForConditionalGeneration(config)


def reopened(folder, model):
    return type(model).from_pretrained(stored(folder, model))


MODELS = {
    "from a config": lambda _: tiny(),
    "tied": lambda _: tiny(tie_word_embeddings=True),
    "untied by hand": lambda _: untied(),
    "resized": lambda _: resized(tiny(tie_word_embeddings=True)),
    "fused experts": lambda _: tiny("mixtral"),
    "renamed on disk": lambda _: tiny("gpt_neox"),
    "bf16 files in fp32": lambda folder: reopened(folder, tiny().bfloat16()).float(),
    "fp32 files in bf16": lambda folder: reopened(folder, tiny()).bfloat16(),
    "with towers": lambda folder: reopened(folder, llava().bfloat16()).float(),
}


def assert_as_stock(model, ours, stock):
    model.save_pretrained(stock)
    opened, expected = (type(model).from_pretrained(folder) for folder in (ours, stock))
    assert_same_tensors(opened.state_dict(), expected.state_dict())
    assert torch.equal(logits(opened), logits(expected))
    assert opened.config.to_diff_dict() == expected.config.to_diff_dict()
    assert document(ours / "config.json")["architectures"] == [type(model).__name__]


@pytest.mark.sweep(
    "from a config-by_trainer",
    "tied-by_accelerate",
    "untied by hand-by_loop",
    "resized-by_loop",
    "fused experts-by_loop",
    "renamed on disk-by_loop",
    "bf16 files in fp32-by_loop",
    "with towers-by_loop",
)
@pytest.mark.parametrize("job", [by_loop, by_accelerate, by_trainer])
@pytest.mark.parametrize("kind", MODELS)
def test_a_model_opens_as_that_of_save_pretrained_does(tmp_path, kind, job):
    model = MODELS[kind](tmp_path)
    command("export", job(tmp_path, model), tmp_path / "ours", "--max-shard-size=3KB")
    assert_as_stock(model, tmp_path / "ours", tmp_path / "stock")


def test_a_classifier_on_a_language_model_has_its_own_class(tmp_path):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(stored(tmp_path, tiny(pad_token_id=0)))
    command("export", by_trainer(tmp_path, model, labels=1), tmp_path / "ours")
    assert_as_stock(model, tmp_path / "ours", tmp_path / "stock")


def test_a_cast_reaches_the_config_of_each_tower(tmp_path):
    model = reopened(tmp_path, llava())
    command("export", by_loop(tmp_path, model), tmp_path / "ours", "--dtype=bfloat16")
    config = document(tmp_path / "ours/config.json")
    assert {part["dtype"] for part in (config, config["text_config"], config["vision_config"])} == {"bfloat16"}
    assert_as_stock(model.bfloat16(), tmp_path / "ours", tmp_path / "stock")


def test_each_save_has_the_config_of_its_moment_whatever_the_state_says(tmp_path):
    model = tiny()
    with Checkpointer(tmp_path / "run", {"model": model, "config": model.config.to_dict()}) as ckpt:
        ckpt.save(1).wait()
        resized(model)
        ckpt.save(2).wait()
        model.config.rms_norm_eps = 0.5
        model.generation_config.max_new_tokens = 17
        ckpt.save(3).wait()
    for step in (1, 2, 3):
        command("export", tmp_path / "run", tmp_path / str(step), "--step", step)
    configs = [document(tmp_path / f"{step}/config.json") for step in (1, 2, 3)]
    assert [(one["vocab_size"], one["rms_norm_eps"]) for one in configs] == [(8, 1e-6), (12, 1e-6), (12, 0.5)]
    assert document(tmp_path / "3/generation_config.json")["max_new_tokens"] == 17


def test_a_tie_that_the_config_does_not_know_is_written_out(tmp_path):
    model = tiny()
    model.lm_head.weight = model.model.embed_tokens.weight
    command("export", by_loop(tmp_path, model), tmp_path / "ours")
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "ours")), logits(model))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.set_input_embeddings(nn.Embedding(12, 16)),
        lambda model: model.model.layers.pop(1),
        lambda model: nn.utils.parametrizations.weight_norm(model.lm_head),
    ],
)
def test_a_model_that_its_config_does_not_describe_is_refused(tmp_path, change):
    model = tiny(num_hidden_layers=2)
    change(model)
    assert "config does not fit" in command("export", by_loop(tmp_path, model), tmp_path / "ours", status=1)
    assert not (tmp_path / "ours").exists()


def test_a_config_in_the_destination_stays_if_it_agrees(tmp_path):
    model = tiny()
    run = by_loop(tmp_path, model)
    tiny(vocab_size=9).config.save_pretrained(tmp_path / "ours")
    assert "not the config of this model (vocab_size)" in command("export", run, tmp_path / "ours", status=1)
    model.config.save_pretrained(tmp_path / "ours")
    command("export", run, tmp_path / "ours")
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "ours")), logits(model))


def test_a_failure_in_writing_leaves_no_folder(tmp_path):
    model = tiny()
    model.lm_head.weight.data.fill_(1e6)
    arguments = tmp_path / "new/ours", "--dtype=float16", "--max-shard-size=1KB"
    assert "overflow" in command("export", by_loop(tmp_path, model), *arguments, status=1)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("tied", [False, True])
def test_a_config_in_the_state_is_corrected_by_the_tensors(tmp_path, tied):
    model = reopened(tmp_path, tiny(tie_word_embeddings=tied).bfloat16())
    config = model.config.to_dict()
    command("export", by_config(tmp_path, resized(model).float(), config), tmp_path / "ours")
    assert_as_stock(model, tmp_path / "ours", tmp_path / "stock")


def test_a_model_inside_a_module_of_the_users(tmp_path):
    model = tiny()
    run = by_loop(tmp_path, nn.ModuleDict({"net": model}))
    assert "--rename net=" in command("export", run, tmp_path / "whole", with_stderr=True)
    assert "net.lm_head.weight" in load_file(tmp_path / "whole/model.safetensors")
    command("export", run, tmp_path / "ours", "--rename", "net=")
    assert_as_stock(model, tmp_path / "ours", tmp_path / "stock")


def test_the_tokenizer_is_that_of_the_last_job_and_no_config_comes_back(tmp_path):
    model = tiny()
    run = by_trainer(tmp_path, model, processing_class=tokenizer("é", "the"))
    command("export", run, tmp_path / "first")
    assert AutoTokenizer.from_pretrained(tmp_path / "first")("the é")["input_ids"] == [2, 1]

    stale = {"config.json": torch.tensor(list(b'{"model_type": "gpt2"}'), dtype=torch.uint8)}
    run = save(tmp_path / "old", {"model": model, "pretrained_files": stale})
    with Checkpointer(run, {"model": model, **pretrained_state(model, tokenizer("the", "é"))}) as ckpt:
        ckpt.restore()
        ckpt.save(2).wait()
    command("export", run, tmp_path / "ours")
    assert AutoTokenizer.from_pretrained(tmp_path / "ours")("the é")["input_ids"] == [1, 2]
    assert_as_stock(model, tmp_path / "ours", tmp_path / "stock")


def test_a_card_is_made_once_and_changes_nothing():
    model = tiny()
    config = copy.deepcopy(vars(model.config))
    drawn = torch.get_rng_state()
    describer = Describer({"model": model}, 1)
    first, second = (describer.describe().values[card_name("model")].data for _ in range(2))
    assert first is second
    assert vars(model.config) == config
    assert torch.equal(torch.get_rng_state(), drawn)


def unet():
    import diffusers

    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    return diffusers.UNet2DModel(sample_size=8, layers_per_block=1, norm_num_groups=2, **blocks)


def moving_average(*args, **kwargs):
    from diffusers.training_utils import EMAModel

    return EMAModel(*args, **kwargs)


def assert_same_unet(ours, stock):
    import diffusers

    opened, expected = (diffusers.AutoModel.from_pretrained(str(folder)) for folder in (ours, stock))
    assert type(opened) is type(expected) is diffusers.UNet2DModel
    assert_same_tensors(opened.state_dict(), expected.state_dict())
    assert document(ours / "config.json") == document(stock / "config.json")


@pytest.mark.parametrize("size", ["5GB", "10KB"])
def test_a_model_of_diffusers_and_its_moving_average(tmp_path, size):
    model = unet()
    average = moving_average(model.parameters(), 0.5, model_cls=type(model), model_config=model.config)
    for _ in range(3):
        average.step(nudge(model).parameters())
    run = save(tmp_path / "run", {"unet": torch.compile(model), "ema": average})
    for key, live in (("unet", model), ("ema", average)):
        command("export", run, tmp_path / key, "--only", key, "--max-shard-size", size)
        live.save_pretrained(tmp_path / f"stock-{key}")
        assert_same_unet(tmp_path / key, tmp_path / f"stock-{key}")
    assert not torch.equal(average.shadow_params[0], next(model.parameters()))


def test_an_averaged_model_of_torchs(tmp_path):
    model = tiny(tie_word_embeddings=True)
    average = AveragedModel(model)
    for _ in range(2):
        average.update_parameters(nudge(model))
    command("export", save(tmp_path / "run", {"model": model, "ema": average}), tmp_path / "ours", "--only=ema")
    assert_as_stock(average.module, tmp_path / "ours", tmp_path / "stock")


def test_an_average_of_the_trained_parameters_alone(tmp_path):
    model = tiny()
    model.model.embed_tokens.requires_grad_(False)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    average = moving_average(trained)
    command("export", save(tmp_path / "run", {"model": nudge(model), "ema": average}), tmp_path / "ours", "--only=ema")
    average.copy_to(trained)
    assert_as_stock(model, tmp_path / "ours", tmp_path / "stock")


def test_an_average_is_never_given_to_a_model_by_guess(tmp_path):
    average = moving_average(nn.Linear(2, 3).parameters())
    run = save(tmp_path / "none", {"model": nn.Linear(3, 2), "ema": average})
    assert "no model's parameters" in command("export", run, tmp_path / "ours", "--only=ema", status=1)
    run = save(tmp_path / "two", {"a": nn.Linear(2, 3), "b": nn.Sequential(nn.Linear(2, 3)), "ema": average})
    assert "fit several models" in command("export", run, tmp_path / "ours", "--only=ema", status=1)
    command("export", run, tmp_path / "ours", "--only=ema", "--key", "model=b")
    assert torch.equal(load_file(tmp_path / "ours/model.safetensors")["0.weight"], average.shadow_params[0])
