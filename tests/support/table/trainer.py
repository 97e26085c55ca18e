"""Jobs under Hugging Face's Trainer, from its arguments, its callbacks and TRL's subclasses."""

import functools
import tempfile

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from torch import nn
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from transformers import EarlyStoppingCallback, TrainerCallback
from transformers.trainer_callback import ExportableState

from ckpt_service.integrations.transformers import TrainerMixin
from tests.support.table import data

ARGUMENTS = {
    "per_device_train_batch_size": 4,
    "num_train_epochs": 2,
    "learning_rate": 0.02,
    "warmup_steps": 2,
    "save_steps": 1,
    "logging_steps": 3,
    "disable_tqdm": True,
    "report_to": [],
}
_LOGGED = ("step", "epoch", "loss", "eval_loss", "learning_rate", "num_input_tokens_seen")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = data.network()

    def forward(self, x, index, return_loss=True):
        return {"loss": data.loss_of(self.net, x)}


def train(life, base, make, config=transformers.TrainingArguments, callbacks=list, **arguments):
    """`make` gives the trainer's arguments, but for `args`."""

    class Watch(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            life.reach(state.global_step)

        def on_train_end(self, args, state, control, **_):
            life.reach(state.global_step)

    class Noting(*[TrainerMixin] * (not life.is_stock), base):
        def training_step(self, model, inputs, *more):
            life.note(self.state.global_step, inputs, [self.optimizer])
            return super().training_step(model, inputs, *more)

    life.seed()
    arguments = ARGUMENTS | {"use_cpu": life.device == "cpu"} | arguments
    own = {} if life.is_stock else {"checkpoint_url": life.url}
    trainer = Noting(args=config(str(life.folder), **arguments), callbacks=[Watch(), *callbacks()], **make(), **own)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume_from_checkpoint=not life.is_stock)
    life.weights = trainer.model.state_dict()
    life.ending = {
        "step": trainer.state.global_step,
        "best": [trainer.state.best_global_step, trainer.state.best_metric],
        "log": [[entry.get(name) for name in _LOGGED] for entry in trainer.state.log_history],
    }


def job(rows=data.Rows, base=transformers.Trainer, evaluated=data.Rows, more=lambda model: {}, **arguments):
    def make():
        model = Model()
        return {"model": model, "train_dataset": rows(), "eval_dataset": evaluated(), **more(model)}

    return functools.partial(train, base=base, make=make, **arguments)


def with_loader(kind, **options):
    class Own(transformers.Trainer):
        def get_train_dataloader(self):
            return kind(self.train_dataset, 4, **options)

    return Own


def own_optimizer(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9)
    return {"optimizers": (optimizer, torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=9))}


def initialised():
    return {"model_init": Model, "train_dataset": data.Rows()}


