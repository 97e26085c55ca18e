"""Several checkpoints as one: the mean of their floating weights, and all else from the newest.

So whatever can read a checkpoint can read an average, on any layout, and with no more memory than a few buffers.
"""

from collections.abc import Collection, Sequence

from ckpt_service.errors import MismatchError, abbreviate
from ckpt_service.format import Name, Region, Saved, StoredPiece, format_name
from ckpt_service.interop.averaging.mean import Mean, Term, are_equal
from ckpt_service.interop.averaging.weights import names_in, weights_of
from ckpt_service.transfer.restore.atomic import contents_of


class Averaged(Saved):
    """`checkpoints` are in the order saved. Building it checks that each has the weights under the keys of `only`."""

    def __init__(self, checkpoints: Sequence[Saved], only: Collection[str] | None) -> None:
        newest = checkpoints[-1]
        self._checkpoints = checkpoints
        self._newest = newest
        self.path = newest.path
        self.step = newest.step
        self.world_size = newest.world_size
        self.entries = newest.entries
        self.tensors = newest.tensors
        self.values = newest.values
        self.offered = newest.offered
        self.per_rank = newest.per_rank
        self.unequal = newest.unequal
        self.differing = newest.differing
        self.constant = newest.constant
        self.writers = newest.writers
        floating, quantized = weights_of(newest, only)
        self._quantized = set(quantized)
        weights = floating + quantized
        names = [names_in(saved, newest, weights) for saved in checkpoints]
        self._terms = {
            weight: [Term(saved, own[weight]) for saved, own in zip(checkpoints, names, strict=True)]
            for weight in weights
        }
        keys = abbreviate(dict.fromkeys(name[0] for name in floating))
        steps = abbreviate((saved.step for saved in checkpoints), 20)
        self.notes = [*newest.notes, f"the weights of {keys} are the average of steps {steps}"]

    def own_region(self, name: Name) -> Region | None:
        return self._newest.own_region(name)

    def locate(self, wanted: Sequence[tuple[Name, Region]]) -> list[list[StoredPiece]]:
        """A restore asks this of all that it will read before it writes anything, so here is where it is refused."""
        found = self._newest.locate(wanted)
        places = [at for at, (name, region) in enumerate(wanted) if name in self._terms and region.numel]
        weights = [wanted[at] for at in places]
        contents = [
            contents_of(saved, [(self._terms[name][number].name, region) for name, region in weights])
            for number, saved in enumerate(self._checkpoints)
        ]
        for at, (name, region), stored in zip(places, weights, zip(*contents, strict=True), strict=True):
            if len(set(stored)) == 1:
                continue  # their checksums show that it has not changed
            if name not in self._quantized:
                found[at] = [StoredPiece(region, Mean(self._terms[name], region), 0)]
            elif not are_equal(self._terms[name], region):
                raise MismatchError(
                    f"{format_name(name)} is quantized and differs between the checkpoints, so it has no average. "
                    "Average checkpoints that were saved before the model was quantized"
                )
        return found

    def value(self, name: Name) -> bytes:
        return self._newest.value(name)

    def rank_values(self, name: Name, ranks: Sequence[int]) -> list[bytes | None]:
        return self._newest.rank_values(name, ranks)
