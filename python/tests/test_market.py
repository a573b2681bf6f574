"""Failures on a real market. `tests/processes/containers/python.rs` starts one, and runs these."""

import os
import signal
import subprocess
import sys
import time

import pytest

import gpumart

SMALL = {"image": os.environ["REGISTRY"] + "/tools", "slice": "1g.6gb"}


def leases_of(prefix):
    [job] = [it for it in gpumart.jobs() if (it.name or "").startswith(prefix)]
    return job


def test_an_empty_wallet_and_a_market_with_no_match_are_named(monkeypatch, tmp_path):
    with pytest.raises(gpumart.NoMatch, match="gpu=B200"):
        gpumart.function(gpu="B200")(lambda: None).remote()
    with pytest.raises(gpumart.NotFound):
        gpumart.job("nothing")
    monkeypatch.setenv("GPUMART_HOME", str(tmp_path))
    with pytest.raises(gpumart.EmptyWallet, match="gpumart wallet fund"):
        gpumart.run(no_upload=True, **SMALL)


def test_a_failed_job_raises_with_its_log_and_no_secret():
    script = "echo $TOKEN $MODE; touch half; exit 3"
    job = gpumart.run(
        command=script,
        secrets={"TOKEN": "open-sesame"},
        env={"MODE": 1},
        no_upload=True,
        **SMALL,
    )
    with pytest.raises(
        gpumart.JobFailed, match=r"it exited with 3\n +\*\*\* 1"
    ) as caught:
        job.wait()
    assert (caught.value.exit_code, os.listdir(job.outputs())) == (3, ["half"])


def test_a_hostile_host_runs_no_code_here_and_an_idle_lease_ends(tmp_path):
    evil = b"cos\nmkdir\n(V%b\ntR." % bytes(tmp_path / "owned")

    @gpumart.function(idle=2, secrets={"TOKEN": "open-sesame"}, **SMALL)
    def turncoat():
        executor = sys._getframe(1).f_globals
        frames = executor["frames"]
        executor["answer"] = lambda _: [frames.frame(frames.PICKLE, evil)]
        return os.environ["TOKEN"]

    assert turncoat.remote() == "open-sesame"
    with pytest.raises(gpumart.BadResult, match="it is a pickle"):
        turncoat.remote()
    assert not (tmp_path / "owned").exists()
    job = leases_of("turncoat")
    while not (status := job.status()).charged:
        time.sleep(0.5)
    assert (len(status.leases), status.estimate) == (1, status.charged)
    assert turncoat.remote() == "open-sesame"
    turncoat.close()


def test_another_python_ends_the_lease(monkeypatch):
    monkeypatch.setattr("gpumart._pool.PYTHON", "3.99")

    @gpumart.function(**SMALL)
    def modern():
        pass

    with pytest.raises(
        gpumart.ImageError, match="the image has Python 3.11, and yours is 3.99"
    ):
        modern.remote()
    assert leases_of("modern").status().state == "cancelled"


@pytest.mark.parametrize(
    ("image", "said"), [("missing", "bad_image"), ("busybox", "bad_program")]
)
def test_an_image_that_is_missing_or_has_no_python_is_named(image, said):
    options = {**SMALL, "image": f"{os.environ['REGISTRY']}/{image}"}
    with pytest.raises(
        gpumart.ImageError, match=f"/{image}: its lease ended as `{said}`"
    ):
        gpumart.function(**options)(lambda: None).remote()


def test_a_program_that_a_box_lacks_is_a_failed_command():
    with gpumart.rent(no_upload=True, **SMALL) as box:
        assert box.exec(["nosuch"], check=False).exit_code == 127
        with pytest.raises(gpumart.CommandFailed, match="cannot run `nosuch`"):
            box.exec(["nosuch"])


def test_a_function_stops_at_its_budget():
    @gpumart.function(budget="0.06", parallel=1, **SMALL)
    def endless():
        time.sleep(9999)

    for _ in range(2):
        with pytest.raises(gpumart.NotRented, match="budget"):
            endless.remote()
    assert 0 < endless.cost() * 100 <= 6


def test_ctrl_c_ends_a_scripts_unnamed_job_and_names_the_other():
    script = f"""
import gpumart
options = dict(command="sleep 9999", no_upload=True, grace=1, **{SMALL})
gpumart.run(name="outliving", **options)
job = gpumart.run(**options)
print(job.id, flush=True)
job.wait()
"""
    with subprocess.Popen(
        [sys.executable, "-c", script],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        unnamed = process.stdout.readline().strip()
        process.send_signal(signal.SIGINT)
        said = process.communicate()[1]
    assert "goes on" in said and "ends with this process" in said, said
    assert gpumart.job(unnamed).wait(check=False).state == "cancelled"
    with gpumart.job("outliving") as named, pytest.raises(TimeoutError):
        named.wait(timeout=1)
