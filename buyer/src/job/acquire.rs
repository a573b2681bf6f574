//! Gets a job a lease: at once, or when its standing bid is filled.

use std::{collections::BTreeMap, time::Duration};

use anyhow::ensure;
use gpumart_net::clock::{self, format_time};
use gpumart_payments::Secret;
use gpumart_protocol::{Host, Identity, Job, Limits, PeerKey, Right, Tenure, Usdc};
use tokio::time::{Instant, sleep, timeout_at};

use super::{
    JobRun, checkpoint::Checkpoint, earlier::ResumeSource, prepare::INCLUDING, resume::PastLeases,
};
use crate::{
    budget::{Budget, PaymentPlan},
    buyer::{Buyer, RentalRecord},
    error::{Error, ErrorKind},
    event::{Event, Events, Stage},
    handle::Stopper,
    image::{DEFAULT_IMAGE_BYTES, ImageNeeds},
    jobfile::FileNote,
    market,
    rent::{Funds, LeaseRequest, NotRented, Rented, rent},
    spec::{JobSpec, Mode},
};

/// The delay after a node offered this bid a provider that could not be rented.
const PAUSE: Duration = Duration::from_secs(1);
/// Caps a wait so that adding it to a clock cannot overflow.
const MAX_WAIT: Duration = Duration::from_secs(365 * 24 * 3600);

enum Attempt {
    Rented(Box<Rented>),
    RetryLater(anyhow::Error),
}

impl<'a> JobRun<'a> {
    pub(super) async fn new(
        spec: &'a JobSpec,
        buyer: &'a Buyer,
        events: Events,
        stopper: Stopper,
    ) -> anyhow::Result<Self> {
        let prepare = async {
            let mut resolved = spec.read()?;
            if spec.verify.is_some() {
                resolved.withhold_secrets();
            }
            let search = spec.search(&resolved, buyer.network().ranks_by_priority())?;
            let scan = spec.scan(&resolved, &buyer.config.home)?;
            let (request, ports) = (spec.request(&resolved, &scan)?, spec.listen(&resolved).await?);
            spec.is_detached().then(|| buyer.config.command()).transpose()?;
            anyhow::Ok((resolved, search, scan, request, ports))
        };
        let (resolved, mut search, scan, mut request, ports) =
            prepare.await.map_err(|why| ErrorKind::InvalidSpec.because(why))?;
        let remarks = resolved.file.notes.iter().map(FileNote::row).chain(scan.remarks(INCLUDING));
        remarks.for_each(|(topic, text)| events.notice(topic, text));
        buyer.network().members()?.map(|members| members.check_own(Right::Lease)).transpose()?;
        check_name_is_free(buyer, &request).await?;
        let earlier = match &spec.resume {
            Some(wanted) => Some(ResumeSource::find(buyer, wanted).await?),
            None => None,
        };
        request.upload_bytes = request.upload_bytes.max(earlier.as_ref().map(|it| it.bytes));
        match &request.job.image {
            Some(_) if request.has_default_image => request.image_bytes = Some(DEFAULT_IMAGE_BYTES),
            Some(image) if !spec.no_image_check => {
                let needs = ImageNeeds::of(image, resolved.login(), &buyer.config.home).await;
                (search.implied, request.image_bytes) = (needs.conditions, needs.bytes);
            }
            _ => {}
        }
        let mut checkpoint = None;
        if spec.is_attended() && (resolved.may_be_spot || spec.checkpoint.is_some()) {
            let folder = spec.checkpoint.clone().and_then(|it| it.0);
            let store = buyer.config.home.folder("buyer/checkpoints")?;
            checkpoint = Some(Checkpoint::new(folder, store, events.clone()));
        }
        Ok(Self {
            spec,
            buyer,
            events,
            stopper,
            resolved,
            search,
            scan,
            request,
            ports,
            budget: Budget::new(spec.budget),
            wait: spec.wait,
            checkpoint,
            has_piped: false.into(),
            earlier,
            earlier_outputs: BTreeMap::new(),
            past: PastLeases::default(),
            free: Usdc::ZERO,
        })
    }

