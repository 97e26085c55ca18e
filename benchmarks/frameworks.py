"""Training time lost to a checkpoint under Trainer and under Lightning, beside their own saving.

    python benchmarks/frameworks.py

Each run saves at the start of every second window of steps, keeps one checkpoint, and writes to a RAM disk. What a
window takes longer than the next is what its save has cost. The first save of a run is not counted.
"""

import argparse
import gc
import sys
import tempfile
import time
from pathlib import Path

import lightning
import torch
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint

sys.path.insert(0, str(Path(__file__).parents[1]))
import lost_time
from compare import report
from workload import CONTEXT, llama

from ckpt_service import Keep, Schedule, list_checkpoints
from ckpt_service.integrations.lightning import CheckpointCallback
from ckpt_service.integrations.transformers import Trainer

ON_GPU = torch.cuda.is_available()


def note_step_end(step_ends, step):
    """Note when a step's update was done, which comes before its save."""
    if ON_GPU:
        torch.cuda.current_stream().synchronize()
    if step == 1:
        lost_time.quiet_collector()
    step_ends.setdefault(step, time.perf_counter())


def under_trainer(model, words, batch, folder, is_ours, every, steps, step_ends):
    class Timing(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            note_step_end(step_ends, state.global_step)

    saving = {"save_steps": every, "save_total_limit": 1, "max_steps": steps, "per_device_train_batch_size": batch}
    arguments = transformers.TrainingArguments(folder, bf16=ON_GPU, disable_tqdm=True, logging_strategy="no", **saving)
    data = [{"input_ids": row, "labels": row} for row in words]
    kind = Trainer if is_ours else transformers.Trainer
    trainer = kind(model, arguments, None, data, callbacks=[Timing()])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()


def under_lightning(model, words, batch, folder, is_ours, every, steps, step_ends):
    class Task(lightning.LightningModule):
        def training_step(self, rows):
            return self.model(rows, labels=rows).loss

        def optimizer_step(self, *args, **kwargs):
            super().optimizer_step(*args, **kwargs)
            note_step_end(step_ends, self.global_step + 1)  # which Lightning counts afterwards

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=1e-5, foreach=True)

    task = Task()
    task.model = model
    if is_ours:
        saver = CheckpointCallback(f"{folder}/ckpt-service", schedule=Schedule(every_steps=every), keep=Keep(last=1))
    else:
        saver = ModelCheckpoint(folder, every_n_train_steps=every)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "devices": 1}
    precision = "bf16-mixed" if ON_GPU else None
    trainer = lightning.Trainer(max_steps=steps, callbacks=[saver], precision=precision, gradient_clip_val=1.0, **quiet)
    trainer.fit(task, torch.utils.data.DataLoader(words, batch))


def main():
    runs = {"Trainer": under_trainer, "Lightning": under_lightning}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--frameworks", nargs="+", choices=runs, default=list(runs))
    parser.add_argument("--layers", type=int, default=22)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--window", type=int, default=14, help="steps, to outlast our upload")
    parser.add_argument("--pairs", type=int, default=6)
    if not ON_GPU:
        parser.set_defaults(layers=2, width=256, batch=1, window=2, pairs=2)
    device = "cuda" if ON_GPU else "cpu"
    args = parser.parse_args()
    for name in args.frameworks:
        for saver, window, pairs in (("ckpt-service", args.window, args.pairs), ("its own", 1, 2)):
            is_ours = saver == "ckpt-service"
            with torch.device(device):
                model = llama(args.layers, args.width)
            every = 2 * window
            step_ends = {}
            words = torch.randint(model.config.vocab_size, (args.batch * every * (pairs + 2), CONTEXT))
            with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
                runs[name](model, words, args.batch, folder, is_ours, every, every * (pairs + 2), step_ends)
                if is_ours and list_checkpoints(f"{folder}/ckpt-service")[-1].step != every * (pairs + 2):
                    raise SystemExit("the last step was not saved")
            starts = range(2 * every, every * (pairs + 2), every)
            lost = [1000 * (2 * step_ends[at + window] - step_ends[at] - step_ends[at + every]) for at in starts]
            mean, interval = lost_time.mean_and_interval(lost)
            step_ms = 1000 * (step_ends[starts[-1] + every] - step_ends[starts[-1] + window]) / window
            figures = {"step_ms": step_ms, "pairs": pairs, "lost_ms": mean, "interval_ms": interval}
            report(name, saver, figures)
            del model
            gc.unfreeze()
            gc.collect()


if __name__ == "__main__":
    main()
