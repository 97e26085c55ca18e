"""Folders, S3 and other fsspec back ends, behind one small interface."""

from ckpt_service.storage.stores.location import PATIENCE_S, Location
from ckpt_service.storage.stores.store import THREADS, Folder, Store, in_parallel, no_conditional_write
