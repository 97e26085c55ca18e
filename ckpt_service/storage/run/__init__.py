"""A run in a store: its checkpoints, its lineage, its one writer, and what it keeps."""

from ckpt_service.storage.run.choice import Candidate, Snapshot, from_source
from ckpt_service.storage.run.listing import list_checkpoints
from ckpt_service.storage.run.marks import LAPSE_S, Purpose
from ckpt_service.storage.run.run import RUN_FOLDER, Attempt, Run, position_of, read_manifest
from ckpt_service.storage.run.standing import Standings
from ckpt_service.storage.run.writer import Claim, Writer
