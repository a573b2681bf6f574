//! A folder arrives as it is, in both directions, and what comes home replaces nothing of the user's.
//!
//! The job is `cat`. The tests do its work in its folder, and end it by closing its input.

use std::{
    fs::{self, File, Permissions},
    os::unix::fs::{MetadataExt, PermissionsExt, symlink},
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, SystemTime},
};

use serde_json::{Value, json};

use crate::harness::{Market, ONE_SLICED_H100, Process, text};

impl Market {
    /// Gives the run once its job has begun, and its work folder at `host`.
    pub(crate) fn begin_cat(&self, flags: &str) -> (Process, PathBuf) {
        let mut run = self.run("cat", flags);
        run.send("the job has begun\n");
        run.expect("the job has begun\n");
        (run, self.newest_work("host"))
    }

    pub(crate) fn newest_work(&self, host: &str) -> PathBuf {
        let newest = self
            .json("buyer", "ps")
            .as_array()
            .unwrap()
            .iter()
            .rfind(|it| it["state"] != "ended")
            .unwrap()
            .clone();
        self.path(&format!("{host}/provider/leases/{}/work", text(&newest["lease"])))
    }
}

fn set_time(path: &Path, seconds: u64) {
    File::open(path)
        .unwrap()
        .set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(seconds))
        .unwrap();
}

fn make_tree(root: &Path) {
    for folder in ["app", "common", "empty/inner", "private"] {
        fs::create_dir_all(root.join(folder)).unwrap();
    }
    for (name, mode) in [("common/lib.py", 0o444), ("app/run", 0o750), ("private/data", 0o600)] {
        fs::write(root.join(name), name).unwrap();
        fs::set_permissions(root.join(name), Permissions::from_mode(mode)).unwrap();
    }
    for (target, link) in
        [("../common", "app/common"), ("app/run", "latest"), ("not-yet", "dangling")]
    {
        symlink(target, root.join(link)).unwrap();
    }
    fs::set_permissions(root.join("private"), Permissions::from_mode(0o700)).unwrap();
    for (name, seconds) in [
        "common/lib.py",
        "app/run",
        "private/data",
        "empty/inner",
        "empty",
        "app",
        "common",
        "private",
    ]
    .iter()
    .zip(1_000_000_000..)
    {
        set_time(&root.join(name), seconds);
    }
}

/// A line for each entry, with all that must stay as it is.
fn describe(root: &Path) -> Vec<String> {
    let mut lines = Vec::new();
    for entry in fs::read_dir(root).unwrap().map(Result::unwrap) {
        let (name, it) = (entry.file_name().into_string().unwrap(), entry.metadata().unwrap());
        if it.is_symlink() {
            lines.push(format!("{name} -> {:?}", fs::read_link(entry.path()).unwrap()));
            continue;
        }
        lines.push(format!(
            "{name} {:o} {} {:?}",
            it.mode(),
            it.mtime(),
            fs::read_to_string(entry.path()).ok()
        ));
        if it.is_dir() {
            lines.extend(describe(&entry.path()).iter().map(|line| format!("{name}/{line}")));
        }
    }
    lines.sort();
    lines
}

#[test]
fn links_modes_times_and_empty_folders_arrive_and_come_home() {
    let (market, _host) = Market::selling(ONE_SLICED_H100);
    make_tree(&market.path("project"));
    let expected = describe(&market.path("project"));
    let (run, work) = market.begin_cat("--workdir project --out out --name job");
    assert_eq!(describe(&work), expected);

    market.json("buyer", "cp project job:copied");
    market.json("buyer", "cp job:copied back");
    assert_eq!(
        [describe(&work.join("copied")), describe(&market.path("back"))],
        [expected.clone(), expected.clone()]
    );

    make_tree(&work.join("made"));
    symlink("/work/made/app", work.join("absolute")).unwrap();
    for (target, link) in [("/etc", "etc"), ("..", "up"), ("made/app/common/../../..", "chained")] {
        symlink(target, work.join(link)).unwrap();
    }
    let exit = run.finish();
    assert_eq!(exit.json(0)["files"].as_array().unwrap().len(), 7, "{exit:?}");
    assert_eq!(describe(&market.path("out/made")), expected);
    assert_eq!(fs::read_link(market.path("out/absolute")).unwrap(), Path::new("made/app"));
    assert_eq!(fs::read_dir(market.path("out")).unwrap().count(), 2);
    assert!(exit.stderr.contains("not brought back: chained, etc, up"), "{}", exit.stderr);
}

