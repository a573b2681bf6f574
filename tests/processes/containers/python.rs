//! The Python package, from its wheel. `scripts/python-tests` installs that, and runs these.

use super::*;
use crate::harness::{data, installed, until};

const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");

impl Market {
    /// Runs a line as `buyer` in the folder `project`, with the wheel's Python and no Rust on `PATH`.
    /// `$TESTS` is the folder of the package's tests.
    fn python(&self, line: &str) -> Process {
        std::fs::create_dir_all(self.path("project")).unwrap();
        let mut shell = Command::new("bash");
        shell.args(["-ec", &format!("cd project; {line}")]).env_clear().envs([
            ("PATH", format!("{}/bin:/usr/bin:/bin", rig("VENV"))),
            ("HOME", self.path("user").display().to_string()),
            ("GPUMART_HOME", self.path("buyer").display().to_string()),
            ("GPUMART_NETWORK", text(&self.ready["network"]).into()),
            ("PYTHONDONTWRITEBYTECODE", "1".into()),
            ("REGISTRY", rig("REGISTRY")),
            ("TESTS", format!("{REPOSITORY}/python/tests")),
        ]);
        Process::spawn(shell, self.scratch.path())
    }

    #[track_caller]
    fn await_no_open_job(&self) {
        let is_over = |it: &Value| !it["ended_at"].is_null();
        until("all jobs to end", || {
            self.json("buyer", "jobs").as_array().unwrap().iter().all(is_over).then_some(())
        });
    }
}

/// Waits for as long as it goes on printing.
fn finish_slowly(mut process: Process) -> Exit {
    while !process.has_exited() {
        let printed = |it: &Process| it.stdout().len() + it.stderr().len();
        let seen = printed(&process);
        until("more output", || (process.has_exited() || printed(&process) > seen).then_some(()));
    }
    process.finish()
}

/// `scenario.py` fine-tunes too, if `set_up` puts the example beside it.
fn work_while_a_host_dies(set_up: &str, runner: &str) -> String {
    let (market, dying) = selling("");
    let _others = ["second", "third"].map(|home| market.provide(home, &host_flags("")));
    let mut work = market
        .python(&format!("{set_up} cp \"$TESTS/scenario.py\" .; python {runner} scenario.py"));
    if !set_up.is_empty() {
        work.expect("step 30");
    }
    work.expect("squaring");
    work.expect("now a host dies");
    let died = dying.ready["peer_id"].clone();
    drop(dying);
    let exit = finish_slowly(work);
    let printed = exit.output().to_owned();
    assert!(printed.contains("squaring 99\n") && printed.ends_with("all done\n"), "{exit:?}");
    let leases = market.json("buyer", "ps");
    let of_function = |it: &&Value| it["name"].as_str().is_some_and(|it| it.starts_with("square"));
    let hosts = std::collections::BTreeSet::from_iter(
        leases.as_array().unwrap().iter().filter(of_function).map(|it| text(&it["provider"])),
    );
    assert!(hosts.len() == 3 && hosts.contains(text(&died)), "{leases:#}");
    market.await_no_open_job();
    printed
}

#[test]
#[ignore = "needs the wheel: run scripts/python-tests"]
fn a_notebook_maps_100_inputs_on_three_hosts_while_one_dies_and_calls_a_service() {
    work_while_a_host_dies("", "\"$TESTS/notebook.py\"");
}

#[test]
#[ignore = "needs the wheel: run scripts/python-tests"]
fn a_notebooks_interrupt_and_restart_leave_only_the_named_job_and_say_so() {
    let (market, _host) = selling("");
    let exit = finish_slowly(market.python("python \"$TESTS/notebook.py\" \"$TESTS/restart.py\""));
    for said in ["kept is not stopped", "USDC) is still open, from earlier", "cancelled\n"] {
        assert!(exit.output().contains(said), "no `{said}` in {exit:?}");
    }
    market.await_no_open_job();
}

#[test]
#[ignore = "needs the wheel: run scripts/python-tests"]
fn failures_on_a_market_are_typed_errors() {
    let (market, _host) = selling("");
    finish_slowly(
        market.python("python -m pytest -v -p no:cacheprovider \"$TESTS/test_market.py\""),
    )
    .output();
    market.await_no_open_job();
}

#[test]
#[ignore = "needs the wheel: run scripts/python-tests"]
fn the_manuals_examples_run() {
    let (engine, cdi) = (rig("ENGINE"), rig("CDI"));
    let (market, _host) = Market::selling(&format!(
        "--simulate H100:2 --price 2 --engine '{engine}' --cdi-dir '{cdi}'"
    ));
    let config = std::fs::read(data("models/Qwen--Qwen3-8B/config.json")).unwrap();
    market.write("project/model/config.json", config);
    let pages = ["docs/python.md", "README.md", "python/README.md"]
        .map(|it| format!("'{REPOSITORY}/{it}'"))
        .join(" ");
    let exit = finish_slowly(market.python(&format!("python \"$TESTS/manual.py\" {pages}")));
    for said in ["took 111 steps", "return int(text)", "0.25 0.", "3\n", "[0, 1, 4, 9,"] {
        assert!(exit.output().contains(said), "no `{said}` in {exit:?}");
    }
    market.await_no_open_job();
}

#[test]
#[ignore = "needs PyTorch: run scripts/slow-tests"]
fn long_a_script_and_a_notebook_each_fine_tune_map_and_serve() {
    for runner in ["", "\"$TESTS/notebook.py\""] {
        let printed =
            work_while_a_host_dies(&format!("cp '{REPOSITORY}'/examples/finetune/* .;"), runner);
        assert!(printed.contains("step 30"), "{printed}");
    }
}

/// The image has Python 3.12, and so has the environment with PyTorch that is made from its files.
#[test]
#[ignore = "needs PyTorch: run scripts/slow-tests"]
fn long_the_example_function_returns_tensors_and_refuses_another_python() {
    let (market, _host) = selling("");
    let example = include_str!("../../../examples/function/perplexity.py");
    let own = format!(
        "image=\"{}\", slice=\"2g.12gb\", internet=False, parallel=1, budget=20",
        image("pytorch")
    );
    market.write(
        "project/example.py",
        example.replace("vram=\"5GB\", ", "").replace("budget=2", &own),
    );
    let refused = finish_slowly(market.python("python example.py"));
    assert!(
        refused.stderr.contains("ImageError: the image has Python 3.12, and yours is 3.11"),
        "{refused:?}"
    );

    let python = installed("pytorch/root/opt/conda/bin/python");
    let line = format!(
        "'{python}' -m venv --system-site-packages ../torch
        ../torch/bin/pip install --quiet --no-deps '{}'
        cp -r '{}'/lib/*/site-packages/cloudpickle ../torch/lib/*/site-packages
        ../torch/bin/python example.py
        cd \"$TESTS\"; \"$OLDPWD/../torch/bin/python\" tensors.py",
        rig("WHEEL"),
        rig("VENV")
    );
    let exit = finish_slowly(market.python(&line));
    let scores = Vec::from_iter(
        exit.output().lines().filter_map(|it| it.split(' ').next()?.parse::<f64>().ok()),
    );
    assert!(scores.len() == 2 && scores[0] < scores[1] / 2.0, "{exit:?}");
    market.await_no_open_job();
}