    pub(super) async fn acquire(&mut self) -> anyhow::Result<Rented> {
        market::add_local_data(&mut self.search.demands, &self.buyer.config).await?;
        self.events.begin(Stage::Matching, self.search.describe());
        let rented = match (self.try_now(None).await?, self.wait) {
            (Attempt::Rented(rented), _) => *rented,
            (Attempt::RetryLater(miss), None) if self.spec.start.is_some() => return Err(miss),
            (Attempt::RetryLater(miss), None) => {
                let Error { kind, message } = miss.into();
                return Err(kind.because(message + "\n  --wait 1h would leave a standing bid"));
            }
            (Attempt::RetryLater(miss), Some(wait)) => {
                let bidder = Identity::from_seed(Secret::random().bytes());
                let rented = self.bid(&bidder, miss, wait.min(MAX_WAIT)).await;
                self.buyer.market.cancel_bid(&bidder).await;
                rented?
            }
        };
        let terms = &rented.terms;
        self.events.send(Event::Rented { lease: terms.lease, terms: terms.document() });
        self.report_risks(&rented);
        Ok(rented)
    }

    async fn try_now(&mut self, at: Option<PeerKey>) -> anyhow::Result<Attempt> {
        let (buyer, provider) = (self.buyer, self.earlier.as_ref().map(|it| it.provider).or(at));
        let address = buyer.wallet.address();
        let (answers, free) = tokio::join!(self.search.ask(buyer, provider), buyer.funds());
        // A brief outage of a node or the chain must not end a standing bid.
        let has_begun = self.wait.is_some() && self.stopper.is_committed();
        let (answers, free) = match (answers, free) {
            (Err(away), _) | (_, Err(away)) if has_begun => return Ok(Attempt::RetryLater(away)),
            (answers, free) => (answers?, free),
        };
        let matches = match answers.matches() {
            Err(miss) if self.wait.is_none() => return Ok(Attempt::RetryLater(miss)),
            matches => matches,
        };
        let funds @ Funds { free, expects_refunds } = free?;
        self.free = free;
        if free == Usdc::ZERO && expects_refunds {
            let why = "the wallet is empty until your other leases refund their deposits";
            return Ok(Attempt::RetryLater(ErrorKind::EmptyWallet.because(why)));
        }
        if free == Usdc::ZERO {
            let faucet = buyer.network().faucet.as_ref();
            let how =
                faucet.map_or("send it some", |_| "get test money with `gpumart wallet fund 10`");
            let why = format!("the wallet is empty: {address} has no USDC\n  {how}");
            return Err(ErrorKind::EmptyWallet.because(why));
        }
        let matches = match matches {
            Ok(matches) => matches,
            Err(miss) => return Ok(Attempt::RetryLater(miss)),
        };
        let Self { request, budget, events, stopper, .. } = self;
        let why = match rent(buyer, &matches, request, budget, funds, events, stopper).await {
            Ok(rented) => return Ok(Attempt::Rented(rented.into())),
            Err(error) => error.downcast::<NotRented>()?,
        };
        let error = ErrorKind::NotRented.because(&why);
        if why.is_transient { Ok(Attempt::RetryLater(error)) } else { Err(error) }
    }

