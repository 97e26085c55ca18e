"""Errors travel between ranks, keepers and the coordinator."""

import inspect
import pickle

import pytest

from ckpt_service import CheckpointError, errors

KINDS = [kind for kind in vars(errors).values() if inspect.isclass(kind) and issubclass(kind, Exception)]


@pytest.mark.parametrize("kind", KINDS)
def test_each_is_a_checkpoint_error_and_keeps_its_class_and_text_when_pickled(kind):
    error = pickle.loads(pickle.dumps(kind("the cause")))
    assert isinstance(error, CheckpointError)
    assert (type(error), str(error)) == (kind, "the cause")
