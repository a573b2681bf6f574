use super::*;

impl JobFile {
    fn parse(text: &str) -> anyhow::Result<Self> {
        Ok(Self::parse_all(text)?.remove(0))
    }
}

const SDL: &str = "\
services:
  app:
    image: vllm/vllm-openai:v1
    command: [bash, -c]
    args: [serve]
    env: [A=b=c, EMPTY=]
    expose: [{port: 8000, as: 80, to: [{global: true}]}]
profiles:
  compute:
    big:
      resources:
        cpu: {units: 500m}
        memory: {size: 16Gi}
        storage: [{size: 1Gi}, {size: 2Gi, attributes: {persistent: true}}, {size: 9Gi, attributes: {class: ram}}]
        gpu:
          units: 2
          attributes:
            vendor:
              nvidia: [{model: rtx4090, ram: 24Gi, interface: pcie}, {model: h100, interface: sxm}]
  placement:
    anywhere:
      pricing: {big: {denom: uakt, amount: 1}}
deployment:
  app:
    anywhere: {profile: big, count: 1}
";

fn gpus(resources: &str) -> (String, bool) {
    let file = JobFile::parse(&format!("resources:\n  {resources}")).unwrap();
    let show = |gpu: &GpuSpec| {
        let what = gpu.model.clone().or(gpu.vram_mib.map(|mib| mib.to_string()));
        format!("{}:{}", what.unwrap_or_default(), gpu.count)
    };
    (file.gpus.iter().map(show).collect::<Vec<_>>().join(" "), file.ordered)
}

fn notes(text: &str) -> Vec<(String, usize, bool)> {
    let notes = JobFile::parse(text).unwrap().notes;
    notes.into_iter().map(|it| (it.key, it.line, it.refused)).collect()
}

#[test]
fn accelerators_read_in_each_spelling() {
    for (typed, read, ordered) in [
        ("accelerators: h100", "H100:1", false),
        ("accelerators: A100-80gb:8", "A100-80GB:8", false),
        ("accelerators: {H100: 4}", "H100:4", false),
        ("accelerators: [L4:1, H100:2]", "L4:1 H100:2", true),
        ("accelerators: {L4:1, H100:2}", "L4:1 H100:2", false),
        ("accelerators: 24GB+", "22889:1", false),
        ("accelerators: 24 GiB", "22889:1", false),
        ("accelerators: nvidia:24Gi:2", "22889:2", false),
        ("accelerators: amd:MI300X:2", "MI300X:2", false),
        ("accelerators: 3090Ti", "3090TI:1", false),
        ("accelerators: 4090", "4090:1", false),
        ("ordered: [{accelerators: L4}, {accelerators: T4}]", "L4:1 T4:1", true),
        ("accelerators: L4\n  any_of: [{infra: a}, {accelerators: T4}]", "L4:1 T4:1", false),
        ("accelerators: L4\n  any_of: [{accelerators: T4}]", "T4:1", false),
    ] {
        assert_eq!(gpus(typed), (read.to_owned(), ordered), "{typed}");
    }
}

#[test]
fn amd_cards_are_taken_and_other_makers_refused() {
    assert_eq!(notes("resources:\n  accelerators: MI300X:8"), []);
    assert!(notes("resources:\n  accelerators: tpu-v5p-8")[0].2);
    let of = |vendor: &str| {
        let start = SDL.find("nvidia: [").unwrap();
        let line = SDL[start..].lines().next().unwrap();
        JobFile::parse(&SDL.replace(line, vendor)).unwrap()
    };
    for (vendor, model) in [("amd: [{model: mi300x}]", Some("MI300X")), ("amd:", None)] {
        let file = of(vendor);
        assert_eq!((file.gpus[0].model.as_deref(), file.gpus[0].is_amd), (model, true), "{vendor}");
        assert!(file.notes.iter().all(|it| !it.refused));
    }
    let vendors = |file: JobFile| Vec::from_iter(file.gpus.iter().map(|it| it.is_amd));
    let both = SDL.replace("nvidia: [", "amd:\n              nvidia: [");
    assert_eq!(vendors(JobFile::parse(&both).unwrap()).last(), Some(&true));
    assert_eq!(vendors(JobFile::parse("resources:\n  accelerators: amd:80GB+").unwrap()), [true]);
    assert!(of("intel: [{model: max1100}]").notes.iter().any(|it| it.refused));
}

#[test]
fn values_stay_as_they_were_typed() {
    let text = "envs: &base\r\n  V: 1.10\r\n  NO: no\r\n  ASK:\r\nsecrets:\r\n  <<: *base\r\n  V: 007\r\nrun: |\r\n  a\r\n  b\r\n";
    let file = JobFile::parse(text).unwrap();
    let values = |all: &Variables| all.values().cloned().collect::<Vec<_>>();
    assert_eq!(values(&file.env), [None, Some("no".into()), Some("1.10".into())]);
    assert_eq!(values(&file.secrets), [None, Some("no".into()), Some("007".into())]);
    assert_eq!(file.command.last().unwrap(), "a\nb\n");
    assert_eq!(file.image, None);
}

