"""Pin a checkpoint of a language model, branch from it with more tokens, anneal, and export an average.

    python examples/branch_and_grow.py runs/story

It makes two runs in that folder, `main` and `annealed`, and the export `model`. Then it opens the export with
`from_pretrained`, and compares its outputs with those of a mean that it has worked out by hand.
It learns from the Python language reference, which comes with Python.
"""

import argparse
import subprocess
import sys
from pydoc_data.topics import topics

import torch
from torch.optim.lr_scheduler import ConstantLR, LinearLR
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from ckpt_service import Checkpointer, ElasticSampler, Keep, Source, load, pin

CONTEXT = 32
FORK_STEP = 10
LAST_STEP = 25
SAVE_EVERY = 5
NEW_TOKENS = ["statement", "expression", "attribute", "identifier", "exception", "argument", "__init__", "__class__"]
TEXTS = [" ".join(text.split()) for topic in topics.values() for text in topic.split("\n\n") if len(text) > 400]


def train(url, model, tokenizer, optimizer, scheduler, **options):
    def collate(texts):
        return torch.tensor([tokenizer(text)["input_ids"][:CONTEXT] for text in texts], device=model.device)

    sampler = ElasticSampler(len(TEXTS), batch_size=4)
    loader = DataLoader(TEXTS, batch_sampler=sampler, collate_fn=collate)
    state = {"model": model.train(), "optimizer": optimizer, "scheduler": scheduler, "sampler": sampler}
    with Checkpointer(url, state, **options) as ckpt:
        steps = range(ckpt.restore().step + 1, LAST_STEP + 1)
        for step, words in zip(steps, sampler.batches(loader), strict=False):
            loss = model(words, labels=words).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            if step % SAVE_EVERY == 0:
                ckpt.save(step, metrics={"loss": loss, "next_rate": scheduler.get_last_lr()[0]}).wait()
            if step == FORK_STEP:
                pin(url, step=step, reason="where the annealing starts")


def command(*arguments):
    print("$ ckpt-service", *arguments, flush=True)
    subprocess.run([sys.executable, "-m", "ckpt_service", *arguments], check=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    args = parser.parse_args()
    main_run = f"{args.folder}/main"
    branch = f"{args.folder}/annealed"
    exported = f"{args.folder}/model"
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(args.model)

    def build():
        return AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(device)

    # The main run keeps only its latest checkpoint, and the pinned one.
    model = build()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    train(main_run, model, tokenizer, optimizer, ConstantLR(optimizer, 1.0), keep=Keep(last=1))
    command("ls", main_run)

    # The branch has more tokens, and a rate that falls to zero. The moments and the place in the data carry over.
    tokenizer.add_tokens(NEW_TOKENS)
    model = build()
    model.resize_token_embeddings(len(tokenizer))
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5)
    annealing = LinearLR(optimizer, 1.0, 0.0, LAST_STEP - FORK_STEP)
    fork = Source(main_run, step=FORK_STEP, resize=True, hyperparameters="live")
    train(branch, model, tokenizer, optimizer, annealing, init_from=fork)
    command("ls", branch)

    command("export", branch, exported, "--average", "3")
    tokenizer.save_pretrained(exported)

    last_three = [load(branch, step=LAST_STEP - back * SAVE_EVERY, only=["model"])["model"] for back in (2, 1, 0)]
    model.load_state_dict({name: sum(weights[name] for weights in last_three) / 3 for name in last_three[0]})
    words = AutoTokenizer.from_pretrained(exported)("The attribute __class__ of an exception", return_tensors="pt")
    found = AutoModelForCausalLM.from_pretrained(exported)(words["input_ids"]).logits
    expected = model.cpu().eval()(words["input_ids"]).logits
    torch.testing.assert_close(found, expected)
    print(f"{exported} has {found.shape[-1]} tokens, and its logits are within {(found - expected).abs().max():.1e}")


if __name__ == "__main__":
    main()
