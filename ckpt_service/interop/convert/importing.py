"""Converting any checkpoint into the first of a new run, with no Ray and in bounded memory."""

from contextlib import suppress

from ckpt_service.errors import CheckpointError, VanishedError, abbreviate
from ckpt_service.format import Kind, Region
from ckpt_service.format.envelope import pack
from ckpt_service.format.part import piece_key
from ckpt_service.format.saved import Saved, chosen_keys
from ckpt_service.interop.convert.streaming import Wanted, aligned, fill
from ckpt_service.interop.matching.foreign import Foreign
from ckpt_service.progress import OnProgress
from ckpt_service.protocol.coordinator.saving.planner import make_plan
from ckpt_service.protocol.coordinator.saving.tier_save import assemble
from ckpt_service.protocol.messages.saving import RankInventory, Receipt, SaveRequest, ValueListing
from ckpt_service.results import CheckpointInfo
from ckpt_service.source import Source
from ckpt_service.state.pieces import dtype_named
from ckpt_service.storage.run import Attempt, Run, Writer, choice
from ckpt_service.storage.run.copying import write_rank
from ckpt_service.storage.stores import Location


def import_into(location: Location, saved: Saved, source: Source, on_progress: OnProgress) -> CheckpointInfo:
    if not isinstance(saved, Foreign):
        raise CheckpointError(f"{saved.path} is in our format already: use it as init_from, or use `ckpt-service copy`")
    if saved.objects:
        kinds = abbreviate({type(item).__name__ for item in saved.objects})
        raise CheckpointError(f"{saved.path} holds objects that need pickle ({kinds}): choose other keys with --only")
    keys = chosen_keys(saved, source.only)
    run = Run(location.open())
    if next(choice.latest(location, run), None):
        raise CheckpointError(f"{location.url} already has checkpoints: import into a new run")
    writer = Writer.take_over(run)
    step = source.start_step
    if step is None:
        step = saved.step
    attempt = Attempt(writer.next_position(), step)
    try:
        return _write(writer, attempt, saved, keys, on_progress)
    except BaseException as error:
        with suppress(CheckpointError):
            writer.abandon(attempt)
        if isinstance(error, VanishedError):
            raise writer.cause_of(error, attempt) from None
        raise


def _write(writer: Writer, attempt: Attempt, saved: Saved, keys: list[str], on_progress: OnProgress) -> CheckpointInfo:
    folder = writer.run.folder_of(attempt)
    infos = {name: info for name, info in saved.tensors.items() if name[0] in keys}
    values = {name: saved.value(name) for name in saved.values if name[0] in keys}
    tensors = aligned([Wanted(name, dtype_named(info.dtype), info.shape) for name, info in infos.items()])
    total = sum(tensor.nbytes for tensor in tensors)

    def read(offset: int, into: memoryview) -> None:
        fill(saved, tensors, offset, into)
        on_progress(offset + len(into), total)

    checksum = write_rank(folder, 0, [(piece_key(tensor.name), tensor.nbytes) for tensor in tensors], values, read)

    # From here on it is a save by one rank.
    pieces = [(name, info, Region.whole(info.shape)) for name, info in infos.items()]
    inventory = RankInventory.of({key: saved.entries[key] for key in keys}, pieces, list(map(ValueListing, values)))
    plan = make_plan([inventory], Kind.SHARDED)
    receipt = Receipt(checksum, total, pack([]))
    index, manifest = assemble(writer.claim.run_id, attempt, SaveRequest(attempt.step, Kind.SHARDED), plan, [receipt])
    writer.commit(attempt, index, manifest)
    return manifest.info(folder.url)
