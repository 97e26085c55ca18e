"""An fsspec back end over a folder, whose uploads a test can hold up or fail from any process."""

import os
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import fsspec
from fsspec.implementations.local import LocalFileSystem


@dataclass
class Gate:
    """Pass `gate.options` as storage_options: unpickling it registers the back end in each actor."""

    folder: Path

    @property
    def url(self):
        return f"gated://{self.folder}/run"

    @property
    def options(self):
        return {"gate": self}

    def hold(self):
        (self.folder / "held").unlink(missing_ok=True)  # the last upload may have left it just after `open`
        (self.folder / "hold").touch()

    @contextmanager
    def holding(self):
        """It opens after a failed assertion too, or the job's close would wait for the upload and hide that."""
        self.hold()
        try:
            yield
        finally:
            self.open()

    def exempt(self, rank):
        (self.folder / f"exempt-rank-{rank:05}").touch()

    def fail(self):
        (self.folder / "fail").touch()

    def cut_off(self):
        (self.folder / "down").touch()

    def slow_down(self):
        (self.folder / "slow").touch()

    def open(self):
        for name in ("hold", "fail", "down", "slow", "held"):
            (self.folder / name).unlink(missing_ok=True)

    def is_holding(self):
        return (self.folder / "held").exists()

    def pass_through(self, path):
        is_exempt = (self.folder / f"exempt-{Path(path).name.rpartition('-')[0]}").exists()
        while (self.folder / "hold").exists() and not is_exempt:
            (self.folder / "held").touch()
            time.sleep(0.01)
        if (self.folder / "fail").exists():
            raise OSError("the gate is shut")


class GatedFileSystem(LocalFileSystem):
    protocol = "gated"

    def __init__(self, gate=None, **options):
        super().__init__(**options)
        self._gate = gate

    @classmethod
    def _strip_protocol(cls, path):
        return os.fspath(path).removeprefix("gated://")

    def ls(self, *args, **options):
        self._reach()
        return super().ls(*args, **options)

    def cat_file(self, *args, **options):
        self._reach()
        return super().cat_file(*args, **options)

    def pipe_file(self, path, value, **options):
        self._reach()
        if self._gate and path.endswith(".data"):
            Path(path).parent.mkdir(parents=True, exist_ok=True)  # an upload that is held up has begun
            self._gate.pass_through(path)
        super().pipe_file(path, value, **options)

    def _reach(self):
        if self._gate and (self._gate.folder / "down").exists():
            raise ConnectionError("storage is unreachable")
        if self._gate and (self._gate.folder / "slow").exists():
            time.sleep(0.05)


fsspec.register_implementation("gated", GatedFileSystem)
