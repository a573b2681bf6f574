//! What is kept of a job that loses its lease. The tests do the job's work in its folder.

use std::{
    fs::{self, File},
    io::Write,
    path::{Path, PathBuf},
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use serde_json::Value;

use crate::harness::{Daemon, Market, Process, noise, text, until};

const SPOT: &str = "--simulate H100 --price 36 --spot-price 3.60";

fn begin(flags: &str) -> (Market, Daemon, Process, PathBuf) {
    let (market, host) = Market::selling(SPOT);
    market.write("project/input", "given");
    market.write("project/todo", "given");
    let mut run = market
        .run("sleep", &format!("--workdir project --out out --checkpoint-every 1s {flags} -- 999"));
    run.expect("asleep");
    let work = market.newest_work("host");
    (market, host, run, work)
}

fn write(work: &Path, name: &str, content: impl AsRef<[u8]>) {
    fs::create_dir_all(work.join(name).parent().unwrap()).unwrap();
    fs::write(work.join("draft"), content).unwrap();
    fs::rename(work.join("draft"), work.join(name)).unwrap();
}

impl Market {
    /// Our copies of a file, in all the checkpoints that there are.
    fn copies(&self, name: &str) -> Vec<Vec<u8>> {
        let all = fs::read_dir(self.path("buyer/buyer/checkpoints")).unwrap().flatten();
        all.filter_map(|copy| fs::read(copy.path().join(name)).ok()).collect()
    }

    /// Writes a job's state, and waits until a pull that has it is over.
    fn save_and_await(&self, work: &Path, name: &str, content: &[u8]) {
        write(work, name, content);
        let folder = Path::new(name).with_file_name("beat.log");
        for beat in ["1", "2"].map(|it| format!("{name}{it}")) {
            write(work, folder.to_str().unwrap(), &beat);
            until("a pull", || {
                self.copies(folder.to_str().unwrap()).contains(&beat.clone().into()).then_some(())
            });
        }
        assert!(self.copies(name).contains(&content.to_vec()));
    }

    /// Ends the job's lease, and gives the work folder of its next.
    fn move_job(&self, run: &Process, work: &Path) -> PathBuf {
        let (lease, begun) = (work.parent().unwrap().file_name().unwrap().display(), || {
            run.stderr().matches("asleep").count()
        });
        let before = begun();
        self.json("host", &format!("provide evict {lease} --reason test"));
        until("the next lease", || (begun() > before).then_some(()));
        self.newest_work("host")
    }

    fn down(&self, work: &Path) -> Value {
        self.json(
            "buyer",
            &format!("down {}", work.parent().unwrap().file_name().unwrap().display()),
        )
    }
}

#[test]
fn a_spot_job_goes_on_with_all_that_it_wrote() {
    let (market, _host, run, work) = begin("--spot");
    for (name, content) in [
        ("checkpoints/model.pt", "first"),
        ("metrics.csv", "1\n"),
        ("train.log", "1\n"),
        ("input", "changed"),
    ] {
        write(&work, name, content);
    }
    fs::remove_file(work.join("todo")).unwrap();
    let first = work.parent().unwrap().file_name().unwrap().display().to_string();

    let work = market.move_job(&run, &work);
    let read = |name: &str| fs::read_to_string(work.join(name)).unwrap_or_default();
    assert_eq!(["checkpoints/model.pt", "input", "todo"].map(read), ["first", "changed", ""]);
    for (name, content) in
        [("checkpoints/model.pt", "later"), ("metrics.csv", "2\n"), ("train.log", "1\n2\n")]
    {
        write(&work, name, content);
    }
    market.down(&work);

    // Only the log that was begun anew has something that the later one lacks.
    assert_eq!(run.finish().json(143)["kept_both"].as_array().unwrap().len(), 1);
    let saved =
        ["checkpoints/model.pt", "train.log", "metrics.csv", &format!("metrics.csv.{first}")]
            .map(|name| market.read(&format!("out/{name}")));
    assert_eq!(saved, [&b"later"[..], b"1\n2\n", b"2\n", b"1\n"]);
}

#[test]
fn a_later_lease_does_not_replace_an_output_that_it_was_not_given() {
    let (market, _host, run, work) = begin("--checkpoint state");
    write(&work, "metrics.csv", "first");
    let work = market.move_job(&run, &work);
    assert!(!work.join("metrics.csv").exists());
    write(&work, "metrics.csv", "second");
    market.down(&work);
    let first = run.finish().json(143)["earlier"][0]["lease"].clone();
    assert_eq!(market.read("out/metrics.csv"), b"second");
    assert_eq!(market.read(&format!("out/metrics.csv.{}", text(&first))), b"first");
}

#[test]
fn a_growing_file_does_not_stop_the_pulls() {
    let (market, _host, _run, work) = begin("--checkpoint state");
    market.save_and_await(&work, "state/model", b"first");
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut logs = ["train.log", "events.bin"]
                .map(|name| File::create(work.join("state").join(name)).unwrap());
            while !is_over.load(Relaxed) && logs[0].metadata().unwrap().len() < 1 << 20 {
                logs.iter_mut().for_each(|log| log.write_all(b"step\n").unwrap());
                std::thread::sleep(Duration::from_millis(1));
            }
        });
        until("the logs", || work.join("state/events.bin").exists().then_some(()));
        // Large enough that the logs surely grow while it is fetched.
        for model in ["second", "third!"].map(|it| it.repeat(2 << 20)) {
            write(&work, "state/model", &model);
            until("the model", || {
                (market.copies("state/model") == [model.as_bytes()]).then_some(())
            });
        }
        assert!(
            fs::metadata(work.join("state/train.log")).unwrap().len() < 1 << 20,
            "the pulls waited for the log"
        );
        is_over.store(true, Relaxed);
    });
    assert!(!market.copies("state/train.log").is_empty());
}

