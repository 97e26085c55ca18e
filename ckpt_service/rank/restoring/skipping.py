"""A restore's keys that are not taken back. They stay as they are, or come from where the run last had them."""

from ckpt_service.format import Attempt, Position, Saved
from ckpt_service.format.saved import is_under
from ckpt_service.interop.skipped import SkippedData, encode_skipped, require_data
from ckpt_service.rank.connections.session import Session
from ckpt_service.source import Source
from ckpt_service.state.containers import Members, State
from ckpt_service.storage.run import Candidate, Run
from ckpt_service.storage.run.checkpoint import Checkpoint
from ckpt_service.transfer.restore.in_place import InPlaceRestore


class Skipping:
    """Goes through the phases of one try, beside the restore of all the other keys. Building it is its plan."""

    def __init__(self, session: Session, state: State, candidate: Candidate) -> None:
        self._session = session
        self.keys: tuple[str, ...] = ()
        self.live_values: bytes | None = None  # for the head, so that they outlast a crash
        self._restoration: InPlaceRestore | None = None
        if (skip := candidate.skip) is None:
            return
        self.keys = skip.keys
        if skip.place is None:
            self.live_values = encode_skipped(state, skip.keys, session.world_size)
            return
        source = candidate.source
        # The program may have dropped a key since, or be restoring only others.
        wanted = [key for key in Members(state).listed(source.only) if is_under(key, skip.keys)]
        outer = [key for key in skip.keys if any(is_under(member, [key]) for member in wanted)]
        if outer:
            require_data(state, outer)
            saved = self._open(skip.place)
            place = Source(saved.path, only=outer, strict=source.strict)
            self._restoration = InPlaceRestore(saved, state, place, session.rank, session.world_size)

    @property
    def notes(self) -> list[str]:
        if self._restoration is None:
            return []
        return self._restoration.notes

    def check(self) -> None:
        if self._restoration:
            self._restoration.check({})

    def write(self) -> None:
        if self._restoration:
            self._restoration.write({})

    def _open(self, place: Attempt | Position) -> Saved:
        session = self._session
        run = Run(session.settings.location.open(session.settings.timeout_s, is_known=True))
        if isinstance(place, Attempt):
            return Checkpoint(run.folder_of(place), session.rank, session.world_size)
        path = (run.folder / "heads").url_of(place.name)
        return SkippedData(path, run.heads.read(place).values, session.rank, session.world_size)
