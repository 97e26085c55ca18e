"""The floor: the state's bytes go to pinned memory beside training, and are neither checked nor stored.

A thread of C copies one slice at a time, so that it takes no GIL and leaves the copy engine to training in between.
"""

import ctypes
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from contenders import Contender

from ckpt_service.memory.arena import Arena
from ckpt_service.transfer.gpu import cuda
from ckpt_service.transfer.host.pool import Pool

SLICE_BYTES = 16 << 20
SOURCE = """
int cuMemcpyAsync(long target, long source, long bytes, void *stream);
int cuStreamSynchronize(void *stream);

int copy(long *rows, long count, void *stream) {
    int status = 0;
    for (long *row = rows; row < rows + 3 * count && !status; row += 3)
        status = cuMemcpyAsync(row[0], row[1], row[2], stream) || cuStreamSynchronize(stream);
    return status;
}
"""


def compiled():
    ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)
    with tempfile.TemporaryDirectory() as folder:
        command = ["cc", "-O2", "-shared", "-fPIC", "-x", "c", "-", "-o", f"{folder}/copy.so"]
        subprocess.run(command, input=SOURCE, text=True, check=True)
        return ctypes.CDLL(f"{folder}/copy.so")


class BareCopy(Contender):
    name = "bare copy"

    def __init__(self, workload):
        self.is_fenced = True  # or else the optimizer does not wait, as if all fitted into spare GPU memory
        self._workload = workload
        self._library = compiled()
        self._stream = torch.cuda.Stream()
        self._thread = ThreadPoolExecutor(1)
        self._pool = Pool(Arena.create(None))
        self._pool.warm(workload.nbytes, workload.device)
        for warmer in self._pool._warmers:
            warmer.join()
        self._rows = np.array(list(self._slices()), np.int64)

    def start(self, step):
        self._stream.wait_stream(torch.cuda.current_stream())
        self.written = self._thread.submit(self._copy, self._rows)

    def before_update(self):
        if self.is_fenced:
            self.wait()

    def delete(self):
        """Nothing is stored."""

    def delete_beside(self, workload):
        """Nor need training wait for that."""

    def restore(self):
        self._thread.submit(self._copy, np.ascontiguousarray(self._rows[:, [1, 0, 2]])).result()

    def close(self):
        self._thread.shutdown()
        self._pool.close()

    def _slices(self):
        """Yield the target, the source and the size of each. The tensors lie end to end in the buffers."""
        buffer_bytes = self._pool.buffer_bytes
        copied = 0
        for tensor in self._workload.tensors():
            start = 0
            while start < tensor.nbytes:
                number, offset = divmod(copied, buffer_bytes)
                count = min(SLICE_BYTES, tensor.nbytes - start, buffer_bytes - offset)
                buffer = self._pool.buffer(number, buffer_bytes, tensor.device)
                yield buffer.data_ptr() + offset, tensor.data_ptr() + start, count
                start += count
                copied += count

    def _copy(self, rows):
        arguments = ctypes.c_void_p(rows.ctypes.data), ctypes.c_long(len(rows))
        with cuda.using(self._workload.device):
            if self._library.copy(*arguments, ctypes.c_void_p(self._stream.cuda_stream)):
                raise SystemExit("the bare copy failed")
