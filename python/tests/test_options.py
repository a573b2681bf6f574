"""Keywords and errors, with the real executable and no market."""

import json
import subprocess
import sys
from datetime import timedelta

import pytest

import gpumart
from gpumart import _options


@pytest.fixture(autouse=True)
def empty_home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GPUMART_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("GPUMART_NETWORK", raising=False)


def command(*words):
    line = [sys.executable, "-m", "gpumart", *words]
    return subprocess.run(line, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("run", _options.RunOptions),
        ("rent", _options.BoxOptions),
        ("serve", _options.ServeOptions),
        ("offers", _options.Hardware),
    ],
)
def test_each_keyword_is_a_flag(name, options):
    known = command(name, "--help").replace("[", " ").split()
    keywords = dict.fromkeys(set(options.__annotations__) - {"secrets"}, True)
    assert [it for it in _options.flags(keywords) if it not in known] == []


def test_values_are_written_as_the_executable_reads_them():
    options = {
        "budget": 0.1 + 0.2,
        "time": timedelta(minutes=1.5),
        "env": {"A": "--json=1"},
        "each": {"lr": [1e-7, "a,b"], "seed": range(2)},
        "spot": False,
        "gpu": None,
        "replicas": (0, 3),
    }
    assert _options.flags(options) == [
        "--budget=0.3",
        "--for=90000ms",
        "--env=A=--json=1",
        '--each=lr=["1e-07", "a,b"]',
        '--each=seed=["0", "1"]',
        "--replicas=0..3",
    ]
    flags = _options.flags(options)[:-1]
    assert json.loads(command("run", "--json", "--dry-run", "--image=a", *flags))


def test_a_sweeps_list_is_literal_and_its_text_is_as_on_the_command_line():
    values = ["1..3", " c ", "a\\", "b"]
    listed, text = _options.flags({"each": {"p": values, "q": "1..3"}})
    assert json.loads(listed.removeprefix("--each=p=")) == values
    assert text == "--each=q=1..3"


@pytest.mark.parametrize("keyword", ["env", "labels", "secrets"])
def test_none_is_no_value(keyword):
    with pytest.raises(gpumart.InvalidSpec, match=f"`{keyword}` has None for A"):
        gpumart.run(image="a", **{keyword: {"A": None}})


@pytest.mark.parametrize("keyword", ["name", "port", "replicas", "entrypoint"])
def test_a_function_refuses_what_its_pool_sets(keyword):
    with pytest.raises(gpumart.InvalidSpec, match=f"takes no `{keyword}`"):
        gpumart.function(**{keyword: "1"})


def test_the_first_call_says_how_to_get_a_network():
    with pytest.raises(gpumart.NoNetwork, match="set GPUMART_NETWORK"):
        gpumart.run(image="a")


def test_a_wrong_value_is_named():
    with pytest.raises(gpumart.InvalidSpec, match="--max-price"):
        gpumart.offers(max_price="cheap")
    with pytest.raises(gpumart.InvalidSpec, match="unexpected argument '--gpus'"):
        gpumart.offers(gpus="H100")
    with pytest.raises(gpumart.InvalidSpec, match="the secret MISSING is no") as caught:
        gpumart.run(image="a", secrets=["MISSING=hunter2"])
    assert "hunter2" not in str(caught.value)
    with pytest.raises(gpumart.InvalidSpec, match="`budget`"):
        gpumart.function(budget="lots")


def test_each_public_name_loads_and_the_import_alone_loads_no_asyncio():
    script = "import sys, gpumart; assert 'asyncio' not in sys.modules; from gpumart import *"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_signal_that_wakes_no_wait_still_interrupts_a_call():
    # `interrupt_main` marks a signal as pending, as one that comes just before a wait does.
    script = """
import _thread, asyncio, signal
from gpumart._loop import Background
signal.signal(signal.SIGINT, signal.default_int_handler)
async def work():
    await asyncio.sleep(0.3)
    _thread.interrupt_main()
    await asyncio.sleep(30)
    print("not interrupted")
Background(work()).result()
"""
    ended = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=False
    )
    assert (ended.stdout, "KeyboardInterrupt" in ended.stderr) == ("", True)
