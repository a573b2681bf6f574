//! Secrets go only where they were named, and only when.

use std::fs;

use crate::harness::{Market, ONE_SLICED_H100, program};

const CREDENTIALS: [&str; 6] =
    [".env", "keys/id_ed25519", ".aws/credentials", ".netrc", "deploy", "backup.json"];

#[test]
fn no_upload_has_a_credential_that_nobody_named() {
    let (market, _host) = Market::selling(ONE_SLICED_H100);
    for name in CREDENTIALS[..5].iter().chain(&["train.py", ".env.example", "ignored"]) {
        market.write(&format!("project/{name}"), "-");
    }
    market.write("project/deploy", "-----BEGIN RSA PRIVATE KEY-----\n");
    market.write("project/.gitignore", "ignored\n");
    market.write("password", "secret");
    market.json("buyer", "wallet export project/backup.json --password-file password");

    let (run, work) = market.begin_cat("--workdir project --name job");
    let sent = |folder: &str| {
        Vec::from_iter(CREDENTIALS.into_iter().filter(|name| work.join(folder).join(name).exists()))
    };
    assert_eq!(sent("."), [""; 0]);
    assert_eq!(
        ["train.py", ".env.example", "ignored"].map(|name| work.join(name).exists()),
        [true, true, false]
    );
    market.call("buyer", "cp project job:").assert_refused(1, "credentials go only when named");
    market.json("buyer", "cp project/.env project/.aws job:named/");
    assert_eq!((sent("project"), sent("named")), (vec![], vec![".env", ".aws/credentials"]));
    assert!(
        run.finish()
            .stderr
            .contains("withheld   .aws/, .env, .netrc, backup.json, deploy, keys/id_ed25519")
    );

    market.write("task.yaml", "workdir: project\nfile_mounts:\n  /data: project\n");
    for (flags, withheld) in [
        ("--image a --workdir project --no-ignore", 6),
        ("task.yaml", 12),
        ("--image a --workdir project --include .env --include .aws", 4),
    ] {
        let upload = &market.json("buyer", &format!("run --dry-run {flags}"))["upload"];
        assert_eq!(upload["withheld"].as_array().unwrap().len(), withheld, "{flags}: {upload}");
    }
}

#[test]
fn a_whole_home_folder_is_refused() {
    let (market, _host) = Market::selling(ONE_SLICED_H100);
    market.write("me/.ssh/config", "");
    let mut command =
        market.command("buyer", &format!("run '{}' --vram 1GB --workdir me", program("hello")));
    command.env("HOME", market.path("me"));
    crate::harness::Process::spawn(command, market.scratch.path())
        .finish()
        .assert_refused(125, "your whole home folder");
}

#[test]
fn variables_come_from_files() {
    let (market, _host) = Market::selling(ONE_SLICED_H100);
    market.write("plain.env", "\u{feff}# settings\r\nexport A=\"two words\"\r\nB=file\r\n");
    market.write(".env", "TOKEN=hf_0123abcd\n");
    let exit = market.run("args", "--env-file plain.env --secret-file .env --env B=flag").finish();
    assert!(exit.stderr.contains("A=two words\nB=flag\nTOKEN=***\n"), "{exit:?}");
}

#[test]
fn hardware_that_fails_its_check_gets_no_secret() {
    let (market, _host) = Market::selling(ONE_SLICED_H100);
    let flags = "--secret TOKEN=hf_0123abcd --env PLAIN=plain_0123";
    let receipt = market.run("args", &format!("--verify=challenged {flags}")).finish().json(125);
    let spec = fs::read_to_string(market.path(&market.at_host(&receipt, "spec.json"))).unwrap();
    assert!(!spec.contains("plain_0123") && !spec.contains("base64"), "{spec}");

    let exit = market.run("args", &format!("--verify {flags}")).finish();
    assert!(exit.stderr.contains("PLAIN=plain_0123\nTOKEN=***\n"), "{exit:?}");
}
