//! Gets a job a lease: at once, or when its standing bid is filled.

use std::{fs, time::Duration};

use anyhow::{Context, ensure};
use gpumart_jobs::{Entry, Error, ErrorKind, Phase, ReplicaWant, Want};
use gpumart_net::clock::{self, format_time};
use gpumart_payments::{PaymentPlan, Secret};
use gpumart_protocol::{Host, Identity, Job, Label, LeaseId, Limits, PeerKey, Tenure, Usdc};
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep, timeout_at},
};

use super::{
    JobRun, Role,
    earlier::ResumeSource,
    journal::WAITING,
    locality::Locality,
    mounting::Places,
    search::{Match, OfferSearch},
    work::{Step, Work},
};
use crate::{
    budget::Account,
    buyer::{Buyer, Lease},
    client::has_code,
    event::{Event, Events, Stage},
    image::ImageNeeds,
    market,
    rent::{Funds, HELD, LeaseRequest, NotRented, Rented, check_matches, price, rent},
    spec::Mode,
    text::rough_time,
};

/// The delay after a node offered this bid a provider that could not be rented.
const PAUSE: Duration = Duration::from_secs(1);
/// To be on another host, a replica may cost this many times what the cheapest offer does.
const SPREAD_PRICE_RATIO: u64 = 2;
/// Caps a wait so that adding it to a clock cannot overflow.
const MAX_WAIT_S: u64 = 365 * 24 * 3600;
/// Beyond this many, a process's waiting jobs take turns at the nodes, in the order of their coming.
static BIDDING: Semaphore = Semaphore::const_new(32);

enum Attempt {
    Rented(Box<Rented>),
    RetryLater(anyhow::Error),
}

impl Account for Rental<'_> {
    fn left(&self) -> Usdc {
        self.job.journal.read(|job| job.want(clock::now())).map_or(Usdc::ZERO, |it| it.budget)
    }

    fn refusals(&self) -> usize {
        self.job.journal.read(|job| job.refusals)
    }

    async fn open(&self, Lease { channel, record, .. }: &Lease) -> anyhow::Result<()> {
        self.job.store().await?;
        let (id, kind) = (channel.lease(), self.want.replica.as_ref().map(|it| it.kind));
        let is_wanted = self
            .job
            .journal
            .record_with(|job| job.opening(id, record.provider, record.plan, kind, clock::now()));
        ensure!(is_wanted.await?, ErrorKind::Stopped.because("interrupted before any payment"));
        Ok(())
    }

    async fn refuse(&self, lease: LeaseId, signed: Usdc) -> anyhow::Result<()> {
        self.job.journal.record(Entry::Refused { lease, signed }).await
    }
}

/// One search for a lease.
struct Rental<'a> {
    job: &'a JobRun<'a>,
    work: &'a Work,
    step: &'a Step,
    want: &'a Want,
    search: OfferSearch,
    request: LeaseRequest,
    /// The provider that must be rented, since it has the work folder of `--resume`.
    provider: Option<PeerKey>,
    /// The provider of its volumes, which its bid is for.
    home: Option<PeerKey>,
    events: Events,
    /// The wallet's balance before the lease.
    free: Usdc,
}

impl JobRun<'_> {
    pub(super) async fn acquire(&self, want: &Want) -> anyhow::Result<()> {
        if self.role == Role::Detaching && self.journal.read(|job| job.live().next().is_some()) {
            // The engine rents a sweep's other leases.
            self.journal.until(|job| job.live().next().is_none()).await;
            return Ok(());
        }
        let note = |why: &anyhow::Error| {
            _ = want
                .replica
                .as_ref()
                .map(|_| fs::write(self.folder.join(WAITING), format!("{why:#}")))
        };
        let version = want.replica.as_ref().map(|it| self.version(it.kind.version));
        let version = version.transpose().inspect_err(note)?;
        let work = version.as_deref().or(self.work);
        let work = work.context("its command has gone, and nothing else has its files")?;
        let mut rental = Rental::new(self, work, want).await.inspect_err(note)?;
        rental.announce();
        let rented = rental.run().await;
        let _ = fs::remove_file(self.folder.join(WAITING));
        if let Err(why) = &rented
            && want.is_again
            && want.replica.is_none()
            && want.wait_s.is_none()
        {
            rental.events.say(format!("No other host can take the job: {why:#}"));
        }
        let rented = rented.inspect_err(note)?;
        let terms = &rented.terms;
        self.events.send(Event::Rented { lease: terms.lease, terms: terms.document() });
        rental.report_risks(&rented);
        self.rented.borrow_mut().insert(terms.lease, rented);
        Ok(())
    }

    /// Checks that a lease could be rented, and pays nothing.
    pub(super) async fn check_offers(&self, work: &Work, want: &Want) -> anyhow::Result<()> {
        let rental = Rental::new(self, work, want).await?;
        self.events.begin(Stage::Matching, rental.search.describe());
        let (answers, funds) =
            tokio::try_join!(rental.search.ask(self.buyer, None), self.buyer.funds())?;
        let (mut matches, _) = answers.matches()?;
        rental.spread(&mut matches)?;
        check_not_empty(self.buyer, funds.free)?;
        let best = check_matches(self.buyer, &matches, &rental.request, want.budget)?;
        self.events.notice("best offer", best);
        Ok(())
    }
}

