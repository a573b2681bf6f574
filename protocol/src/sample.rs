//! Builds sample messages for tests.
#![allow(missing_docs)]

use crate::*;

pub const NOW: u64 = 1_800_000_000;

pub fn network() -> Label {
    Label::lossy("testnet")
}

pub fn identity(seed: u8) -> Identity {
    Identity::from_seed(&[seed; 32])
}

pub fn offer(gpu: &str, slice: Option<&str>, price: &str) -> Offer {
    Offer {
        id: OfferId::derive(identity(0).key(), gpu, slice.unwrap_or_default()),
        vendor: Label::lossy("nvidia"),
        gpu: Label::lossy(gpu),
        slice: slice.map(Label::lossy),
        vram_mib: if slice.is_some() { 9984 } else { 81_559 },
        available: 2,
        cpu_millis: 4000,
        ram_mib: 16_384,
        disk_mib: 102_400,
        interconnect: None,
        scores: Vec::new(),
        price_per_hour: price.parse().expect("a sample's price is valid"),
        evidence: Evidence::Reported,
    }
}

/// Issued at [`NOW`], for 90 s.
pub fn announcement(sequence: u64, offers: Vec<Offer>) -> Announcement {
    let host = Host {
        name: Label::lossy("main"),
        addresses: vec![Label::lossy("/ip4/127.0.0.1/tcp/1")],
        relayed: false,
        arch: Label::lossy("x86_64"),
        driver: Some(Label::lossy("550.90.07")),
        cuda: Some(Label::lossy("12.4")),
        country: Some(Label::lossy("DE")),
        network_mbps: None,
        internet: false,
        runtimes: vec![Label::lossy("wasm")],
        available_until: None,
        keep_files_s: 86_400,
        min_charge: Tariff::DEFAULT_MIN_CHARGE,
        pay_to: Address::repeat_byte(0xaa),
    };
    Announcement { sequence, issued_at: NOW, expires_at: NOW + 90, host, offers }
}

/// For five minutes at 0.30 an hour.
pub fn receipt() -> Receipt {
    let channel = B256::repeat_byte(0xc4);
    Receipt {
        lease: LeaseId::of_channel(channel),
        gpu: Label::lossy("H100 SXM"),
        slice: Some(Label::lossy("1g.10gb")),
        evidence: Evidence::Reported,
        count: 1,
        price_per_hour: Usdc::from_micros(300_000),
        min_charge: Tariff::DEFAULT_MIN_CHARGE,
        seconds: 300,
        deposited: Usdc::from_micros(60_000),
        charged: Usdc::from_micros(25_000),
        refunded: Usdc::from_micros(35_000),
        exit_code: Some(134),
        end_reason: EndReason::Trapped,
        detail: Some("unreachable".to_owned()),
        ended_at: NOW + 301,
        scheme: Label::lossy("batch-settlement"),
        channel,
        transaction: Some(B256::repeat_byte(0x77)),
    }
}

/// A passing verdict on two H100s of the provider with this seed, valid for a day from [`NOW`].
pub fn verdict(provider: u8, sequence: u64) -> Verdict {
    let finding = Finding {
        gpu: Label::lossy("H100"),
        slice: None,
        vram_mib: 81_559,
        count: 2,
        level: Level::Challenged,
        gops: 1_300_000,
        chips: Vec::new(),
    };
    Verdict {
        sequence,
        issued_at: NOW,
        expires_at: NOW + 86_400,
        provider: identity(provider).key(),
        host: Label::lossy("main"),
        findings: vec![finding],
        failure: None,
    }
}

pub fn signed<T: Message>(seed: u8, message: &T) -> Signed<T> {
    Signed::sign(message, &network(), &identity(seed)).expect("a sample is valid")
}
