"""The codec for plain data."""

import collections
import datetime
import enum
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

from ckpt_service import CheckpointError
from ckpt_service.format.values import decode, encode

KEYS = st.none() | st.booleans() | st.integers() | st.text(st.characters()) | st.binary() | st.tuples(st.integers())
DATA = st.recursive(
    KEYS | st.floats() | st.integers(-(2**200), 2**200) | st.complex_numbers(),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS, inner),
    max_leaves=20,
)


def round_trip(value):
    return decode(encode(value, ("key",)), "test")


@settings(derandomize=True, deadline=None)
@given(DATA)
def test_nested_data_comes_back_as_it_was(value):
    assert repr(round_trip(value)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        {1, 2},
        frozenset({(1, 2)}),
        ["list", "tuple"],
        collections.Counter("aab"),
        collections.OrderedDict(b=1, a=2),
        collections.defaultdict(list, a=[1]),
        collections.deque([1, 2], maxlen=5),
        bytearray(b"ab"),
        range(1, 9, 2),
        Decimal("1.10"),
        Fraction(1, 3),
        Path("a/b"),
        datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC),
        datetime.timedelta(days=1, microseconds=2),
        np.float64(0.1),
        np.bool_(True),
        np.str_(""),
        np.zeros((0, 3), np.float16),
        np.array(["a", "bc"]),
        np.array([(1, 2.5)], [("a", ">i4"), ("b", "f8")]),
        np.array(3),
    ],
    ids=repr,
)
def test_types_are_kept(value):
    assert (type(round_trip(value)), repr(round_trip(value))) == (type(value), repr(value))


@pytest.mark.parametrize(
    "value", [object(), print, np.array([None]), enum.IntEnum("Mode", "A").A, collections.namedtuple("Pair", "a")(1)]
)
def test_what_would_come_back_as_something_else_is_refused_by_its_path(value):
    with pytest.raises(CheckpointError, match=r"cannot save state\['key'\]\['inner'\]\[1\]: .* without pickle"):
        encode({"inner": [0, value]}, ("key",))


def test_a_cycle_is_refused():
    loop = []
    loop.append(loop)
    with pytest.raises(CheckpointError, match="contains itself or nests deeper than 100"):
        encode(loop, ("key",))