#[test]
fn what_cannot_be_honoured_is_named_with_its_line() {
    let text = "num_nodes: 17\nresources:\n  infra: aws\n  use_spot: false\n  image_id: ami-1\nfile_mounts:\n  /d: {name: b, store: oci}\n";
    let expected = [
        ("num_nodes", 1, true),
        ("resources.infra", 3, false),
        ("resources.image_id", 5, true),
        ("file_mounts./d.store", 7, true),
    ];
    assert_eq!(notes(text), expected.map(|(key, line, refused)| (key.to_owned(), line, refused)));
    assert_eq!(notes("num_nodes: 16"), []);
    let of_copies = notes(&SDL.replace("count: 1", "count: 3"));
    assert!(of_copies.contains(&("deployment.app.anywhere.count".into(), 25, false)));
}

#[test]
fn alternatives_may_repeat_what_they_share_and_no_more() {
    let text = "resources:\n  any_of:\n  - {accelerators: L4, memory: 8+}\n  - {accelerators: T4, memory: 8+}";
    assert_eq!((JobFile::parse(text).unwrap().memory_mib, notes(text)), (Some(8192), vec![]));
    assert_eq!(notes(&text.replacen("8+", "9", 1)), [("resources.any_of.memory".into(), 4, true)]);
    let of_tpu = notes("resources: {accelerators: tpu-v4-8}");
    assert_eq!(of_tpu, [("resources.accelerators".into(), 1, true)]);
}

#[test]
fn variables_fill_paths_and_leave_scripts_alone() {
    let text = "workdir: $S-a\nfile_mounts: {'/ck/${S}/$T': '${S}b'}\nrun: echo $S";
    let mut file = JobFile::parse(text).unwrap();
    file.fill(&mut [("S".to_owned(), "7".to_owned())].into(), &mut BTreeMap::new()).unwrap();
    assert_eq!((file.workdir.unwrap(), &*file.mounts[0].0), ("7-a".into(), Path::new("7b")));
    assert_eq!(file.command[5..], ["echo $S"]);
    assert_eq!(file.mounted["/ck/7/$T"].as_str(), ".gpumart-mounts/0");
}

#[test]
fn an_sdl_gives_its_service_and_its_profile() {
    let file = JobFile::parse(SDL).unwrap();
    let card = |model: &str, form: Option<&str>, vram_mib| GpuSpec {
        is_amd: false,
        model: Some(model.into()),
        form: form.map(Into::into),
        vram_mib,
        count: 2,
        share_millis: None,
        place: Placement::default(),
    };
    assert_eq!(file.gpus, [card("RTX4090", None, Some(22_889)), card("H100", Some("SXM"), None)]);
    assert_eq!([file.cpu_millis, file.memory_mib, file.disk_mib], [500, 16_384, 3072].map(Some));
    assert_eq!((file.command.join(" "), file.args.join(" ")), ("bash -c".into(), "serve".into()));
    assert_eq!((file.env["A"].as_deref(), &file.ports[..]), (Some("b=c"), &[8000][..]));
    assert!(file.notes.len() == 4 && file.notes.iter().all(|note| !note.refused));
}