#[test]
fn what_git_tracks_arrives_and_a_name_that_cannot_is_left_out() {
    let (market, _host) = Market::selling(ONE_SLICED_H100);
    for name in ["config.json", "result.json", "Icon\r"] {
        market.write(&format!("project/{name}"), "");
    }
    market.write("project/.gitignore", "*.json\n");
    let git = |line: &str| {
        assert!(
            Command::new("git")
                .args(line.split(' '))
                .current_dir(market.path("project"))
                .status()
                .unwrap()
                .success()
        )
    };
    git("init -q");
    git("add -f config.json");
    let (run, work) = market.begin_cat("--workdir project");
    assert_eq!(
        ["config.json", "result.json", ".git"].map(|name| work.join(name).exists()),
        [true, false, false]
    );
    assert!(run.finish().stderr.contains("refused    Icon"));
}

#[test]
fn a_change_is_told_by_content() {
    let (market, _host) = Market::selling(ONE_SLICED_H100);
    (0..20).for_each(|number| market.write(&format!("project/{number}"), "old"));
    market.write("project/touched", "same");
    let (run, work) = market.begin_cat("--workdir project --out out");
    for path in (0..20).map(|number| work.join(number.to_string())) {
        let time = fs::metadata(&path).unwrap().modified().unwrap();
        fs::write(work.join("new"), "new").unwrap();
        File::open(work.join("new")).unwrap().set_modified(time).unwrap();
        fs::rename(work.join("new"), path).unwrap();
    }
    set_time(&work.join("touched"), 5);
    assert_eq!(run.finish().json(0)["files"].as_array().unwrap().len(), 20);
    assert!((0..20).all(|number| market.read(&format!("out/{number}")) == b"new"));
}

#[test]
fn outputs_replace_only_what_is_unchanged_since_it_was_sent() {
    let (market, _host) = Market::selling(ONE_SLICED_H100);
    market.write("project/.gitignore", "model.pt\nruns\n");
    for name in ["sent", "edited", "model.pt", "elsewhere/a"] {
        market.write(&format!("project/{name}"), "mine");
    }
    symlink("elsewhere", market.path("project/runs")).unwrap();
    let (run, work) = market.begin_cat("--workdir project --out project");
    market.write("project/edited", "edited meanwhile");
    fs::create_dir_all(work.join("runs")).unwrap();
    for name in ["sent", "edited", "model.pt", "runs/a"] {
        fs::write(work.join(name), "job's").unwrap();
    }

    let exit = run.finish();
    let (receipt, read) = (exit.json(0), |name: &str| {
        String::from_utf8(market.read(&format!("project/{name}"))).unwrap()
    });
    let id = text(&receipt["lease"]);
    assert_eq!(
        ["sent", "edited", "model.pt", "elsewhere/a"].map(read),
        ["job's", "edited meanwhile", "mine", "mine"]
    );
    assert_eq!(
        [format!("edited.{id}"), format!("model.pt.{id}"), format!("runs.{id}/a")]
            .map(|it| read(&it)),
        ["job's"; 3]
    );
    assert!(exit.stderr.contains("kept both"), "{}", exit.stderr);
    assert_eq!(receipt["kept_both"][0], json!([format!("project/edited.{id}"), "project/edited"]));

    // Fetching again makes no more copies.
    assert_eq!(
        market.json("buyer", &format!("attach {id} --out project"))["files"],
        receipt["files"]
    );
}

#[test]
fn a_resumed_folder_follows_local_edits_and_keeps_the_jobs_work() {
    let (market, _host) = Market::selling(ONE_SLICED_H100);
    for name in ["project/old/gone.py", "project/state", "dataset"] {
        market.write(name, "first");
    }
    let (run, work) = market.begin_cat("--workdir project --name first");
    for name in ["train.py", "copied-then-gone.py"] {
        market.write(&format!("project/{name}"), "first");
    }
    market.json("buyer", "cp project/train.py project/copied-then-gone.py dataset first:");
    fs::write(work.join("state"), "job's").unwrap();
    fs::set_permissions(work.join("train.py"), std::os::unix::fs::PermissionsExt::from_mode(0o755))
        .unwrap();
    run.finish().json(0);

    market.write("project/train.py", "later");
    fs::remove_dir_all(market.path("project/old")).unwrap();
    ["project/copied-then-gone.py", "dataset"]
        .iter()
        .for_each(|it| fs::remove_file(market.path(it)).unwrap());
    let (run, work) = market.begin_cat("--workdir project --resume first");
    let found = ["train.py", "state", "dataset", "old/gone.py", "copied-then-gone.py"]
        .map(|name| fs::read_to_string(work.join(name)).ok());
    assert_eq!(json!(found), json!(["later", "job's", "first", Value::Null, Value::Null]));
    assert_eq!(
        std::os::unix::fs::MetadataExt::mode(&work.join("train.py").metadata().unwrap()) & 0o100,
        0o100
    );
    assert!(
        !work.join("old").exists()
            && run.finish().stderr.contains("deleted    copied-then-gone.py, old/gone.py")
    );
}
