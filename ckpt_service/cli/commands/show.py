"""`ckpt-service show`"""

from collections import Counter
from dataclasses import asdict

import click

from ckpt_service.cli.output import format_metrics, json_option, print_json, print_table, say
from ckpt_service.cli.source_options import checkpoint_at, step_option
from ckpt_service.errors import abbreviate
from ckpt_service.format import Name, Role, format_name
from ckpt_service.options import Step
from ckpt_service.report.words import counted, pinned, size, standing
from ckpt_service.storage.run.checkpoint import Checkpoint
from ckpt_service.storage.run.listing import listed
from ckpt_service.storage.run.run import place_of


@click.command()
@click.argument("url")
@step_option
@json_option
def show(url: str, step: Step, as_json: bool) -> None:
    """Describe the checkpoint or run at URL: its parent, keys, metrics, tensors and their layout."""
    checkpoint = Checkpoint(checkpoint_at(url, step))
    info = checkpoint.manifest.info(checkpoint.path)
    if place := place_of(checkpoint.folder):
        run, attempt = place
        info = listed(run, [attempt]).get(attempt, info)
    stored = Counter[Name]()
    pieces = Counter[Name]()
    forms = {}
    for table, spread in checkpoint.spreads():
        numel = int(table.sizes.prod(axis=1).sum())
        for name, tensor in spread:
            stored[name] += numel * tensor.itemsize
            pieces[name] += len(table.ranks)
            forms[name] = "flat" if table.flat else "box"
    tensors = [
        {
            "name": format_name(name),
            "dtype": tensor.dtype,
            "shape": None if tensor.role is Role.BOUND else list(tensor.shape),
            "role": tensor.role.value,
            "nbytes": stored[name],
            "pieces": pieces[name],
            "layout": forms[name],
        }
        for name, tensor in checkpoint.tensors.items()
    ]
    not_finite = list(map(format_name, checkpoint.findings.not_finite or ()))
    if as_json:
        print_json({**asdict(info), "keys": checkpoint.entries, "tensors": tensors, "not_finite": not_finite})
        return
    say(info.path)
    metrics = format_metrics(info.metrics)
    ranks = counted(info.world_size, "rank")
    say(f"step {info.step}, {info.kind}, by {ranks}, {size(info.nbytes)}  {metrics}".rstrip())
    if info.parent:
        say(f"parent: {info.parent}")
    if info.pin is not None:
        say(pinned(info))
    if info.left_behind:
        say("left behind by a restore")
    if not info.is_good:
        say(standing(info))
    if not_finite:
        say(f"NaN or an infinity in {counted(len(not_finite), 'tensor')}: {abbreviate(not_finite, 20)}")
    if info.base:
        say(f"incremental: it needs {size(info.base_bytes)} of {info.base}")
    say("keys: " + ", ".join(f"{key} ({entry})" for key, entry in checkpoint.entries.items()))
    say()
    rows = [
        (
            t["name"],
            t["dtype"],
            "per rank" if t["shape"] is None else t["shape"],
            size(stored[name]),
            t["role"],
            f"{t['pieces']} {t['layout']}",
        )
        for name, t in zip(checkpoint.tensors, tensors, strict=True)
    ]
    print_table(("TENSOR", "DTYPE", "SHAPE", "STORED", "ROLE", "PIECES"), rows)
