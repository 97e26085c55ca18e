"""A folder of safetensors files and documents, which is planned in full before any of it is written."""

from dataclasses import dataclass, field

from ckpt_service.format import Saved
from ckpt_service.interop.convert.destination import Destination
from ckpt_service.interop.convert.streaming import Wanted, stream
from ckpt_service.interop.formats.safetensors import encode_header
from ckpt_service.progress import OnProgress
from ckpt_service.storage.stores import Folder


@dataclass
class TensorFile:
    tensors: dict[str, Wanted]
    metadata: dict[str, str] = field(default_factory=dict)


@dataclass
class Planned:
    weights: dict[str, TensorFile] = field(default_factory=dict)
    documents: dict[str, bytes] = field(default_factory=dict)

    def write(self, saved: Saved, folder: Folder, on_progress: OnProgress) -> list[str]:
        """Write it, and return the names of the files. A document that the folder has already is left as it is."""
        documents = {name: data for name, data in self.documents.items() if not has_file(folder, name)}
        total = sum(tensor.nbytes for planned in self.weights.values() for tensor in planned.tensors.values())
        done = 0
        with Destination(folder) as destination:
            for name, planned in self.weights.items():
                # In this order each tensor starts at a multiple of its item size.
                tensors = dict(sorted(planned.tensors.items(), key=lambda item: -item[1].dtype.itemsize))
                forms = {title: (tensor.dtype, tensor.shape) for title, tensor in tensors.items()}
                with destination.create(name) as file:
                    file.write(encode_header(forms, planned.metadata))
                    for data in stream(saved, list(tensors.values())):
                        file.write(data)
                        done += len(data)
                        on_progress(done, total)
            for name, document in documents.items():
                with destination.create(name) as file:
                    file.write(document)
        return [*self.weights, *documents]


def has_file(folder: Folder, name: str) -> bool:
    place = folder / name
    return place.name in place.parent.names()
