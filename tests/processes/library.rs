//! The buyer's library, called in this process.

use std::{sync::Arc, time::Duration};

use gpumart_buyer::{Buyer, Config, ErrorKind, Event, JobResult, JobSpec, Mode, Stage};
use gpumart_protocol::{EndReason, Usdc};
use tokio::runtime::Runtime;

use crate::harness::{Market, program, text};

const HOST: &str = "--simulate L4 --price 3600";

async fn buyer(market: &Market, home: &str) -> Arc<Buyer> {
    let config = Config::load(&market.path("net/network.toml"), Some(market.path(home)));
    Buyer::open(config.unwrap()).await.unwrap()
}

fn spec(market: &Market, name: &str) -> JobSpec {
    let (file, out) = (Some(program(name).into()), Some(market.path("out")));
    JobSpec { file, out, budget: "5".parse().unwrap(), ..JobSpec::default() }
}

#[test]
fn a_spec_gives_events_and_a_receipt_or_an_error_of_its_kind() {
    let (market, _host) = Market::selling(HOST);
    Runtime::new().unwrap().block_on(async {
        let (funded, hello) = (buyer(&market, "buyer").await, spec(&market, "hello"));
        let (mut job, mut stages, mut output) = (funded.submit(hello.clone()), vec![], vec![]);
        while let Some(event) = job.next_event().await {
            match event {
                Event::Stage { stage, .. } => stages.push(stage),
                Event::Output { bytes, .. } => output.extend(bytes),
                _ => {}
            }
        }
        use Stage::{Matching, Paying, Running, Settling, Starting};
        assert_eq!(stages, [Matching, Paying, Starting, Running, Settling]);
        assert!(String::from_utf8(output).unwrap().contains("hello\n"));
        let JobResult::Finished(end) = job.wait().await.unwrap() else { panic!("it detached") };
        assert_eq!(end.receipt.exit_code, Some(0));
        assert_eq!(funded.costs().await.unwrap()[0].charged, end.receipt.charged);

        let changed = |change: fn(&mut JobSpec)| {
            let mut spec = hello.clone();
            change(&mut spec);
            spec
        };
        for (spec, kind) in [
            (changed(|it| it.nodes = Some(0)), ErrorKind::InvalidSpec),
            (changed(|it| (it.mode, it.out) = (Mode::Detached, None)), ErrorKind::InvalidSpec),
            (changed(|it| it.selection.gpu = Some("H100".into())), ErrorKind::NoMatch),
            (changed(|it| it.budget = Usdc::ZERO), ErrorKind::NotRented),
        ] {
            assert_eq!(funded.submit(spec).wait().await.unwrap_err().kind, kind);
        }
        let refused = buyer(&market, "poor").await.submit(hello).wait().await;
        assert_eq!(refused.unwrap_err().kind, ErrorKind::EmptyWallet);
        assert_eq!(funded.leases(0).await.unwrap().len(), 1);
    });
}

#[test]
fn a_stopped_or_dropped_handle_ends_its_lease() {
    let (market, _host) = Market::selling(HOST);
    Runtime::new().unwrap().block_on(async {
        let buyer = buyer(&market, "buyer").await;
        for is_dropped in [false, true] {
            let wait = Some(Duration::from_secs(30));
            let mut job = buyer.submit(JobSpec { wait, ..spec(&market, "spin") });
            while !matches!(
                job.next_event().await.unwrap(),
                Event::Stage { stage: Stage::Running, .. }
            ) {}
            if is_dropped {
                drop(job);
            } else {
                assert!(job.stopper().stop());
                job.wait().await.unwrap();
            }
            let reason = loop {
                match buyer.leases(0).await.unwrap().pop().unwrap().end_reason {
                    Some(reason) => break reason,
                    None => tokio::time::sleep(Duration::from_millis(100)).await,
                }
            };
            assert_eq!(reason, EndReason::Stopped);
        }
    });
}

#[test]
fn attach_needs_no_executable() {
    let (market, _host) = Market::selling("--simulate L4 --price 1");
    let lease = market.run("spin", "--for 3s --handoff lease.json").finish().json(0);
    Runtime::new().unwrap().block_on(async {
        let other = buyer(&market, "other").await;
        let id = other.import_handoff(&market.path("lease.json")).await.unwrap().to_string();
        assert_eq!(id, text(&lease["lease"]));
        let end = other.attach(id, Some(market.path("out"))).wait().await.unwrap();
        let JobResult::Finished(end) = end else { panic!("{end:?}") };
        assert_eq!(end.receipt.end_reason, EndReason::TimeLimit);
    });
}
