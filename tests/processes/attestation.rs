//! Signed reports: NVIDIA's real ones, and those of simulated chips.

use std::{fs, path::Path};

use base64::{Engine, prelude::BASE64_STANDARD};
use gpumart_attest::report::{CheckOutcome, ReportBundle, Roots, Verification, encoding, verify};
use gpumart_nvml_sim::{Chip, ChipIssuer};
use gpumart_protocol::B256;
use serde_json::Value;

use crate::harness::{Exit, Process, data, gpumart, text};

const NONCE: &str = "931d8dd0add203ac3d8b4fbde75e115278eefcdceac5b87671a748f32364dfcb";
/// While the recorded OCSP answers held: 2025-08-21T12:00Z.
const THEN: u64 = 1_755_777_600;
const MANIFESTS: [&str; 2] =
    ["NV_GPU_DRIVER_GH100_550.90.07.xml", "NV_GPU_VBIOS_1010_0200_882_96009F0001.xml"];

/// Everything that `verify` takes.
#[derive(Clone)]
struct Case {
    report: Vec<u8>,
    chain: Vec<u8>,
    nonce: B256,
    manifests: Vec<Vec<u8>>,
    revocations: Vec<Vec<u8>>,
    roots: Roots,
    at: u64,
}

fn real(name: &str) -> Vec<u8> {
    fs::read(data(&format!("attestation/{name}"))).unwrap()
}

impl Case {
    fn new(report: Vec<u8>, chain: Vec<u8>, roots: Roots) -> Self {
        let (manifests, revocations) = Default::default();
        Self {
            report,
            chain,
            nonce: NONCE.parse().unwrap(),
            manifests,
            revocations,
            roots,
            at: THEN,
        }
    }

    fn simulated(maker: &ChipIssuer, chip: &Chip) -> Self {
        let roots = Roots { device: maker.root().into(), ..Roots::NVIDIA };
        Self::new(chip.report(&NONCE.parse::<B256>().unwrap().0), chip.chain.clone().into(), roots)
    }

    fn h100() -> Self {
        Self::new(real("h100_report.bin"), real("h100_chain.pem"), Roots::NVIDIA)
    }

    fn h100_in_full() -> Self {
        let revocations =
            [2, 3, 4].map(|level| encoding::binary(&real(&format!("ocsp_l{level}.b64"))));
        Self {
            manifests: MANIFESTS.map(real).into(),
            revocations: revocations.into(),
            ..Self::h100()
        }
    }

    fn verify(&self) -> Verification {
        let Self { report, chain, nonce, manifests, revocations, roots, at } = self;
        verify(&ReportBundle { report, chain, nonce: *nonce, manifests, revocations }, roots, *at)
    }

    /// After the change, this is the first check to fail, for this reason.
    #[track_caller]
    fn fails(&self, name: &str, why: &str, change: impl FnOnce(&mut Self)) {
        let mut case = self.clone();
        change(&mut case);
        let found = case.verify();
        let failure = found.failure().unwrap_or_else(|| panic!("{found:#?}"));
        assert!(failure.name == name && failure.detail.contains(why), "{found:#?}");
        assert!(!found.ok && found.chip.is_none());
    }

    /// Changes every `step`th byte of the report in turn, and cuts it there.
    fn fails_when_damaged(&self, step: usize) {
        assert!(self.verify().ok, "{:#?}", self.verify());
        for index in (0..self.report.len()).step_by(step) {
            let mut case = self.clone();
            case.report[index] ^= 1 << (index % 8);
            assert!(case.verify().failure().is_some(), "a bit of byte {index}");
            self.fails("format", "truncated", |it| it.report.truncate(index));
        }
        self.fails("format", "1 bytes follow", |it| it.report.push(0));
        self.fails("nonce", "another nonce: 931d", |it| it.nonce.0[31] ^= 1);
        self.fails("signature", "did not sign", |it| it.report[60] ^= 1);
    }
}

fn certificates(chain: &[u8]) -> Vec<String> {
    let text = String::from_utf8_lossy(chain);
    text.split_inclusive("-----END CERTIFICATE-----")
        .map(|it| format!("{}\n", it.trim()))
        .take(5)
        .collect()
}

fn command(scratch: &Path, flags: &str) -> Exit {
    Process::spawn(gpumart(&format!("verify {flags}")), scratch).finish()
}

fn results(printed: &Value) -> Vec<&str> {
    printed["checks"].as_array().unwrap().iter().map(|check| text(&check["result"])).collect()
}

