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


def mark(marks, step):
    """Note when a step's update was done, which comes before its save."""
    if ON_GPU:
        torch.cuda.current_stream().synchronize()
    if step == 1:
        lost_time.quiet_collector()
    marks.setdefault(step, time.perf_counter())


def under_trainer(model, words, batch, folder, is_ours, every, steps, marks):
    class Marking(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            mark(marks, state.global_step)

    saving = {"save_steps": every, "save_total_limit": 1, "max_steps": steps, "per_device_train_batch_size": batch}
    arguments = transformers.TrainingArguments(folder, bf16=ON_GPU, disable_tqdm=True, logging_strategy="no", **saving)
    data = [{"input_ids": row, "labels": row} for row in words]
    trainer = (Trainer if is_ours else transformers.Trainer)(model, arguments, None, data, callbacks=[Marking()])
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()


def under_lightning(model, words, batch, folder, is_ours, every, steps, marks):
    class Task(lightning.LightningModule):
        def training_step(self, rows):
            return self.model(rows, labels=rows).loss

        def optimizer_step(self, *args, **kwargs):
            super().optimizer_step(*args, **kwargs)
            mark(marks, self.global_step + 1)  # which Lightning counts afterwards

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=1e-5, foreach=True)

    (task := Task()).model = model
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
    parser.add_argument("--layers", type=int, default=22 if ON_GPU else 2)
    parser.add_argument("--width", type=int, default=2048 if ON_GPU else 256)
    parser.add_argument("--batch", type=int, default=32 if ON_GPU else 1)
    parser.add_argument("--window", type=int, default=14 if ON_GPU else 2, help="steps, to outlast our upload")
    parser.add_argument("--pairs", type=int, default=6 if ON_GPU else 2)
    args = parser.parse_args()
    for name in args.frameworks:
        for is_ours, window, pairs in ((True, args.window, args.pairs), (False, 1, 2)):
            with torch.device("cuda" if ON_GPU else "cpu"):
                model = llama(args.layers, args.width)
            every, marks = 2 * window, {}
            words = torch.randint(model.config.vocab_size, (args.batch * every * (pairs + 2), CONTEXT))
            with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
                runs[name](model, words, args.batch, folder, is_ours, every, every * (pairs + 2), marks)
                if is_ours and list_checkpoints(f"{folder}/ckpt-service")[-1].step != every * (pairs + 2):
                    raise SystemExit("the last step was not saved")
            starts = range(2 * every, every * (pairs + 2), every)
            lost = [1000 * (2 * marks[at + window] - marks[at] - marks[at + every]) for at in starts]
            mean, interval = lost_time.mean_and_interval(lost)
            step_ms = 1000 * (marks[starts[-1] + every] - marks[starts[-1] + window]) / window
            figures = {"step_ms": step_ms, "pairs": pairs, "lost_ms": mean, "interval_ms": interval}
            report(name, "ckpt-service" if is_ours else "its own", figures)
            del model
            gc.unfreeze()
            gc.collect()


if __name__ == "__main__":
    main()