    async fn bid(
        &mut self,
        bidder: &Identity,
        mut miss: anyhow::Error,
        wait: Duration,
    ) -> anyhow::Result<Rented> {
        let (deadline, until) = (Instant::now() + wait, format_time(clock::now() + wait.as_secs()));
        let demands = self.search.asked(self.earlier.as_ref().map(|it| it.provider))?;
        self.stopper.commit();
        self.events.say(format!("  {miss:#}").replace('\n', "\n  "));
        self.events.begin(Stage::Waiting, format!("a bid stands until {until}"));
        loop {
            let waiting = timeout_at(deadline, self.buyer.market.await_turn(bidder, &demands));
            let turn = self.stopper.until_stopped(waiting).await;
            let turn = turn.ok_or_else(|| ErrorKind::Stopped.because("the bid is cancelled"))?;
            let unfilled = || format!("the bid was not filled by {until}: {miss:#}");
            let turn = turn.map_err(|_| ErrorKind::NoMatch.because(unfilled()))?;
            match self.try_now(turn).await? {
                Attempt::Rented(rented) => return Ok(*rented),
                Attempt::RetryLater(newer) if turn.is_none() => miss = newer,
                Attempt::RetryLater(_) => sleep(PAUSE).await,
            }
        }
    }

    /// Says when the money will run out, for a job that has no time limit of its own.
    fn how_long(&self, plan: &PaymentPlan) -> String {
        let what = if self.free < plan.budget { "the wallet's" } else { "the --budget of" };
        let money = self.free.min(plan.budget);
        let seconds = plan.tariff.seconds_for(money).min(Limits::MAX_SECONDS);
        let rounded_s = if seconds < 600 { seconds } else { seconds / 60 * 60 };
        let length = humantime::format_duration(Duration::from_secs(rounded_s));
        let end = format_time(clock::now() + seconds);
        format!("{what} {money} USDC runs out in {length}, at about {end}")
    }

    fn report_risks(&self, rented: &Rented) {
        let (plan, spec) = (rented.lease.record.plan, self.spec);
        let Host { available_until, internet, runtimes, .. } = &rented.host;
        let (signed, seconds) = (plan.first_payment(), plan.job_seconds);
        let note = |text: &str| self.events.notice("note", text);
        if spec.time.is_none() && spec.mode != Mode::Trial {
            self.events.notice("money", self.how_long(&plan));
        }
        if spec.prepay.is_some() {
            let risk =
                "An honest host refunds what is not used; a dishonest one can keep all of it";
            self.events.notice("prepaid", format!("{signed} USDC is signed in advance. {risk}"));
        }
        if plan.starts_at.is_some() {
            let fee = format!("a fee of {signed} USDC is signed now, and counts toward the bill");
            self.events.notice("booked", fee + ". A dishonest host can keep it");
        }
        if let Some(until) = available_until.filter(|until| *until < clock::now() + seconds) {
            let time = format_time(until);
            note(&format!("the host leaves at {time}, which ends the lease; see --for"));
        }
        if rented.reserved_from.is_some() && spec.time.is_none() {
            note(&format!("a reservation follows, so the job has {seconds} s at most; see --for"));
        }
        if rented.is_capped {
            note(&format!("a quota gives the job {seconds} s at most; see --for"));
        }
        if rented.terms.addition() == Some(Tenure::Spot) && spec.is_detached() {
            note("in the background, a job that is pre-empted does not resume");
        }
        if self.request.job.image.is_some() && !internet && !spec.offline {
            note("this host gives its jobs no internet; see --internet");
        }
        if runtimes.iter().any(|runtime| **runtime == *Job::KUBERNETES) {
            note("on this host, a job is not root");
        }
    }
}

async fn check_name_is_free(buyer: &Buyer, request: &LeaseRequest) -> anyhow::Result<()> {
    let Some(name) = &request.name else { return Ok(()) };
    for mut lease in buyer.open_leases().await? {
        if lease.record.name.as_ref() == Some(name) {
            buyer.recover(&mut lease).await?;
            let RentalRecord { token, receipt, .. } = &lease.record;
            let is_over = token.is_none() || receipt.is_some() || lease.settled.is_some();
            ensure!(
                is_over,
                "an open lease is named `{name}`\n  end it with `gpumart down {name}`"
            );
        }
    }
    Ok(())
}
