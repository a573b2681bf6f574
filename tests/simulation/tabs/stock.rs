//! A stock x402 client. It signs what it has been told that it was charged, plus each quote, and
//! believes every deposit that is acknowledged. It keeps no ledger, and never withdraws.

use std::{collections::BTreeMap, sync::Mutex};

use futures::{StreamExt, future::join_all};
use gpumart_payments::{Channel, UnsignedPayment, sample};
use gpumart_protocol::{B256, Usdc};

use super::seller::{self, Sent};
use crate::world::Sim;

struct Known {
    channel: Channel,
    charged: Usdc,
    balance: Usdc,
    first_total: Usdc,
}

/// One that does not `pay` never signs for more than its first voucher.
pub(super) async fn live(sim: Sim, pays: bool) {
    let (name, channels) = (sim.random_name(), Mutex::new(BTreeMap::<B256, Known>::new()));
    let call = async || {
        let ceiling = sim.random_ceiling();
        let quote = seller::quote(&sim, name, ceiling).await?;
        let (channel, promise) = {
            let mut channels = channels.lock().unwrap();
            let known = channels.entry(quote.nonce).or_insert_with(|| Known {
                channel: sim.new_channel(quote.nonce, None),
                charged: Usdc::ZERO,
                balance: Usdc::ZERO,
                first_total: quote.amount,
            });
            let total =
                if pays { known.charged.saturating_add(quote.amount) } else { known.first_total };
            let deposit = (total > known.balance)
                .then(|| known.channel.authorize(quote.deposit, sim.chain_now()));
            let promise = known.channel.promise(Usdc::ZERO, total, deposit);
            (known.channel.bare(), UnsignedPayment { amount: quote.amount, ..promise })
        };
        let mut stream =
            seller::call(&sim, name, sample::verified_payment(&channel, &promise), ceiling);
        while let Some(sent) = stream.next().await {
            match sent {
                Sent::Acknowledged(charged) => {
                    sim.require(charged <= quote.amount, || {
                        "a stock client was charged above its quote".into()
                    });
                    let mut channels = channels.lock().unwrap();
                    let known = channels.get_mut(&quote.nonce)?;
                    known.charged = known.charged.saturating_add(charged);
                    known.balance = known
                        .balance
                        .saturating_add(promise.deposit.iter().map(|it| it.amount).sum());
                }
                Sent::Bill(_) if pays => sim.note("stock call served"),
                Sent::Refused(true) if !pays => sim.note("unpaid call refused"),
                _ => {}
            }
        }
        Some(())
    };
    let client = async |calls| {
        for _ in 0..calls {
            sim.think().await;
            call().await;
        }
    };
    join_all((0..sim.between(1, 6)).map(|_| client(sim.between(1, 5)))).await;
}
