"""Results as data: what arrives, and what a hostile host cannot do."""

import collections
import json
import math
import pickle
import random

import numpy as np
import pytest

from gpumart import BadResult
from gpumart._data import decode, encode

PLAIN = [
    None,
    [True, -(2**80), float("inf"), "gr\u00fc\u00df \ud800", 1 - 2j, b"\0\xff"],
    {1: ("list", []), ("a", None): {frozenset({1}), 2.5}, "": {}},
]
ARRAYS = [
    np.arange(12, dtype=">i2").reshape(3, 4).T,
    np.zeros((0, 3), "float16"),
    np.array(["a", "\u00e9\u00e9"]),
    np.array(["2027-01-04"], "datetime64[D]"),
    np.array(True),
    np.float32(0.5),
    np.float64(0.25),
]


def packed(value):
    return b"".join(encode(value))


def forged(tree, rest=b""):
    text = tree if isinstance(tree, bytes) else json.dumps(tree).encode()
    return len(text).to_bytes(8, "big") + text + rest


@pytest.mark.parametrize("value", PLAIN + ARRAYS, ids=ascii)
def test_data_arrives_as_it_left(value):
    assert repr(decode(packed(value))) == repr(value)


def test_an_integer_may_have_any_length():
    huge = math.factorial(2000)
    value = [huge, -huge, 2**2048 - 1, 2**2055, -(2**2055), {huge: (huge,)}]
    assert decode(packed(value)) == value


def test_an_array_can_be_changed_and_a_subclass_arrives_as_its_base():
    decode(packed(np.zeros(2)))[0] = 1
    point = collections.namedtuple("Point", "x y")(1, 2)
    assert repr(decode(packed(collections.OrderedDict(at=point)))) == "{'at': (1, 2)}"


@pytest.mark.parametrize(
    ("value", "said"),
    [
        ({"a": [0, object()]}, r"result\['a'\]\[1\] is a object"),
        (np.array([None]), "numpy.ndarray of object"),
        (np.ma.array([1], mask=[True]), "MaskedArray"),
        (np.zeros(1, [("a", "i4")]), "numpy.ndarray of"),
    ],
)
def test_what_is_not_data_is_named(value, said):
    with pytest.raises(BadResult, match=said):
        encode(value)


@pytest.mark.parametrize(
    "content",
    [
        b"",
        pickle.dumps(print),
        forged(["array", "|O", [1], 8], b"A" * 8),
        forged(["array", "|V8", [1], 8], b"A" * 8),
        forged(["array", "<f4", [2**62, 4], 4], b"AAAA"),
        forged(["array", "<U0", [2**40], 0]),
        forged(["array", "<f4", [["list"]], 4], b"AAAA"),
        forged(["scalar", "<U1", [], 4], b"\xff" * 4),
        forged(["array", ">U1", [1], 4], b"\0\x11\0\0"),
        forged(["array", "<M8[0s]", [1], 8], b"A" * 8),
        forged(["tensor", "load", [1], 1], b"A"),
        forged(["bytes", 2**40]),
        forged(["bytes", -1], b"A"),
        forged(["eval", "1"]),
        forged({"__class__": "x"}),
        forged(["dict", 1]),
        forged(["set", ["list"]]),
        forged(1, b"more"),
        forged(b'["tuple",' * 200 + b"0" + b"]" * 200),
        forged(b"[" * 100_000),
    ],
    ids=lambda it: ascii(it[8:40]),
)
def test_a_hostile_result_is_refused(content):
    with pytest.raises(BadResult, match="the host's result is refused"):
        decode(content)


def test_damage_raises_nothing_but_bad_result():
    whole, chance, refused = packed([PLAIN, ARRAYS]), random.Random(1), 0
    for _ in range(3000):
        damaged = bytearray(whole)
        damaged[chance.randrange(len(whole))] = chance.choice(b'0189[],"-.OUVSe')
        try:
            decode(bytes(damaged))
        except BadResult:
            refused += 1
    assert 1000 < refused < 3000
