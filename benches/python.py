"""What `import gpumart` and a warm `.remote()` take, each beside the same work without gpumart.

It runs under scripts/python-tests and scripts/with-engine; see docs/performance.md.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor

import gpumart

COMMAND = [sys.executable, "-m", "gpumart", "--json"]
IMPORTS = {"import": "import gpumart", "import of all": "from gpumart import *"}
LARGE = bytes(32 << 20)


def echo(value: object) -> object:
    return value


def in_new_python(line: str) -> Callable[[], object]:
    return lambda: subprocess.run([sys.executable, "-c", line], check=True)


def report(what: str, times: int, **sides: Callable[[], object]) -> None:
    """Runs the sides by turns, after one round to warm them."""
    taken: dict[str, list[float]] = {name: [] for name in sides}
    for _ in range(times + 1):
        for name, work in sides.items():
            began = time.perf_counter()
            work()
            taken[name].append((time.perf_counter() - began) * 1000)
    medians = {name: statistics.median(all_[1:]) for name, all_ in taken.items()}
    own, other = medians.values()
    p99 = statistics.quantiles(taken["gpumart"][1:], n=100, method="inclusive")[-1]
    print(
        json.dumps(
            {"what": what, "median_ms": medians, "p99_ms": p99, "ratio": own / other}
        )
    )


@contextlib.contextmanager
def daemon(*words: str) -> Iterator[dict[str, str]]:
    with subprocess.Popen([*COMMAND, *words], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout
            yield json.loads(process.stdout.readline())
        finally:
            process.terminate()


def main() -> None:
    for what, line in IMPORTS.items():
        report(what, 40, gpumart=in_new_python(line), bare=in_new_python("pass"))
    engine, cdi, registry = (
        os.environ[f"GPUMART_TEST_{it}"] for it in ("ENGINE", "CDI", "REGISTRY")
    )
    remote = gpumart.function(image=f"{registry}/tools", parallel=1)(echo)
    with contextlib.ExitStack() as stack:
        os.chdir(
            stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        )
        local = stack.enter_context(ProcessPoolExecutor(1))
        local.submit(echo, 0).result()
        network = stack.enter_context(daemon("devnet", "--dir=net"))["network"]
        os.environ.update(
            GPUMART_NETWORK=network, GPUMART_HOME=os.path.abspath("buyer")
        )
        host = [
            "--home=host",
            "--simulate=H100",
            "--price=2",
            f"--engine={engine}",
            f"--cdi-dir={cdi}",
        ]
        stack.enter_context(daemon("provide", *host))
        subprocess.run(
            [*COMMAND, "wallet", "fund", "100"], check=True, stdout=subprocess.DEVNULL
        )
        stack.callback(remote.close)
        remote.remote(0)
        remote.close()
        began = time.perf_counter()
        remote.remote(0)
        print(
            json.dumps(
                {"what": "first call", "ms": (time.perf_counter() - began) * 1000}
            )
        )
        report(
            "call",
            2000,
            gpumart=lambda: remote.remote(1),
            pool=lambda: local.submit(echo, 1).result(),
        )
        report(
            "32 MiB",
            10,
            gpumart=lambda: remote.remote(LARGE),
            pool=lambda: local.submit(echo, LARGE).result(),
        )


if __name__ == "__main__":
    main()
