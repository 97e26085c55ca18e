"""Where a job goes back to when it is in trouble: further each time, until it gets past the trouble or gives up."""

import itertools
from collections.abc import Iterator, Mapping

from ckpt_service.errors import CheckpointError
from ckpt_service.protocol import Settings
from ckpt_service.protocol.messages.commands import Trouble
from ckpt_service.storage.run import Attempt, Candidate, Run, Snapshot, Standings, choice
from ckpt_service.storage.run.heads import Head, Try, unsettled_tries


class Retreat:
    """One rollback. Its methods block on storage."""

    def __init__(self, settings: Settings, run: Run, trouble: Trouble) -> None:
        assert settings.rollback
        self._settings = settings
        self._rollback = settings.rollback
        self._run = run
        self._trouble = trouble
        self._earlier: tuple[Try, ...] = ()  # for the same trouble

    def candidates(self, snapshots: Mapping[Attempt, Snapshot]) -> Iterator[Candidate]:
        """Give the states to try, best first. Raises if there is none, or if the job has no try left."""
        head = self._run.heads.last()
        tries = head.tries
        good = self._good(snapshots, head)
        newest = next(good, None)
        if newest is None:
            raise self._story("it has no good checkpoint from before that", tries)
        self._earlier = unsettled_tries(tries, newest[0])
        if len(self._earlier) >= self._rollback.max_tries:
            raise self._story(f"it has used up max_tries={self._rollback.max_tries}", self._earlier)
        too_new: list[tuple[int, Candidate]] = []
        for step, candidate in itertools.chain([newest], good):
            if self._earlier and step >= self._earlier[-1].restored_step:
                too_new.append((step, candidate))
            else:
                yield candidate
        yield from (candidate for _, candidate in sorted(too_new, key=lambda item: item[0]))

    def tries(self, restored_step: int) -> tuple[Try, ...]:
        """List those for this trouble, now that the job has gone back."""
        return *self._earlier, Try(self._trouble.step, restored_step, self._trouble.cause)

    def account(self, restored_step: int) -> str:
        text = f"went back to step {restored_step}, since {self._trouble.cause}"
        if self._earlier:
            text += f" (try {len(self._earlier) + 1} of {self._rollback.max_tries})"
        return text

    def _good(self, snapshots: Mapping[Attempt, Snapshot], head: Head) -> Iterator[tuple[int, Candidate]]:
        last_step = self._trouble.last_step
        if last_step is None:
            last_step = self._trouble.step
        for candidate in choice.latest(self._settings.location, self._run, snapshots):
            attempt = self._run.attempt_at(candidate.location.url)
            if attempt is None:
                continue
            if attempt.step > last_step and not (head.is_chosen and head.target == attempt.position):
                continue
            info = candidate.standing(self._settings.check_finite)
            if info is None or info.is_good:  # a restore finds out what is wrong with a manifest, and tells of it
                yield attempt.step, candidate

    def _story(self, why: str, tries: tuple[Try, ...]) -> CheckpointError:
        lines = [f"the job gives up, since {self._trouble.cause}, and {why}"]
        for number, earlier in enumerate(tries, 1):
            lines.append(f"  try {number}: went back to step {earlier.restored_step}, since {earlier.cause}")
        if tries and not self._rollback.skip_data:
            lines.append("Each try has seen the same batches. To leave them out, give Rollback(skip_data=[...])")
        remedy = f"choose where the next job starts, with `ckpt-service restore {self._settings.location.url} --step N`"
        if not any(info.is_good for info in Standings(self._run).back_to_good()):
            remedy = "give the next job a new URL"
        lines.append(f"Mend the cause, such as the data or the learning rate. Then {remedy}")
        return CheckpointError("\n".join(lines))
