"""A function's calls, on a real worker that runs on this machine in place of a lease."""

import asyncio
import functools
import os
import pickle
import signal
import threading
import time
from decimal import Decimal

import cloudpickle
import pytest

import gpumart
from gpumart import _answers, _loop, _pool
from gpumart._remote import frames

remote = gpumart.function()


@functools.cache
def loaded():
    return [os.getpid()]


@remote
def countdown(number):
    return [number, *countdown(number - 1)] if number else []


def test_a_function_goes_with_its_helpers_and_stays_loaded(start):
    start()

    @remote
    def count():
        loaded().append(0)
        return len(loaded()), countdown(2)

    assert [count.remote(), count.remote()] == [(2, [2, 1]), (3, [2, 1])]
    assert cloudpickle.list_registry_pickle_by_value() == set()


def test_output_of_any_origin_comes_before_the_result_with_secrets_masked(
    start, capsys
):
    start()

    @remote
    async def noisy():
        print("\u00e9" * 100_000)
        os.write(2, b"open-sesame\n")
        return bytes(5 << 20)

    assert noisy.remote() == bytes(5 << 20)
    assert capsys.readouterr() == ("\u00e9" * 100_000 + "\n", "***\n")


def test_an_exception_has_its_class_and_its_traceback(start):
    start()

    @remote
    def fail(error):
        raise error  # its own line

    with pytest.raises(KeyError, match="^KeyError: 'k'") as caught:
        fail.remote(KeyError("k"))
    assert "raise error  # its own line" in caught.value.remote_traceback
    assert "executor" not in caught.value.remote_traceback
    errors = fail.map([SystemExit(0), StopIteration()], return_exceptions=True)
    assert [(type(it), it.type_name) for it in errors] == [
        (gpumart.RemoteError, "SystemExit"),
        (gpumart.RemoteError, "StopIteration"),
    ]


@pytest.mark.parametrize(
    "raised", [KeyError("k"), FileNotFoundError(2, "no"), SystemExit(1)]
)
def test_an_exception_can_be_pickled(start, raised):
    start()

    @remote
    def fail(error):
        raise error

    [error] = fail.map([raised], return_exceptions=True)
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))


def test_a_map_yields_the_error_of_an_input_that_is_unsendable_or_cut_off(start):
    host = start()
    call = host.call

    async def lose_one(function, arguments):
        if b"lost" in arguments:
            raise gpumart.LeaseLost("cut off")
        return await call(function, arguments)

    host.call = lose_one
    inputs, same = [1, threading.Lock(), "lost", 4], remote(lambda it: it)
    results = list(same.map(inputs, return_exceptions=True))
    assert list(map(type, results)) == [
        int,
        gpumart.ArgumentError,
        gpumart.LeaseLost,
        int,
    ]
    strict = same.map(inputs)
    assert next(strict) == 1
    with pytest.raises(gpumart.ArgumentError):
        next(strict)


def test_a_method_is_sent_with_its_instance(start):
    start()

    class Scale:
        def __init__(self, factor):
            self.factor = factor

        @remote
        def times(self, number):
            return self.factor * number

        @remote
        def twice(self, number):
            return self.times(self.times(number))

    assert (Scale(2).times(3), Scale(3).twice.remote(1)) == (6, 9)
    assert list(Scale(4).times.map([1, 2])) == [4, 8]
    assert Scale.times.remote(Scale(5), 1) == 5


def test_a_crash_and_a_cancelled_call_leave_the_lease_usable(start, tmp_path):
    start()
    with pytest.raises(gpumart.RemoteError, match="was killed by SIGSEGV"):
        remote(lambda: os.kill(os.getpid(), signal.SIGSEGV)).remote()
    mark = tmp_path / "begun"
    call = _loop.Background(remote(lambda: (mark.touch(), time.sleep(9999)))._remote())
    while not mark.exists():
        time.sleep(0.02)
    call.cancel()
    assert countdown.remote(1) == [1]


def test_what_cannot_be_sent_is_named_before_anything_is_rented():
    lock = threading.Lock()
    with pytest.raises(
        gpumart.ArgumentError, match="the argument `number`, a lock, cannot"
    ):
        countdown.remote(lock)
    with pytest.raises(
        gpumart.ArgumentError, match="`lock`, which lambda uses, a lock, cannot"
    ):
        remote(lambda: lock).remote()
    with pytest.raises(gpumart.ArgumentError, match="the arguments have 64 MiB"):
        countdown.remote(bytes(64 << 20))
    with pytest.raises(TypeError, match="missing a required argument"):
        countdown.remote()


def test_a_result_is_unpickled_only_on_request(start):
    host = start()
    with pytest.raises(gpumart.BadResult, match="result is a decimal.Decimal"):
        remote(lambda: Decimal(1)).remote()
    host.form = frames.PICKLE
    assert remote(lambda: Decimal(1)).remote() == Decimal(1)


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        (frames.frame(frames.PICKLE, b"cos\nabort\n(tR."), "it is a pickle"),
        (frames.frame(frames.DATA, b"cos\nabort\n(tR."), "is refused"),
        (frames.HEAD.pack(frames.DATA, 1 << 50), "too long"),
        (frames.frame(99, b""), "not what gpumart's worker sends"),
        (frames.frame(frames.ERROR, b'{"types": [1]}'), "malformed"),
    ],
)
def test_a_hostile_answer_runs_nothing(answer, said):
    async def read():
        stream = asyncio.StreamReader()
        stream.feed_data(answer)
        stream.feed_eof()
        return await _answers.read(stream, [], allow_pickle=False)

    with pytest.raises(gpumart.BadResult, match=said):
        asyncio.run(read())


@pytest.mark.parametrize(
    ("args", "said"),
    [
        (["3.99"], f"the image has Python {_pool.PYTHON}, and yours is 3.99"),
        (
            [_pool.PYTHON, "--no-index", "missing"],
            "(?s)has failed.*No matching distribution",
        ),
    ],
)
def test_an_image_that_will_not_do_says_why(start, args, said):
    start(*args)
    with pytest.raises(gpumart.ImageError, match=said):
        countdown.remote(1)