fn check_not_empty(buyer: &Buyer, free: Usdc) -> anyhow::Result<()> {
    let faucet = buyer.network().faucet.as_ref();
    let how = faucet.map_or("send USDC to that address, on this network's chain, which `gpumart wallet` names. It needs no ETH", |_| "get test money with `gpumart wallet fund 10`");
    let why = format!("the wallet is empty: {} has no USDC\n  {how}", buyer.wallet.address());
    ensure!(free > Usdc::ZERO, ErrorKind::EmptyWallet.because(why));
    Ok(())
}

impl<'a> Rental<'a> {
    async fn new(job: &'a JobRun<'a>, work: &'a Work, want: &'a Want) -> anyhow::Result<Self> {
        let (buyer, spec, step) = (job.buyer, &work.spec, &work.steps[want.step]);
        let (mut search, mut request) =
            (step.search.clone(), spec.request(&step.resolved, &step.scan));
        if let Some(ReplicaWant { kind, number, .. }) = &want.replica {
            search = spec.search_for(
                &step.resolved,
                buyer.network().ranks_by_priority(),
                Some(kind.is_spot),
            )?;
            if step.resolved.file.scripts.is_some() && spec.verify.is_none() {
                request.job.env.insert("SKYPILOT_SERVE_REPLICA_ID".into(), number.to_string());
            }
        }
        (request.owner, request.name) =
            (Some(job.journal.id().to_owned()), job.journal.row.name.as_deref().map(Label::lossy));
        (search.avoided, request.siblings) = (want.avoided.clone(), want.count - 1);
        job.narrowed.iter().for_each(|demand| search.demands = vec![demand.clone()]);
        // Once the job has begun, a budget that covers only part of the time is still useful.
        request.needs_all_time &= !want.is_again;
        let saved_bytes = job.checkpoint.as_ref().and_then(|it| it.bytes());
        if saved_bytes.is_some()
            || step.data.needs_internet()
            || !step.data.models.is_empty()
            || spec.checkpoint_to.is_some()
        {
            request.upload_bytes =
                Some(step.scan.bytes() + step.data.bytes + saved_bytes.unwrap_or(0));
        }
        let mut provider = None;
        if let Some(wanted) = spec.resume.as_ref().filter(|_| !want.is_again) {
            let earlier = ResumeSource::find(buyer, wanted).await?;
            (provider, request.upload_bytes) =
                (Some(earlier.provider), request.upload_bytes.max(Some(earlier.bytes)));
        }
        let ImageNeeds { conditions, bytes } = step.image_needs(spec, buyer).await;
        (search.implied, request.image_bytes) = (conditions, bytes);
        let expected_s = want.seconds.filter(|_| spec.each.is_empty());
        search.locality =
            Locality::of(buyer, &step.resolved, step.scan.bytes(), bytes, expected_s).await;
        market::add_local_data(&mut search.demands, &buyer.config).await?;
        // A sweep's table shows its leases, so only a search that holds up the whole job is told.
        let is_told = match want.replica {
            // A service tries again every few seconds.
            Some(_) => !job.folder.join(WAITING).exists(),
            None => job.journal.read(|job| job.live().next().is_none()),
        };
        let events = if is_told { job.events.clone() } else { Events::muted() };
        Ok(Self {
            job,
            work,
            step,
            want,
            search,
            request,
            provider,
            home: None,
            events,
            free: Usdc::ZERO,
        })
    }