#[test]
fn the_only_whole_checkpoint_outlasts_a_job_that_fails() {
    for (fault, code) in [("disk", 137), ("crash", 143)] {
        let (market, _host, run, work) = begin("--checkpoint state --disk 2MiB");
        market.save_and_await(&work, "state/model", &noise(100_000));
        if fault == "disk" {
            write(&work, "state/model", noise(3 << 20));
        } else {
            fs::remove_file(work.join("state/model")).unwrap();
            write(&work, "state/model.part", "half");
            market.down(&work);
        }
        let exit = run.finish();
        let ended = exit.json(code);
        assert!(market.copies("state/model") == [noise(100_000)], "{fault}: {}", exit.stderr);
        assert!(Path::new(text(&ended["checkpoint"])).join("model").exists());
    }
}

#[test]
fn a_job_that_is_cut_off_as_it_saves_goes_on_from_its_last_whole_state() {
    let (market, _host, run, work) = begin("--checkpoint state");
    market.save_and_await(&work, "state/step-1", &noise(100_000));
    fs::remove_file(work.join("state/step-1")).unwrap();
    write(&work, "state/step-2", noise(20_000));
    let work = market.move_job(&run, &work);
    assert_eq!(
        ["state/step-1", "state/step-2"].map(|name| work.join(name).exists()),
        [true, false]
    );
}

#[test]
fn state_that_a_failed_job_has_deleted_is_kept_whatever_it_wrote_since() {
    for name in ["model.pt", "results.jsonl"] {
        let (market, _host, run, work) = begin("--checkpoint .");
        market.save_and_await(&work, name, &noise(100_000));
        fs::remove_file(work.join(name)).unwrap();
        market.save_and_await(&work, "cache.bin", &noise(200_000));
        market.down(&work);
        let exit = run.finish();
        assert!(
            market.copies(name) == [noise(100_000)]
                && exit.stderr.contains("an earlier checkpoint"),
            "{name}: {}",
            exit.stderr
        );
    }
}

#[test]
fn a_download_that_the_job_has_deleted_does_not_hold_back_its_saves() {
    let (market, _host, run, work) = begin("--checkpoint .");
    market.save_and_await(&work, "download.zip", &noise(100_000));
    fs::remove_file(work.join("download.zip")).unwrap();
    write(&work, "model.pt", "saved");
    assert_eq!(fs::read(market.move_job(&run, &work).join("model.pt")).unwrap(), b"saved");
}
