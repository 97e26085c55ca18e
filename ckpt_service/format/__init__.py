"""What a checkpoint is made of. Imports no torch and does no I/O; docs/format.md specifies it."""

from ckpt_service.format.layout import Entry, Name, Role, TensorInfo, format_name
from ckpt_service.format.manifest import MANIFEST, Attempt, Kind, Manifest, Origin, Position
from ckpt_service.format.regions import Region, Shape
from ckpt_service.format.saved import Saved, StoredPiece, Stream
