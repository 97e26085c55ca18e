"""The warnings of a rank, in a process where pytest's own capture does not reach."""

import logging
from contextlib import contextmanager


@contextmanager
def captured():
    lines, handler, logger = [], logging.Handler(logging.WARNING), logging.getLogger("ckpt_service")
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    try:
        yield lines
    finally:
        logger.removeHandler(handler)
