//! A container's start beside `docker run`, a WASI job beside plain wasmtime,
//! a host with idle leases beside one with none, and a sweep beside `xargs`.
//!
//! See docs/performance.md for the command. The two sides take turns. The last line is JSON.

mod rig;

use std::{
    env, fs,
    io::{self, BufRead, BufReader},
    process::{Command, Stdio},
    thread::sleep,
    time::{Duration, Instant},
};

use harness::{Daemon, Market, peak_mib};
use rig::*;
use serde_json::{Value, json};
use wasmtime::{Engine, Linker, Module, Store};
use wasmtime_wasi::{FsPerms, WasiCtx, p1};

const STARTS: usize = 15;
const ROUNDS: usize = 5;
const MANDELBROT: &str =
    concat!(env!("CARGO_MANIFEST_DIR"), "/examples/mandelbrot/mandelbrot.wasm");
const PICTURE: [&str; 2] = ["1600", "1000"];
const IDLE_TIME: Duration = Duration::from_secs(40);
const SLEEPERS: u32 = 50;
/// Given this, the benchmark's own executable is the plain wasmtime.
const PLAIN: &str = "plain-wasmtime";

fn main() {
    if env::args().nth(1).as_deref() == Some(PLAIN) {
        return plain_wasmtime();
    }
    if env::args().any(|word| word == "idle") {
        return println!(
            "{}",
            json!({ "idle_percent_of_a_core": idle(), "ms_with_a_dead_provider": lists() })
        );
    }
    if env::args().any(|word| word == "vacate") {
        return println!("{}", json!({ "start_ms": starts_after_idle_jobs() }));
    }
    if env::args().any(|word| word == "sweep") {
        return println!("{}", json!({ "sweep": sweep(), "many_jobs": many_jobs() }));
    }
    if env::args().any(|word| word == "starts") {
        return println!("{}", json!({ "start_ms_offline": starts("", "--network=none") }));
    }
    let figures = json!({
        "start_ms_offline": starts("", "--network=none"),
        "start_ms_with_internet": starts("--internet", "--network=bridge"),
        "wasi_ms": wasi(),
        "idle_percent_of_a_core": idle(), "ms_with_a_dead_provider": lists(),
    });
    println!("{figures}");
}

fn rig(name: &str) -> String {
    env::var(format!("GPUMART_TEST_{name}")).expect("run this under scripts/with-engine")
}

fn host(flags: &str) -> (Market, Daemon) {
    Market::selling(&format!(
        "--simulate H100 --price 2 --engine {} --cdi-dir {} {flags}",
        rig("ENGINE"),
        rig("CDI")
    ))
}

/// Runs a command to its end. Gives the milliseconds from its start to a line with each of `marks`.
fn time_lines<const N: usize>(mut command: Command, market: &Market, marks: [&str; N]) -> [f64; N] {
    let (reader, writer) = io::pipe().unwrap();
    command.stdin(Stdio::null()).stdout(writer.try_clone().unwrap()).stderr(writer);
    let began = Instant::now();
    let mut child = command.current_dir(market.scratch.path()).spawn().unwrap();
    drop(command);
    let lines: Vec<_> =
        BufReader::new(reader).lines().map(|line| (line.unwrap(), began.elapsed())).collect();
    assert!(child.wait().unwrap().success(), "{lines:?}");
    marks.map(|mark| {
        lines.iter().find(|(line, _)| line.contains(mark)).unwrap().1.as_secs_f64() * 1000.0
    })
}

/// The median of each figure, after one round to warm up.
fn medians<const N: usize>(rounds: usize, mut round: impl FnMut() -> [f64; N]) -> [f64; N] {
    let all: Vec<_> = (0..=rounds).map(|_| round()).skip(1).collect();
    std::array::from_fn(|figure| {
        let mut column: Vec<f64> = all.iter().map(|round| round[figure]).collect();
        column.sort_by(f64::total_cmp);
        column[column.len() / 2].round()
    })
}

fn starts(flags: &str, network: &str) -> Value {
    let ((market, _host), image) = (host(flags), format!("{}/busybox", rig("REGISTRY")));
    let [whole, once_paid, docker] = medians(STARTS, || {
        let ours =
            market.command("buyer", &format!("run --no-upload --image {image} -- echo marker"));
        let [paid, printed] = time_lines(ours, &market, ["starting", "marker"]);
        let mut docker = Command::new("docker");
        docker.args(["run", "--rm", network, &image, "echo", "marker"]);
        [printed, printed - paid, time_lines(docker, &market, ["marker"])[0]]
    });
    json!({ "gpumart_run": whole, "once_paid": once_paid, "docker_run": docker, "more": whole - docker })
}