    /// Keeps a replica within its service's hourly cap, and puts first the hosts that it has least to
    /// do with, unless those are much dearer.
    fn spread(&self, matches: &mut Vec<Match<'_>>) -> anyhow::Result<()> {
        let Some(ReplicaWant { max_hourly, crowding, .. }) = &self.want.replica else {
            return Ok(());
        };
        let hourly = |(listing, count): &Match<'_>| {
            price(*listing, &self.request).share((count * self.request.nodes).into(), 1)
        };
        let least = matches.iter().map(hourly).min().unwrap_or_default();
        if let Some(room) = max_hourly {
            let why = format!(
                "--max-hourly leaves {room} USDC an hour, and the cheapest offer costs {least}"
            );
            ensure!(least <= *room, ErrorKind::NotRented.because(why));
            matches.retain(|it| hourly(it) <= *room);
        }
        let crowd =
            |it: &Match<'_>| crowding.get(&it.0.announcement.signer()).copied().unwrap_or(0);
        matches
            .sort_by_cached_key(|it| (hourly(it) > least.share(SPREAD_PRICE_RATIO, 1), crowd(it)));
        Ok(())
    }

    fn announce(&self) {
        let (journal, events) = (&self.job.journal, &self.events);
        if self.want.replica.is_some() {
            return events.begin(Stage::Matching, self.search.describe());
        }
        let last = journal.read(|job| job.opened().next_back().map(|it| it.phase.clone()));
        let saved = self.job.checkpoint.as_ref().and_then(|it| it.bytes());
        let from = match saved {
            Some(_) => "its checkpoint",
            None if self.work.spec.checkpoint_to.is_some() => {
                "its checkpoint in the bucket, if it has one"
            }
            None => "the start, with no checkpoint",
        };
        last.iter().for_each(|_| events.say(""));
        match last.filter(|_| self.want.is_again) {
            Some(Phase::Ended(end))
                if (end.seconds, end.charged) == (0, Usdc::ZERO) && self.want.wait_s.is_none() =>
            {
                events.begin(Stage::Retrying, "that host has failed, and cost nothing");
            }
            Some(_) => {
                let left = journal.read(|job| job.free());
                events.begin(
                    Stage::Resuming,
                    format!("from {from}, with {left} USDC of the budget left"),
                );
            }
            None if self.work.steps.len() > 1 => {
                events.notice("step", journal.header().task_name(self.want.step as u32));
            }
            None => {}
        }
        events.begin(Stage::Matching, self.search.describe());
    }

    async fn run(&mut self) -> anyhow::Result<Rented> {
        match (self.try_now(None).await?, self.want.wait_s) {
            (Attempt::Rented(rented), _) => Ok(*rented),
            (Attempt::RetryLater(miss), None)
                if self.work.spec.start.is_some() || self.want.replica.is_some() =>
            {
                Err(miss)
            }
            (Attempt::RetryLater(miss), None) => {
                let Error { kind, message } = miss.into();
                Err(kind.because(message + "\n  --wait 1h would leave a standing bid"))
            }
            (Attempt::RetryLater(miss), Some(wait_s)) => {
                let bidder = Identity::from_seed(Secret::random().bytes());
                let rented = self.bid(&bidder, miss, wait_s.min(MAX_WAIT_S)).await;
                self.job.buyer.market.cancel_bid(&bidder).await;
                rented
            }
        }
    }

    /// Runs `work` unless the job stops wanting a lease first.
    async fn while_wanted<T>(&self, work: impl Future<Output = T>) -> anyhow::Result<T> {
        tokio::select! {
            biased;
            () = self.job.journal.until(|job| job.want(clock::now()).is_none()) => {
                Err(ErrorKind::Stopped.because("the bid is cancelled"))
            }
            done = work => Ok(done),
        }
    }

    /// Tries the host of the job's volumes first. A job that cannot wait for that moves them.
    async fn try_now(&mut self, at: Option<PeerKey>) -> anyhow::Result<Attempt> {
        let finding =
            Places::find(self.job.buyer, &self.work.spec, &self.step.resolved, &self.events);
        let places = match Box::pin(finding).await? {
            Ok(places) => places,
            Err(busy) => return Ok(Attempt::RetryLater(busy)),
        };
        let home = places.home().filter(|_| self.provider.is_none());
        match Box::pin(self.try_at(home.or(at), &places)).await? {
            Attempt::RetryLater(miss) if home.is_some() && self.want.wait_s.is_none() => {
                self.search.avoided.extend(home);
                let own = || {
                    format!(
                        "the host of its volume cannot take the job: {miss:#}\n  another was tried"
                    )
                };
                match Box::pin(self.try_at(None, &places)).await.with_context(own)? {
                    Attempt::RetryLater(other) if ErrorKind::NoMatch.is_of(&other) => {
                        Ok(Attempt::RetryLater(miss.context(
                            "the host of its volume cannot take the job, and no other can",
                        )))
                    }
                    moved => Ok(moved),
                }
            }
            attempt => {
                self.home = home;
                Ok(attempt)
            }
        }
    }

    async fn try_at(&mut self, at: Option<PeerKey>, places: &Places) -> anyhow::Result<Attempt> {
        let (job, provider) = (self.job, self.provider.or(at));
        let buyer = job.buyer;
        // The job's time limit may have been raised while it waited.
        if let Some(seconds) = job.journal.read(|job| job.want(clock::now())?.seconds)
            && self.request.window.is_none()
        {
            self.request.job.limits.seconds = Some(seconds);
            self.search.demands.iter_mut().for_each(|demand| demand.seconds = seconds);
        }
        let search = self.search.clone();
        let asking = async { tokio::join!(search.ask(buyer, provider), buyer.funds()) };
        let (answers, free) = self.while_wanted(asking).await?;
        // A brief outage of a node or the chain must not end a job that can wait.
        let waits = self.want.wait_s.is_some();
        let has_begun = waits && job.journal.is_saved().await;
        let (answers, free) = match (answers, free) {
            (Err(revoked), _) if has_code(&revoked, "membership_revoked") => return Err(revoked),
            (Err(away), _) | (_, Err(away)) if has_begun => return Ok(Attempt::RetryLater(away)),
            (answers, free) => (answers?, free),
        };
        let matches = answers.matches().and_then(|mut it| {
            places.narrow(&mut it.0).and_then(|()| self.spread(&mut it.0)).map(|()| it)
        });
        let matches = match matches {
            Err(miss) if !waits => return Ok(Attempt::RetryLater(miss)),
            matches => matches,
        };
        let funds @ Funds { free, expects_refunds } = free?;
        self.free = free;
        if free == Usdc::ZERO && expects_refunds {
            let why = "the wallet is empty until your other leases refund their deposits";
            return Ok(Attempt::RetryLater(ErrorKind::EmptyWallet.because(why.to_owned() + HELD)));
        }
        check_not_empty(buyer, free)?;
        let (mut matches, reason) = match matches {
            Ok(matches) => matches,
            Err(miss) => return Ok(Attempt::RetryLater(miss)),
        };
        reason.into_iter().for_each(|it| self.events.notice("chose", it));
        self.while_wanted(places.gather(buyer, &mut matches, &self.events)).await??;
        let why =
            match rent(buyer, &matches, &self.request, &*self, funds, &self.events, &job.stopper)
                .await
            {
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
        wait_s: u64,
    ) -> anyhow::Result<Rented> {
        let (job, until) = (self.job, format_time(clock::now() + wait_s));
        let (deadline, demands) = (
            Instant::now() + Duration::from_secs(wait_s),
            self.search.asked(self.provider.or(self.home))?,
        );
        job.store().await?;
        job.journal.save().await?;
        self.events.say(format!("  {miss:#}").replace('\n', "\n  "));
        // A handoff file needs a lease, so its command stays until there is one.
        let leaves = job.role == Role::Detaching && self.work.spec.handoff.is_none();
        match leaves {
            true => self.events.notice("queued", format!("it waits for a host until {until}")),
            false => self.events.begin(Stage::Waiting, format!("a bid stands until {until}")),
        }
        loop {
            let _ = fs::write(job.folder.join(WAITING), format!("{miss:#}"));
            leaves.then(|| job.handover.cancel());
            let waiting = timeout_at(deadline, async {
                let _turn = BIDDING.acquire().await;
                if leaves {
                    std::future::pending().await
                } else {
                    job.buyer.market.await_turn(bidder, &demands).await
                }
            });
            let unfilled = || format!("the bid was not filled by {until}: {miss:#}");
            let turn = self
                .while_wanted(waiting)
                .await?
                .map_err(|_| ErrorKind::NoMatch.because(unfilled()))?;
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
        let (length, end) = (rough_time(seconds), format_time(clock::now() + seconds));
        format!("{what} {money} USDC runs out in {length}, at about {end}")
    }

    fn report_risks(&self, rented: &Rented) {
        if self.want.replica.is_some() {
            return;
        }
        let (plan, spec) = (rented.lease.record.plan, &self.work.spec);
        let Host { available_until, internet, runtimes, .. } = &rented.host;
        let (signed, seconds) = (plan.first_payment(), plan.job_seconds);
        let note = |text: &str| self.events.notice("note", text);
        if spec.time.is_none() && spec.mode != Mode::Trial && spec.each.is_empty() {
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
        if rented.terms.addition() == Some(Tenure::Spot)
            && spec.each.is_empty()
            && !self.work.has_checkpoint(self.step)
            && spec.mode != Mode::Trial
        {
            note("if it is pre-empted, it does not resume");
        }
        if self.request.job.image.is_some() && !internet && !spec.offline {
            note("this host gives its jobs no internet; see --internet");
        }
        if runtimes.iter().any(|runtime| **runtime == *Job::KUBERNETES) {
            note("on this host, a job is not root");
        }
    }
}