#[test]
fn a_fault_has_its_line_and_its_cause() {
    let bomb = (1..30).fold("a0: &a0 [x, x]\n".to_owned(), |text, n| {
        text + &format!("a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1)
    });
    for (text, fault) in [
        (
            "name: a\nresources:\n  acelerators: L4",
            "line 3: there is no key `resources.acelerators`; did you mean `accelerators`?",
        ),
        ("Run: x", "did you mean `run`?"),
        ("zzz: x", "the keys here are name,"),
        ("run: a\nrun: b", "line 2: `run`: it is given twice"),
        ("resources:\n  accelerators: H100:1.5", "line 2: `resources.accelerators`: write MODEL"),
        ("resources:\n  disk_size: lots", "line 2: `resources.disk_size`: `lots` is not a size"),
        ("resources:\n  ports: 1-9999", "up to 64 ports"),
        ("run: [a", "it is not YAML"),
        ("execution: both\n---\nrun: a\n---\nrun: b", "write serial or parallel"),
        ("# nothing", "it is empty"),
        ("just words", "KEY: VALUE"),
        ("run: caf\u{fffd}", "not UTF-8"),
        ("a: &a [*a]", "refers to itself"),
        (&bomb, "too large"),
        (&"[".repeat(99), "line 1"),
        (
            &SDL.replace("  app:\n    image", "  db: {image: a}\n  app:\n    image"),
            "line 3: `services.app`: a lease runs one",
        ),
        (&SDL.replace("units: 2", "unit: 2"), "did you mean `units`?"),
    ] {
        let error = JobFile::parse(text).unwrap_err().to_string();
        assert!(error.contains(fault), "{error}");
    }
}

#[test]
fn spot_and_a_region_are_honoured_for_each_alternative() {
    let places = |text: &str| JobFile::parse(text).unwrap().places();
    let place =
        |is_spot, country: Option<&[u8; 2]>| Placement { is_spot, country: country.copied() };
    let in_ireland = places("resources: {use_spot: true, region: eu-west-1}");
    assert_eq!(in_ireland, [place(true, Some(b"IE"))]);
    assert_eq!(places("resources: {infra: k8s/us-east}"), [place(false, None)]);
    let text = "resources:\n  accelerators: L4\n  infra: aws/*/us-east-1a\n  any_of: [{use_spot: true}, {infra: gcp/europe-west4}]";
    assert_eq!(places(text), [place(true, Some(b"US")), place(false, Some(b"NL"))]);
    assert_eq!(notes(text), []);

    let mut file = JobFile::parse("resources: {region: mars-1}").unwrap();
    assert!(file.notes[0].refused);
    file.overrule(true, false);
    assert!(file.notes.is_empty());
}

#[test]
fn a_bare_image_is_a_containers_unless_it_is_a_machines() {
    let image = |id: &str| {
        let file = JobFile::parse(&format!("resources:\n  image_id: {id}")).unwrap();
        file.image.map(|it| it.to_string())
    };
    for id in [
        "ubuntu:24.04",
        "docker:ubuntu:24.04",
        "{docker: 'ubuntu:24.04', us-east-1: ami-1}",
        "{a: 'docker:ubuntu:24.04'}",
    ] {
        assert_eq!(image(id).as_deref(), Some("ubuntu:24.04"), "{id}");
    }
    for id in [
        "ami-0868a20f",
        "skypilot:gpu-ubuntu-2204",
        "projects/a/global/images/b",
        "canonical:ubuntu:22_04:latest",
        "{a: x, b: y}",
    ] {
        assert_eq!(image(id), None, "{id}");
    }
    assert_eq!(notes("setup: pip install docker\nrun: docker run x"), [("run".into(), 2, true)]);
}

#[test]
fn an_sdls_arguments_have_their_variables_filled() {
    let text =
        SDL.replace("[serve]", "['$(A) $(B) $$(A) $(date) $A $']").replace("EMPTY=", "'B=$(A)!'");
    let mut file = JobFile::parse(&text).unwrap();
    let env = file.env.clone().into_iter().map(|(name, value)| (name, value.unwrap()));
    let env = BTreeMap::from_iter(env);
    assert!(JobFile::parse(&text).unwrap().fill(&mut BTreeMap::new(), &mut env.clone()).is_err());
    file.fill(&mut env.clone(), &mut BTreeMap::new()).unwrap();
    assert_eq!(file.args, ["b=c b=c! $(A) $(date) $A $"]);
}

#[test]
fn recovery_and_autostop_are_read_in_each_of_their_forms() {
    let read = |resources: &str| {
        let file = JobFile::parse(&format!("run: a\nresources: {{{resources}}}")).unwrap();
        (file.retries, file.idle_s)
    };
    assert_eq!(read("job_recovery: FAILOVER"), (Some(0), None));
    assert_eq!(read("job_recovery: none"), (None, None));
    assert_eq!(read("job_recovery: {strategy: none}"), (None, None));
    assert_eq!(read("job_recovery: {max_restarts_on_errors: 3}"), (Some(3), None));
    assert_eq!(read("autostop: 10"), (None, Some(600)));
    assert_eq!(read("autostop: 2h"), (None, Some(7200)));
    assert_eq!(read("autostop: {idle_minutes: 5, down: true}"), (None, Some(300)));
    assert_eq!(read("autostop: false"), (None, None));
}

#[test]
fn buckets_and_models_get_their_places() {
    let text = "\
workdir: {url: https://example.org/a.git, ref: $BRANCH}
file_mounts:
  /data: s3://sets/$SET
  /data/more: {source: gs://more}
  ~/out: {name: mine, store: gcs, mode: MOUNT_CACHED}
  /code: {name: unused, source: [src, a/b.py], mode: COPY}
  /seeded: {name: seeds, source: seeds}
  /weights: hf://a/b@v1
";
    let mut file = JobFile::parse_all(text).unwrap().remove(0);
    for typed in ["https://example.org:8443/a.bin?x=1", "r2://b/c/:./here:rw", "hf://c/d"] {
        file.add_data(typed).unwrap();
    }
    let env = [("SET", "one"), ("BRANCH", "dev")].map(|(name, value)| (name.into(), value.into()));
    file.fill(&mut env.into(), &mut BTreeMap::new()).unwrap();
    let data = file.data.iter().map(|it| format!("{} {} {}", it.url, it.upload, it.writes_back));
    let expected = [
        "https://example.org:8443/a.bin?x=1 a.bin false",
        "s3://sets/one .gpumart-mounts/0 false",
        "gs://mine .gpumart-mounts/2 true",
        "seeds .gpumart-mounts/6 true",
        "r2://b/c/ here true",
        "gs://more .gpumart-mounts/0/more true",
    ];
    assert_eq!(Vec::from_iter(data), expected);
    let local =
        Vec::from_iter(file.mounts.iter().map(|(from, to)| format!("{} {to}", from.display())));
    assert_eq!(
        local,
        ["seeds .gpumart-mounts/6", "src .gpumart-mounts/5/src", "a/b.py .gpumart-mounts/5/b.py"]
    );
    assert_eq!(
        file.models,
        [("hf://c/d".into(), None), ("hf://a/b@v1".into(), Some("/weights".into()))]
    );
    assert_eq!(Vec::from_iter(file.mounted.keys()), ["/code", "/data", "/seeded"]);
    assert!(file.command.ends_with(&["/work/.gpumart-mounts/2/".into(), "~/out".into()]));
    assert_eq!(file.git.unwrap().reference.unwrap(), "dev");
}

#[test]
fn a_service_has_skypilots_defaults_and_its_notes_are_only_for_serving() {
    let text = "service:\n  readiness_probe: {path: /v1/chat, post_data: {max_tokens: 1}}\n  tls: {keyfile: k}\n  \
        replica_policy: {min_replicas: 0, max_replicas: 3, target_qps_per_replica: {L4: 1, H100: 4}}";
    let JobFile { service, service_notes, .. } = JobFile::parse(text).unwrap();
    assert_eq!(
        (service.replicas, service.target_rate, service.fallback),
        (Some([0, 3]), Some(1.0), Some(false))
    );
    assert_eq!([service.up_delay, service.down_delay].map(|it| it.unwrap().as_secs()), [300, 1200]);
    assert_eq!(service.probe_body, Some(serde_json::json!({ "max_tokens": 1 })));
    assert_eq!(notes(text), [("service".into(), 1, false)]);
    let refused = service_notes.iter().filter(|it| it.refused).map(|it| &it.key);
    assert_eq!(Vec::from_iter(refused), ["service.tls"]);
    assert!(JobFile::parse("service: {replicas: 2, replica_policy: {min_replicas: 1}}").is_err());
}

#[test]
fn an_akash_service_has_its_count_of_replicas_at_its_main_port() {
    let text = SDL
        .replace("count: 1", "count: 3")
        .replace("expose: [", "expose: [{port: 22, to: [{global: true}]}, ");
    let service = JobFile::parse(&text).unwrap().service;
    assert_eq!((service.replicas, service.port), (Some([3, 3]), Some(8000)));
}

#[test]
fn a_docker_run_has_its_variables_filled_as_a_shell_would() {
    let filled = |rest: &str| {
        let mut file = JobFile::parse(&format!("run: docker run {rest}")).unwrap();
        let values = [("TWO", "-e A=it's"), ("NONE", ""), ("ODD", "#a\\b\"$TWO")];
        let mut env = values.map(|(name, value)| (name.into(), value.into())).into();
        let missing = file.fill(&mut env, &mut BTreeMap::new()).unwrap();
        (
            file.args.join("|"),
            env.remove("A"),
            missing.join("|"),
            file.notes.iter().any(|it| it.refused),
        )
    };
    assert_eq!(
        filled("$TWO $NONE a $TWO \"$TWO\" $NONE \"$NONE\" $ODD \"x ${ODD}\""),
        (
            "-e|A=it's|-e A=it's||#a\\b\"$TWO|x #a\\b\"$TWO".into(),
            Some("it's".into()),
            "".into(),
            false
        )
    );
    assert_eq!(filled("-v $HOME/a:/a -e B=$WHO a $WHAT/x").2, "WHAT|WHO");
    assert!(filled("a --seed ${SEED:-1}").3);
}

#[test]
fn a_probe_whose_key_has_no_value_cannot_be_served() {
    let text = "service: {readiness_probe: {path: /, headers: {Authorization: Bearer $KEY}}}";
    let missing = [false, true].map(|is_served| {
        let mut file = JobFile::parse(text).unwrap();
        is_served.then(|| file.serve());
        file.fill(&mut BTreeMap::new(), &mut BTreeMap::new()).unwrap().concat()
    });
    assert_eq!(missing, ["", "KEY"]);
}
