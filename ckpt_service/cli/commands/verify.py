"""`ckpt-service verify`"""

import functools
from contextlib import suppress

import click

from ckpt_service.cli.output import byte_bar, json_option, print_json, say
from ckpt_service.cli.source_options import checkpoint_at, step_option
from ckpt_service.errors import DamageError, abbreviate
from ckpt_service.options import Step
from ckpt_service.progress import Tally
from ckpt_service.storage.run import Attempt, Run, read_manifest, verify as verifying
from ckpt_service.storage.stores import Folder, Location

_SETTLING_S = 2.0


@click.command()
@click.argument("url")
@functools.partial(step_option, default="all of the run's checkpoints")
@click.option("--structure-only", is_flag=True, help="Check the metadata and the sizes of objects, and read no data.")
@json_option
def verify(url: str, step: Step, structure_only: bool, as_json: bool) -> None:
    """Check every byte of the checkpoint or run at URL. Exits with 1 if any is damaged."""
    run = Run(Location.of(url).open())
    folders = [run.folder_of(attempt) for attempt in run.attempts() if step is None and run.is_committed(attempt)]
    in_run = verifying.verify_run(run, _SETTLING_S) if step is None else []
    folders = folders or ([] if in_run else [checkpoint_at(url, step)])
    with byte_bar("verifying") as show:
        tally, findings = Tally(_nbytes(folders), show), verifying.Findings()
        results = {folder.url: verifying.verify(folder, not structure_only, tally.add, findings) for folder in folders}
    for path in [path for path, found in results.items() if found]:
        if (attempt := run.attempt_at(path)) and not run.is_committed(attempt):
            del results[path]  # a live job has removed it meanwhile
    results |= {run.folder.url: in_run} if in_run else {}
    if as_json:
        print_json([{"path": path, "damage": [item._asdict() for item in found]} for path, found in results.items()])
    for path, found in () if as_json else results.items():
        say(f"{'DAMAGED' if found else 'ok':7}  {path}")
        for problem, tensors in found:
            say(f"  {problem}" + (f"; it holds {abbreviate(tensors, 20)}" if tensors else ""))
    if any(results.values()):
        raise click.exceptions.Exit(1)


def _nbytes(folders: list[Folder]) -> int:
    """Count about how much there is to read. A base is read once."""
    sizes: dict[Attempt, int] = {}
    for folder in folders:
        with suppress(DamageError):
            manifest = read_manifest(folder)
            sizes[manifest.attempt] = manifest.nbytes
            if manifest.base:
                sizes.setdefault(manifest.base.attempt, manifest.base.nbytes)
    return sum(sizes.values())
