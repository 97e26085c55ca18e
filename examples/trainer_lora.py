"""Fine-tune a language model with LoRA under Hugging Face's Trainer, and export the adapter.

    python examples/trainer_lora.py runs/lora --steps 20
    python examples/trainer_lora.py runs/lora --steps 40 --adapter adapter/    # resumes at step 20

It learns from the Python language reference, which comes with Python.
Only the first checkpoint stores the frozen model.
"""

import argparse
import subprocess
import sys
from pydoc_data.topics import topics

from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainingArguments, default_data_collator

from ckpt_service.integrations.transformers import Trainer

CONTEXT = 64


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output_dir")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--adapter", help="a folder to export the adapter to")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    words = tokenizer("\n".join(topics.values()), verbose=False)["input_ids"]
    rows = [words[at : at + CONTEXT] for at in range(0, len(words) - CONTEXT, CONTEXT)]
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(args.model), LoraConfig(task_type="CAUSAL_LM"))
    trainer = Trainer(
        model,
        TrainingArguments(args.output_dir, max_steps=args.steps, learning_rate=1e-3, save_steps=10, logging_steps=10),
        default_data_collator,
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
        processing_class=tokenizer,
    )
    trainer.train(resume_from_checkpoint=True)
    if args.adapter and trainer.is_world_process_zero():
        export = ["export", f"{args.output_dir}/ckpt-service", args.adapter, "--format", "peft"]
        subprocess.run([sys.executable, "-m", "ckpt_service", *export], check=True)
    return model


if __name__ == "__main__":
    main()
