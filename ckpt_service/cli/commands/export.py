"""`ckpt-service export`"""

import re
from collections.abc import Callable

import click

from ckpt_service.cli.output import byte_bar, json_option, print_result
from ckpt_service.cli.source_options import source_options, step_option
from ckpt_service.format import Saved
from ckpt_service.options import Step
from ckpt_service.source import MAX_AVERAGED, Source
from ckpt_service.storage.stores import Location


def _bytes(_context: click.Context, _option: click.Parameter, text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(I)?)?B?", text.strip().upper())
    if not match:
        raise click.BadParameter(f"{text!r} is not a size such as 5GB or 512MiB")
    number, prefix, is_binary = match.groups()
    base = 1024 if is_binary else 1000
    power = " KMGT".index(prefix or " ")
    return int(float(number) * base**power)


@click.command()
@click.argument("url")
@click.argument("destination")
@click.option(
    "--format",
    "form",
    type=click.Choice(["safetensors", "peft", "torch"]),
    help="By default it is torch if DESTINATION ends in .pt or .pth, peft if the model has an adapter, and "
    "safetensors otherwise.",
)
@click.option("--adapter", metavar="NAME", help="Write only this one of the model's adapters.")
@step_option
@click.option(
    "--average",
    type=click.IntRange(1, MAX_AVERAGED),
    metavar="N",
    help="Write the mean of the weights in N good checkpoints, which lead to the chosen one.",
)
@click.option(
    "--dtype",
    type=click.Choice(["float32", "bfloat16", "float16"]),
    help="Cast floating-point tensors to this. It does not go with the torch format.",
)
@click.option(
    "--max-shard-size",
    default="5GB",
    callback=_bytes,
    metavar="SIZE",
    show_default=True,
    help="The size of each safetensors file.",
)
@source_options
@json_option
def export(
    url: str,
    destination: str,
    form: str | None,
    adapter: str | None,
    step: Step,
    average: int | None,
    dtype: str | None,
    max_shard_size: int,
    make_source: Callable[..., Source],
    as_json: bool,
) -> None:
    """Write the checkpoint or run at URL to DESTINATION.

    That is a folder of Hugging Face safetensors with the model, a folder with its PEFT adapters, or a torch.save
    file with all the state. With --only, the model may be a moving average.
    """
    if form is None and destination.endswith((".pt", ".pth")):
        form = "torch"
    if adapter is not None:
        if form not in (None, "peft"):
            raise click.UsageError(f"--adapter goes only with the peft format, and not with {form}")
        form = "peft"
    if dtype and form == "torch":
        raise click.UsageError(
            "--dtype goes only with safetensors and peft: a torch.save file keeps every bit, to train on"
        )
    from ckpt_service.interop.convert import exporting
    from ckpt_service.interop.opening import with_saved
    from ckpt_service.state.pieces import dtype_named

    to = Location.of(destination)

    def write(saved: Saved, source: Source) -> tuple[int, list[str]]:
        if form == "torch":
            return saved.step, exporting.export_torch(saved, to, source.only, show)
        cast = dtype_named(dtype) if dtype else None
        options = exporting.FolderOptions(form, adapter, cast, max_shard_size)
        return saved.step, exporting.export_folder(saved, to, source, options, show)

    with byte_bar("exporting") as show:
        found, files = with_saved(make_source(url, average=average), step, write, optimizers=form == "torch")
    print_result(as_json, {"step": found, "path": to.url, "files": files}, f"step {found} is at {to.url}")
