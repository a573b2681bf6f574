"""What goes to a host with a function, and what stays here."""

import importlib
import os
import subprocess
import sys
import textwrap

import pytest

import gpumart
from gpumart._pickling import pack_function

remote = gpumart.function()
CONFIG = """
    import os, threading
    BATCH, RATE, KEY, LOCK = 8, 0.5, os.environ["LOCAL_KEY"], threading.Lock()
    def doubled():
        return 2 * BATCH
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes modules in a new current folder, and imports the one named `app`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("LOCAL_KEY", "hunter2")
    names = set()

    def write(modules):
        for name, text in modules.items():
            file = tmp_path / f"{name}.py"
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(textwrap.dedent(text))
            names.add(name.partition("/")[0])
        importlib.invalidate_caches()
        return importlib.import_module("app")

    yield write
    for name in [it for it in sys.modules if it.partition(".")[0] in names]:
        del sys.modules[name]


def sent(function):
    return pack_function(function, "function", sends_modules=True).content


def test_a_module_goes_with_only_the_attributes_that_are_named(start, project):
    start()
    app = project(
        {
            "config": CONFIG,
            "tools/deep": "import config, app\nSPARE = config.KEY\ndef rate(): return config.RATE",
            "app": """
        import config, tools.deep
        def named(): return config.BATCH, config.doubled(), tools.deep.rate()
        def computed(name): return getattr(config, name, None)
        def given(module): return module.BATCH
        def passed(read): return read(config)
        def locked(): return config.LOCK
        """,
        }
    )
    assert b"hunter2" not in sent(app.named)
    assert remote(app.named).remote() == (8, 16, 0.5)
    assert remote(app.given).remote(app.config) == 8
    assert remote(app.passed).remote(lambda it: it.RATE) == 0.5
    assert remote(app.computed).remote("ABSENT") is None
    with pytest.raises(gpumart.RemoteError, match="`config.KEY` was not sent"):
        remote(app.computed).remote("KEY")
    with pytest.raises(gpumart.ArgumentError, match="`config.LOCK`, a lock, cannot"):
        remote(app.locked).remote()


def test_the_environment_is_the_hosts(start, project):
    start()
    text, raw, get, items = os.environ, os.environb, os.environ.get, os.environ.items()

    def read():
        return (
            text.get("LOCAL_KEY"),
            raw.get(b"LOCAL_KEY"),
            get("LOCAL_KEY"),
            dict(items).get("LOCAL_KEY"),
        )

    assert b"hunter2" not in sent(read)
    assert remote(read).remote() == (None,) * 4


def test_a_module_imported_inside_a_function_goes_as_source(start, project, tmp_path):
    start()
    app = project(
        {
            "helper": "from pkg import lazy\ndef run(): return lazy.four(2)\ndef fail(): 1 / 0",
            "pkg/__init__": "",
            "pkg/lazy": "def four(x):\n    from .inner.sub import three\n    return three(x) + x",
            "pkg/inner/sub": "import json\ndef three(x): return 3 * x",
            "pkg/unused": "KEY = 'hunter2'",
            "json/data": "KEY = 'hunter2'",
            "app": """
        def run(name):
            import helper
            return getattr(helper, name)()
        """,
        }
    )
    assert b"hunter2" not in sent(app.run)
    assert remote(app.run).remote("run") == 8
    with pytest.raises(ZeroDivisionError, match=r"def fail\(\): 1 / 0"):
        remote(app.run).remote("fail")
    (tmp_path / "helper.py").write_text("def run(): return 'edited'")
    assert remote(app.run).remote("run") == "edited"
    assert not {"helper", "pkg"} & sys.modules.keys()
    assert b"edited" not in pack_function(app.run, "run", sends_modules=False).content

    four = importlib.import_module("pkg.lazy").four
    assert remote(four).remote(1) == 4
    assert remote(lambda given: given(3)).remote(four) == 12


def test_a_cache_that_an_argument_reaches_stays_loaded(start, project):
    start()
    app = project(
        {
            "app": """
        import functools
        NAME = "small"
        @functools.cache
        def load(): return [NAME]
        @functools.cache
        def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
        class Config:
            def model(self):
                load().append(fib(3))
                return load()
        def loader(name): return functools.cache(lambda: name)
        def alone(config): return config.model()
        def both(config): return config.model() is load(), len(load())
        """
        }
    )
    alone, both = remote(app.alone), remote(app.both)
    assert [alone.remote(app.Config()) for _ in range(2)] == [
        ["small", 2],
        ["small", 2, 2],
    ]
    app.NAME = "large"
    assert alone.remote(app.Config()) == ["large", 2]
    assert [both.remote(app.Config()) for _ in range(2)] == [(True, 2), (True, 3)]
    loaders = map(app.loader, "aba")
    assert list(remote(lambda load: load()).map(loaders)) == list("aba")


def test_forked_workers_find_what_was_sent_by_its_name(start, project):
    project(
        {
            "pkg/__init__": "",
            "pkg/helper": "def cube(x): return x ** 3",
            "app": """
        import dataclasses, functools, multiprocessing, sys
        import gpumart
        from pkg.helper import cube

        @dataclasses.dataclass
        class Point:
            x: int
        @functools.cache
        def answer(x): return x * x
        def main(x): return Point(x)

        @gpumart.function()
        def spread(given):
            with multiprocessing.get_context("fork").Pool(2) as pool:
                found = [pool.map(it, [2]) for it in (answer, cube, given)]
                return found, pool.apply(main, [1]) == Point(1)
        def negate(x): return -x

        if __name__ == "__main__":
            from conftest import Host
            host = Host.__new__(Host)
            host.port, host.form = map(int, sys.argv[1:])
            gpumart._functions.pool_for = lambda _: host
            print(spread.remote(negate), spread.remote(answer))
        """,
        }
    )
    host = start()
    line = [sys.executable, "app.py", str(host.port), str(host.form)]
    env = {"PYTHONPATH": os.path.dirname(__file__)}
    printed = subprocess.check_output(line, env=env, text=True, timeout=60)
    assert printed == "([[4], [8], [-2]], True) ([[4], [8], [4]], True)\n"
