//! Volumes as claims, which Kubernetes' own controllers bind to disks that the test provides.

use super::*;

#[test]
#[ignore = "needs a cluster: run scripts/wider-tests"]
fn a_volume_is_a_claim_that_jobs_mount_and_cp_reaches() {
    let market = Market::for_cluster();
    let mut controllers = Command::new("kube-controller-manager");
    let which = "persistentvolume-binder-controller,persistentvolumeclaim-protection-controller";
    controllers.args([
        "--leader-elect=false",
        "--secure-port=0",
        "--controllers",
        which,
        "--kubeconfig",
    ]);
    controllers.arg(env::var("KUBECONFIG").unwrap());
    let _controllers = Process::spawn(controllers, market.scratch.path());
    for name in ["disk-1", "disk-2"] {
        market.write(&format!("{name}/lost+found/a"), "");
        let on_rig =
            json!({ "key": "kubernetes.io/hostname", "operator": "In", "values": ["rig"] });
        let spec = json!({
            "capacity": { "storage": "1Gi" }, "accessModes": ["ReadWriteOnce"], "storageClassName": "fast",
            "local": { "path": market.path(name) },
            "nodeAffinity": { "required": { "nodeSelectorTerms": [{ "matchExpressions": [on_rig] }] } },
        });
        let disk = json!({ "apiVersion": "v1", "kind": "PersistentVolume", "metadata": { "name": name }, "spec": spec });
        market.write("disk.json", disk.to_string());
        market.kubectl("create --filename disk.json");
    }
    let flags = format!("{PRICE} --selector pool=real --storage-class fast");
    let _host = Daemon::start(market.spawn_cluster(&rig("KUBECONFIG"), &flags));
    let run = |script: &str| {
        let exit = market.in_pod("--volume data:/data", script).finish();
        assert_eq!(exit.code, Some(0), "{exit:?}");
        exit.stderr
    };
    let claims = || market.kubectl("get pvc --output name");

    market.json("buyer", "volumes create data --size 100MiB");
    market.write("given", "1\n");
    market.json("buyer", "cp given data:");
    run("echo 2 >>/data/given; umask 77; mkdir /data/own; echo 3 >/data/own/made");
    let first = claims();
    assert!(run("ls /data; cat /data/given").contains("given\nown\n1\n2\n"));
    assert_eq!(market.shell("cat disk-*/files/own/made").finish().output(), "3\n");
    market.json("buyer", "cp data: back");
    assert_eq!([market.read("back/given"), market.read("back/own/made")], [&b"1\n2\n"[..], b"3\n"]);
    assert_eq!((first.lines().count(), claims()), (1, first.clone()));

    market.json("buyer", "cp given data:more");
    assert!(run("cat /data/given /data/own/made /data/more").contains("1\n2\n3\n1\n"));
    market.assert_billed(&market.json("buyer", "volumes delete data"));
    until("the claims to go", || claims().is_empty().then_some(()));
    market.assert_nothing_is_left();
}