class ShortEpochs(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_epoch_stop = state.global_step % 3 == 0


class EachEpoch(TrainerCallback):
    """Draws as an epoch begins, and changes the weights as it ends."""

    def on_epoch_begin(self, args, state, control, **_):
        torch.rand(3)

    def on_epoch_end(self, args, state, control, model, **_):
        model.net[0].bias.data.mul_(0.5)


class Curriculum(TrainerCallback):
    """As an epoch begins it moves on in the data, sets the dropout and changes the weights."""

    def on_epoch_begin(self, args, state, control, model, train_dataloader, **_):
        train_dataloader.dataset.first += 10
        model.net[2].p = 0.1 + 0.2 * state.epoch
        model.net[0].bias.data.mul_(0.5)


class Thawing(TrainerCallback):
    def on_train_begin(self, args, state, control, model, **_):
        model.net[0].requires_grad_(False)

    def on_step_end(self, args, state, control, model, **_):
        if state.global_step == 3:
            model.net[0].requires_grad_(True)


class Freezing(TrainerCallback):
    def on_step_end(self, args, state, control, model, **_):
        if state.global_step == 3:
            model.net[0].requires_grad_(False)


class Counting(TrainerCallback, ExportableState):
    def __init__(self):
        self.steps = 0

    def on_step_end(self, args, state, control, model, **_):
        self.steps += 1
        model.net[0].bias.data.add_(self.steps)

    def state(self):
        return {"args": {}, "attributes": {"steps": self.steps}}


def tokenizer():
    words = ["<pad>", "<end>", "<mask>", *map(str, range(20))]
    inner = Tokenizer(models.WordLevel({word: at for at, word in enumerate(words)}, "<pad>"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    special = {"pad_token": "<pad>", "eos_token": "<end>", "mask_token": "<mask>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **special)


_SIZES = {"vocab_size": 23, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
_TEXTS = [" ".join(map(str, range(at, at + 2 + at % 4))) for at in range(data.SAMPLES)]


@functools.cache
def _pretrained():
    folder = tempfile.TemporaryDirectory()
    with torch.random.fork_rng([]):
        torch.manual_seed(1)
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(attention_dropout=0.1, **_SIZES))
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder.name)  # the model's would write only on rank 0
    save_file(model.state_dict(), f"{folder.name}/model.safetensors")
    return folder


def language(masks=False, seed=None, **arguments):
    def make():
        words = tokenizer()
        model = transformers.AutoModelForCausalLM.from_pretrained(_pretrained().name)
        if masks:
            model = transformers.BertForMaskedLM(transformers.BertConfig(**_SIZES))
        collator = transformers.DataCollatorForLanguageModeling(words, masks, mlm_probability=0.6, seed=seed)
        rows = [{"input_ids": words(text)["input_ids"]} for text in _TEXTS]
        return {"model": model, "train_dataset": rows, "data_collator": collator, "processing_class": words}

    return functools.partial(train, base=transformers.Trainer, make=make, **arguments)


def tuning(method, lora=False, **arguments):
    def make():
        import datasets
        from peft import LoraConfig

        rows = [{"text": text} for text in _TEXTS]
        if method == "DPO":
            rows = [{"prompt": text, "chosen": " 1 2", "rejected": " 3 4"} for text in _TEXTS]
        more = {}
        if method == "GRPO":
            rows = [{"prompt": text} for text in _TEXTS[:4]]
            more = {"reward_funcs": lambda completions, **_: [float(len(text)) for text in completions]}
        return more | {
            "model": transformers.AutoModelForCausalLM.from_pretrained(_pretrained().name),
            "train_dataset": datasets.Dataset.from_list(rows),
            "processing_class": tokenizer(),
            "peft_config": LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM") if lora else None,
        }

    def run(life):
        import trl

        base, config = getattr(trl, f"{method}Trainer"), getattr(trl, f"{method}Config")
        train(life, base, make, config, bf16=False, **arguments)

    return run


def streamed():
    import datasets

    rows = datasets.Dataset.from_list([{"index": at, "x": data.sample(at)["x"].tolist()} for at in range(data.SAMPLES)])
    return rows.to_iterable_dataset(3).shuffle(seed=1, buffer_size=4).with_format("torch")


_STEPWISE = {"eval_strategy": "steps", "eval_steps": 1}
_EPOCHWISE = {"eval_strategy": "epoch", "save_strategy": "epoch", "logging_strategy": "epoch"}
# The loss falls, so the best is an early one.
_BEST = {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}
_WORKERS = {"dataloader_num_workers": 2}
_PERSISTENT = _WORKERS | {"dataloader_persistent_workers": True}
_ACCUMULATING = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}

JOBS = {
    "plain": job(),
    "accumulation": job(**_ACCUMULATING),
    "max_steps": job(max_steps=7, lr_scheduler_type="cosine"),
    "a part of an epoch": job(num_train_epochs=1.6),
    "drop_last": job(dataloader_drop_last=True),
    "ratios of the steps": job(save_steps=0.25, logging_steps=0.25, warmup_steps=0.3),
    "sequential": job(train_sampling_strategy="sequential"),
    "data_seed": job(data_seed=11),
    "no seedable sampler": job(accelerator_config={"use_seedable_sampler": False}),
    "dispatched batches": job(data.Augmented, accelerator_config={"dispatch_batches": True}),
    "augmentation": job(data.Augmented, **_ACCUMULATING),
    "a dataset's own generator": job(data.Jittered),
    "augmentation in workers": job(data.Augmented, **_WORKERS),
    "persistent workers": job(
        data.Augmented, evaluated=data.Augmented, **_PERSISTENT, eval_strategy="steps", eval_steps=3
    ),
    "a stream": job(data.Stream, max_steps=9),
    "a stream with a length": job(lambda: data.SizedStream(data.by_python)),
    "a stream that shuffles with torch": job(lambda: data.Stream(data.by_torch), max_steps=9),
    "a stream that counts": job(data.CountingStream, max_steps=9, gradient_accumulation_steps=2),
    "a stream in workers": job(lambda: data.Stream(data.by_python), max_steps=9, **_WORKERS),
    "a stream of datasets": job(streamed, max_steps=9),
    "an unprepared loader": job(data.Augmented, with_loader(DataLoader, shuffle=True)),
    "an unprepared stream": job(data.Stream, with_loader(DataLoader), max_steps=9),
    "a stateful loader": job(base=with_loader(StatefulDataLoader, shuffle=True)),
    "a stateful loader with workers": job(
        data.Augmented, base=with_loader(StatefulDataLoader, shuffle=True, num_workers=2)
    ),
    "saves by epoch": job(**_EPOCHWISE),
    "saves by epoch, and stops within one": job(**_EPOCHWISE, max_steps=6),
    "evaluates by epoch": job(eval_strategy="epoch", logging_strategy="epoch"),
    "eval_on_start": job(**_STEPWISE, eval_on_start=True, logging_first_step=True),
    "the best model": job(**_STEPWISE, **_BEST, save_total_limit=1),
    "the best model by epoch": job(**_EPOCHWISE, **_BEST, save_total_limit=1),
    "the best step is not saved": job(**_STEPWISE, **_BEST, save_steps=3),
    "saves the best": job(**_STEPWISE, save_strategy="best", metric_for_best_model="loss", eval_delay=2),
    "early stopping": job(**_STEPWISE, **_BEST, callbacks=lambda: [EarlyStoppingCallback(4)]),
    "early stopping, restored by Trainer": job(
        **_STEPWISE, **_BEST, callbacks=lambda: [EarlyStoppingCallback(4)], restore_callback_states_from_checkpoint=True
    ),
    "a plateau": job(
        **_STEPWISE,
        lr_scheduler_type="reduce_lr_on_plateau",
        lr_scheduler_kwargs={"mode": "max", "patience": 1},
        metric_for_best_model="loss",
    ),
    "a greedy schedule": job(
        **_STEPWISE, lr_scheduler_type="greedy", lr_scheduler_kwargs={"patience": 1}, metric_for_best_model="loss"
    ),
    "restarts": job(lr_scheduler_type="cosine_with_restarts", lr_scheduler_kwargs={"num_cycles": 2}),
    "warm-up, stable and decay": job(
        lr_scheduler_type="warmup_stable_decay", lr_scheduler_kwargs={"num_decay_steps": 3}
    ),
    "adafactor": job(optim="adafactor"),
    "schedule-free": job(
        optim="schedule_free_adamw", lr_scheduler_type="constant", eval_strategy="steps", eval_steps=3
    ),
    "its own optimizer": job(more=own_optimizer),
    "model_init": functools.partial(train, base=transformers.Trainer, make=initialised),
    "auto_find_batch_size": job(auto_find_batch_size=True),
    "bf16": job(bf16=True),
    "fp16": job(fp16=True),
    "epochs that a callback ends": job(callbacks=lambda: [ShortEpochs()], num_train_epochs=3),
    "callbacks for each epoch": job(callbacks=lambda: [EachEpoch()]),
    "callbacks for each epoch, which it saves": job(callbacks=lambda: [EachEpoch()], **_EPOCHWISE),
    "a callback that freezes": job(callbacks=lambda: [Freezing()]),
    "a callback that thaws": job(callbacks=lambda: [Thawing()]),
    "a curriculum": job(callbacks=lambda: [Curriculum()]),
    "a callback with a state": job(callbacks=lambda: [Counting()]),
    "grouped by length": language(train_sampling_strategy="group_by_length", include_num_input_tokens_seen="all"),
    "rebalanced batches": language(train_sampling_strategy="batch_rebalance"),
    "NEFTune and smoothing": language(neftune_noise_alpha=5, label_smoothing_factor=0.1),
    "masked words": language(masks=True),
    "masked words with a seed": language(masks=True, seed=3),
    "masked words in workers": language(masks=True, seed=3, **_PERSISTENT),
    "SFT": tuning("SFT"),
    "SFT with LoRA": tuning("SFT", lora=True),
    "DPO": tuning("DPO"),
    "DPO with LoRA": tuning("DPO", lora=True),
    "GRPO": tuning("GRPO", num_generations=2, max_completion_length=4, num_iterations=2),
    "DPO with a reference that follows": tuning("DPO", sync_ref_model=True, ref_model_sync_steps=2),
}