#[test]
fn a_simulated_chips_report_holds_only_whole_and_under_its_own_root() {
    let maker = ChipIssuer::default();
    let (chip, other) = (maker.chip("GH100"), maker.chip("GH100"));
    let case = Case::simulated(&maker, &chip);
    case.fails_when_damaged(1);
    assert_ne!(case.verify().chip, Case::simulated(&maker, &other).verify().chip);

    let claims = "its root, which calls itself `NVIDIA Device Identity CA`, is not the pinned one";
    case.fails("chain", claims, |it| it.roots = Roots::NVIDIA);
    case.fails("signature", "another chip's", |it| it.chain = other.chain.clone().into());
    case.fails("chain", "no certificate", |it| it.chain.clear());
    let (own, others) = (certificates(&case.chain), certificates(other.chain.as_bytes()));
    let with = |picked: &[&String]| picked.iter().flat_map(|it| it.bytes()).collect::<Vec<u8>>();
    case.fails("chain", "4 certificates", |it| {
        it.chain = with(&[&own[0], &own[1], &own[2], &own[4]])
    });
    // Either would give the report the identity of another key.
    case.fails("chain", "does not lead to", |it| {
        it.chain = with(&[&own[0], &others[1], &own[2], &own[3], &own[4]])
    });
    case.fails("chain", "not each the issuer", |it| {
        it.chain = with(&[&own[0], &own[2], &own[1], &own[3], &own[4]])
    });
    case.fails("chain", "does not lead to", |it| {
        *it = Case::simulated(&maker, &maker.chip_with_non_ca_issuer("GH100"))
    });

    for (fwid, why) in [(None, "names no firmware"), (Some(vec![0; 48]), "different firmware")] {
        let mut chip = chip.clone();
        chip.fwid = fwid;
        case.fails("fwid", why, |it| *it = Case::simulated(&maker, &chip));
    }
}

#[test]
fn verify_names_what_is_wrong_with_its_input() {
    let (scratch, chip) = (tempfile::tempdir().unwrap(), ChipIssuer::default().chip("GH100"));
    let write = |name, bytes: &[u8]| fs::write(scratch.path().join(name), bytes).unwrap();
    write("report", &chip.report(&NONCE.parse::<B256>().unwrap().0));
    write("chain", chip.chain.as_bytes());
    write("two.json", b"[{}, {}]");
    write("huge", &vec![0; 2 << 20]);
    let call = |flags: &str| command(scratch.path(), flags);

    let printed = call(&format!("--json --report report --chain chain --nonce {NONCE}")).json(1);
    let expected =
        ["passed", "passed", "failed", "passed", "passed", "not_made", "not_made", "not_made"];
    assert_eq!((&printed["ok"], results(&printed)), (&false.into(), expected.into()));
    for (report, why) in
        [("gone", "cannot read gone"), ("two.json", "2 cards' evidence"), ("huge", "is over")]
    {
        call(&format!("--report {report} --chain chain --nonce {NONCE}")).assert_refused(1, why);
    }
    call("--report report --chain chain --nonce 12").assert_refused(2, "64 hex digits");
    call(&format!("--report report --chain chain --nonce {NONCE} --at 2025"))
        .assert_refused(2, "a time in UTC");
}

#[test]
#[ignore = "needs GPUMART_TEST_DATA"]
fn the_three_real_reports_verify_however_they_are_saved() {
    let (scratch, folder) = (tempfile::tempdir().unwrap(), data("attestation"));
    let hopper: Value = serde_json::from_slice(&real("hopper_evidence.json")).unwrap();
    let of_hopper = |name| BASE64_STANDARD.decode(text(&hopper[0][name])).unwrap();
    let blackwell = alloy_primitives::hex::decode(real("blackwellAttestationReport.txt")).unwrap();
    let mut chips = std::collections::BTreeSet::new();
    for (report, chain, nonce, family) in [
        (real("h100_report.bin"), real("h100_chain.pem"), NONCE, "GH100"),
        (blackwell, real("blackwellCertChain.txt"), NONCE, "GB100"),
        (of_hopper("evidence"), of_hopper("certificate"), text(&hopper[0]["nonce"]), "GH100"),
    ] {
        let (hex, base64) =
            (alloy_primitives::hex::encode(&report), BASE64_STANDARD.encode(&report));
        let wrapped: String =
            base64.as_bytes().chunks(76).map(|it| format!("{}\r\n", it.escape_ascii())).collect();
        let utf16 = format!("\u{feff}0x{}\r\n", hex.to_uppercase())
            .encode_utf16()
            .flat_map(u16::to_le_bytes)
            .collect();
        fs::write(scratch.path().join("chain"), &chain).unwrap();
        for saved in [report, hex.into_bytes(), base64.into_bytes(), wrapped.into_bytes(), utf16] {
            fs::write(scratch.path().join("report"), saved).unwrap();
            let flags = format!("--json --report report --chain chain --nonce {nonce}");
            let printed = command(scratch.path(), &flags).json(0);
            assert_eq!(results(&printed), [["passed"; 5].as_slice(), &["not_made"; 3]].concat());
            assert_eq!((&printed["ok"], text(&printed["family"])), (&true.into(), family));
            chips.insert(printed["chip"].to_string());
        }
    }
    assert_eq!(chips.len(), 3);

    let at = |name: &str| format!("'{}'", folder.join(name).display());
    let flags = format!(
        "--json --report {0} --chain {0} --nonce {1}",
        at("hopper_evidence.json"),
        hopper[0]["nonce"]
    );
    command(scratch.path(), &flags).json(0);
    let flags = format!(
        "--json --report {} --chain {} --nonce {NONCE} --at 2025-08-21T12:00Z --manifest {} --ocsp {}",
        at("h100_report.bin"),
        at("h100_chain.pem"),
        MANIFESTS.map(at).join(" "),
        ["ocsp_l2.b64", "ocsp_l3.b64", "ocsp_l4.b64"].map(at).join(" "),
    );
    assert_eq!(results(&command(scratch.path(), &flags).json(0)), ["passed"; 8]);
}