/// A lease's first line on an empty card, and on cards whose idle jobs obey and ignore `SIGTERM`.
fn starts_after_idle_jobs() -> Value {
    let jobs = ["", "--when-idle 'sleep 999'", r#"--when-idle 'trap "" TERM; sleep 999'"#];
    let markets =
        jobs.map(|job| (Market::selling(&format!("--simulate H100 --price 2 {job}")), job));
    let [empty, obeys, ignores] = medians(STARTS, || {
        markets.each_ref().map(|((market, _), job)| {
            let has_job = || market.json("host", "provide cards")["cards"][0]["idle_job"] == true;
            harness::until("the idle job", || (job.is_empty() || has_job()).then_some(()));
            let line = format!("run '{}' --no-upload -- 0", harness::program("sleep"));
            time_lines(market.command("buyer", &line), market, ["asleep"])[0]
        })
    });
    json!({ "empty_card": empty, "job_obeys": obeys, "job_ignores_sigterm": ignores })
}

fn plain_wasmtime() {
    let (engine, mut wasi) = (Engine::default(), WasiCtx::builder());
    wasi.inherit_stdio().arg("job").args(&PICTURE).allow_blocking_current_thread(true);
    wasi.preopened_dir(".", "/", FsPerms::ReadWrite).unwrap();
    let (mut store, mut linker) = (Store::new(&engine, wasi.build_p1()), Linker::new(&engine));
    p1::add_to_linker_sync(&mut linker, |wasi| wasi).unwrap();
    let instance = linker.instantiate(&mut store, &Module::from_file(&engine, MANDELBROT).unwrap());
    instance
        .unwrap()
        .get_typed_func::<(), ()>(&mut store, "_start")
        .unwrap()
        .call(&mut store, ())
        .unwrap();
}

fn wasi() -> Value {
    let (market, _host) = host("");
    let [ours, plain] = medians(ROUNDS, || {
        let mut plain = Command::new(env::current_exe().unwrap());
        plain.arg(PLAIN);
        let ours = market.command("buyer", &format!("run {MANDELBROT} -- {}", PICTURE.join(" ")));
        [ours, plain].map(|command| time_lines(command, &market, ["wrote"])[0])
    });
    json!({ "gpumart_run": ours, "wasmtime": plain, "ratio": ours / plain })
}

/// The processor time of all that the host runs, the engine included, in percent of one core. That
/// is each process of the rig but the buyer's, the devnet's and our own.
fn host_percent() -> f64 {
    let ticks = || {
        let of = |process: fs::DirEntry| {
            let words = fs::read_to_string(process.path().join("cmdline")).ok()?;
            let is_hosts = !words.split('\0').any(|word| matches!(word, "engine" | "devnet"));
            let stat = fs::read_to_string(process.path().join("stat")).ok().filter(|_| is_hosts)?;
            stat.split_once(' ')?.0.parse().ok().filter(|id: &u32| *id != std::process::id())?;
            Some(
                stat.rsplit_once(") ")?
                    .1
                    .split(' ')
                    .skip(11)
                    .take(4)
                    .map(|it| it.parse::<f64>().unwrap())
                    .sum::<f64>(),
            )
        };
        fs::read_dir("/proc").unwrap().flatten().filter_map(of).sum::<f64>()
    };
    sleep(IDLE_TIME / 2);
    let before = ticks();
    sleep(IDLE_TIME);
    (ticks() - before) / IDLE_TIME.as_secs_f64()
}

fn idle() -> Value {
    const BOXES: u32 = 16;
    let (market, _host) = host(&format!("--simulate H100:{SLEEPERS}"));
    market.json("buyer", "wallet fund 1000");
    let none = host_percent();
    for number in 0..BOXES {
        let script = "for n in $(seq 5000); do echo $n >$n; done";
        market
            .json("buyer", &format!("rent --name box{number} --image {}/busybox", rig("REGISTRY")));
        assert_eq!(
            market.call("buyer", &format!("exec box{number} -- sh -c '{script}'")).code,
            Some(0)
        );
    }
    let boxes = host_percent();
    (0..BOXES).for_each(|number| _ = market.json("buyer", &format!("down box{number}")));
    (0..SLEEPERS).for_each(|_| _ = market.run("sleep", "-d --budget 1 -- 999").finish().json(0));
    let sleepers = host_percent();
    json!({ "no_lease": none, "each_box_of_5000_files": (boxes - none) / f64::from(BOXES), "each_sleeping_lease": (sleepers - none) / f64::from(SLEEPERS) })
}

/// A stopped provider is the worst kind of dead: its ports refuse nothing.
fn lists() -> Value {
    let (market, host) = host("--simulate H100:20");
    (0..20).for_each(|_| _ = market.run("sleep", "-d --budget 1 -- 999").finish().json(0));
    let time = || {
        medians(ROUNDS, || {
            ["ps", "costs"].map(|line| {
                time_lines(market.command("buyer", &format!("{line} --json")), &market, ["["])[0]
            })
        })
    };
    let [ps_alive, costs_alive] = time();
    host.process.signal(rustix::process::Signal::STOP);
    let [ps, costs] = time();
    json!({ "ps": ps, "ps_alive": ps_alive, "costs": costs, "costs_alive": costs_alive })
}

/// Waits for the engine to finish all of its jobs and leave, and gives its peak memory.
fn engine_peak_mib(market: &Market) -> f64 {
    let (pid, mut peak) = (market.json("buyer", "engine")["pid"].as_u64().unwrap() as u32, 0.0);
    while let Some(now) = peak_mib(pid) {
        peak = now;
        sleep(Duration::from_millis(50));
    }
    peak
}

/// A thousand tasks of one second on ten leases, from the command to the last refund.
fn sweep() -> Value {
    const TASKS: usize = 1000;
    let ((market, _host), image) =
        (host("--simulate H100:9"), format!("{}/busybox", rig("REGISTRY")));
    let shell = |script: &str| {
        let began = Instant::now();
        assert!(
            Command::new("sh")
                .args(["-ec", script])
                .stdout(Stdio::null())
                .status()
                .unwrap()
                .success()
        );
        began.elapsed().as_secs_f64()
    };
    shell(&format!(
        "for n in $(seq 0 9); do docker run -d --network none --name plain$n {image} sleep 9999; done"
    ));
    let xargs_s = shell(&format!(
        "for n in $(seq {TASKS}); do echo plain$((n % 10)) sleep 1; done | xargs -P 10 -L 1 docker exec"
    ));
    shell("docker rm -f $(seq -f plain%g 0 9)");

    let began = Instant::now();
    let line = format!(
        "run -d --name it --no-upload --image {image} --each n=1..{TASKS} --parallel 10 -- sleep 1"
    );
    market.json("buyer", &line);
    let (attached, engine_mib, ours_s) = std::thread::scope(|scope| {
        let peak = scope.spawn(|| engine_peak_mib(&market));
        let attached = market.json("buyer", "attach it");
        let ours_s = began.elapsed().as_secs_f64();
        (attached, peak.join().unwrap(), ours_s)
    });
    assert_eq!(
        (attached["tasks"].as_array().unwrap().len(), attached["leases"].as_array().unwrap().len()),
        (TASKS, 10)
    );
    json!({ "gpumart_s": ours_s, "xargs_s": xargs_s, "share_of_its_rate": xargs_s / ours_s, "engine_peak_mib": engine_mib })
}

/// Jobs are queued one by one with no host, and then run on a host with ten cards.
fn many_jobs() -> Value {
    let [few, many] = [20, 200].map(|count| {
        let market = Market::start();
        market.json("buyer", "wallet fund 1000");
        let began = Instant::now();
        (0..count).for_each(|_| _ = market.run("hello", "-d --wait 1h --budget 1").finish().json(0));
        let (submit_s, began) = (began.elapsed().as_secs_f64(), Instant::now());
        let _host = market.provide("host", "--simulate H100:10 --price 2");
        let engine_mib = engine_peak_mib(&market);
        let (run_s, jobs) = (began.elapsed().as_secs_f64(), market.json("buyer", "jobs"));
        assert_eq!(jobs.as_array().unwrap().iter().filter(|it| it["state"] == "succeeded").count(), count);
        json!({ "jobs": count, "submit_s": submit_s, "run_s": run_s, "engine_peak_mib": engine_mib })
    });
    let ratio = |name: &str| many[name].as_f64().unwrap() / few[name].as_f64().unwrap();
    json!({ "submit_ratio": ratio("submit_s"), "run_ratio": ratio("run_s"), "few": few, "many": many })
}