#[test]
#[ignore = "needs GPUMART_TEST_DATA"]
fn a_real_report_fails_when_it_or_its_chain_is_changed() {
    let case = Case::h100();
    case.fails_when_damaged(7);
    case.fails("signature", "another chip's", |it| it.chain = real("blackwellCertChain.txt"));
    case.fails("chain", "valid only from", |it| it.at = 1_500_000_000);
    // A chain of one's own, with NVIDIA's real root put on its end.
    let forged = Case::simulated(&ChipIssuer::default(), &ChipIssuer::default().chip("GH100"));
    let chain =
        [certificates(&forged.chain)[..4].concat().into_bytes(), real("device_root.pem")].concat();
    case.fails("chain", "does not lead to", |it| (it.report, it.chain) = (forged.report, chain));

    for index in (0..case.chain.len()).step_by(17) {
        let mut changed = case.clone();
        changed.chain[index] ^= 4;
        let is_content = !case.chain
            [index.saturating_sub(1)..=(index + 1).min(case.chain.len() - 1)]
            .iter()
            .any(|it| b"\n=".contains(it));
        assert!(!(is_content && changed.verify().ok), "byte {index}");
    }
}

#[test]
#[ignore = "needs GPUMART_TEST_DATA"]
fn manifests_and_revocation_answers_are_checked_themselves() {
    let case = Case::h100_in_full();
    assert!(
        case.verify().checks.iter().all(|check| check.result == CheckOutcome::Passed),
        "{:#?}",
        case.verify()
    );
    let edit = |from: &'static str, to: &'static str| {
        move |it: &mut Case| {
            let xml = String::from_utf8_lossy(&it.manifests[0]).into_owned();
            assert!(xml.contains(from));
            it.manifests[0] = xml.replacen(from, to, 1).into();
        }
    };
    case.fails("manifests", "changed after it was signed", edit("80161aac", "80161aad"));
    case.fails(
        "manifests",
        "changed after it was signed",
        edit(r#"active="True""#, r#"active="False""#),
    );
    case.fails("manifests", "signature is wrong", edit("gMJpwh", "gMJpwi"));
    case.fails(
        "manifests",
        "not XML",
        edit("<SoftwareIdentity", "<!DOCTYPE a [<!ENTITY b 'c'>]><SoftwareIdentity"),
    );
    case.fails("manifests", "not the pinned one", |it| it.roots.manifest = Roots::NVIDIA.device);
    case.fails("manifests", "expired at 2026-06-01", |it| it.at = 1_790_000_000);
    case.fails("measurements", "no manifest is for VBIOS 96.00.9F.00.01", |it| {
        _ = it.manifests.pop()
    });

    // What lies inside the signature is not signed, and so is not read. Line ends are not content.
    let mut smuggled = case.clone();
    edit("</ds:KeyInfo>", r#"</ds:KeyInfo><ns0:Meta colloquialVersion="1"/><ns0:Payload/>"#)(
        &mut smuggled,
    );
    smuggled.manifests[1] =
        String::from_utf8_lossy(&case.manifests[1]).replace('\n', "\r\n").into();
    assert!(smuggled.verify().ok, "{:#?}", smuggled.verify());

    // Block 8 is the manifests' index 7.
    let mut tampered = case.clone();
    tampered.report[45 + 7 * 55 + 20] ^= 1;
    assert!(
        tampered.verify().checks[6].detail.contains("measurement 7 is not one that the driver's")
    );

    case.fails("revocation", "holds only from 2025-08-21T06:47", |it| it.at += 86_400);
    case.fails("revocation", "`GH100 A01 GSP BROM`: no answer is about it", |it| {
        _ = it.revocations.pop()
    });
    for answer in 0..3 {
        let der = &case.revocations[answer];
        let date = der.windows(8).position(|it| it == b"20250822").unwrap();
        case.fails("revocation", "signature is wrong", |it| {
            it.revocations[answer][date + 3] = b'9'
        });
        case.fails("revocation", "not its issuer's responder", |it| {
            *it.revocations[answer].last_mut().unwrap() ^= 1
        });
        case.fails("revocation", "cannot be read", |it| it.revocations[answer].truncate(99));
    }
}
