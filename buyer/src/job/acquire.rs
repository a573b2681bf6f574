//! Gets a job a lease: at once, or when its standing bid is filled.

use std::time::Duration;

use anyhow::ensure;
use gpumart_net::clock::{self, format_time};
use gpumart_protocol::{Job, Limits, PeerKey, Right, Tenure, Usdc};
use tokio::time::{Instant, sleep, sleep_until};

use super::{
    JobRun, checkpoint::Checkpoint, earlier::ResumeSource, prepare::INCLUDING, resume::PastLeases,
};
use crate::{
    budget::{Budget, PaymentPlan},
    buyer::Buyer,
    error::{Error, ErrorKind},
    event::{Event, Events, Stage},
    files::FileHistory,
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
            checkpoint = Some(Checkpoint::new(
                folder,
                buyer.config.home.folder("buyer/checkpoints")?,
                events.clone(),
            ));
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
            history: FileHistory::default(),
            past: PastLeases::default(),
            free: Usdc::ZERO,
        })
    }

    pub(super) async fn acquire(&mut self) -> anyhow::Result<Rented> {
        market::add_local_data(
            &mut self.search.demands,
            &self.buyer.config.home,
            self.buyer.network(),
        )
        .await?;
        self.events.begin(Stage::Matching, self.search.describe());
        let rented = match (self.try_now(None).await?, self.wait) {
            (Attempt::Rented(rented), _) => *rented,
            (Attempt::RetryLater(miss), None) if self.spec.start.is_some() => return Err(miss),
            (Attempt::RetryLater(miss), None) => {
                let Error { kind, message } = miss.into();
                return Err(
                    kind.because(format!("{message}\n  --wait 1h would leave a standing bid"))
                );
            }
            (Attempt::RetryLater(miss), Some(wait)) => {
                let rented = self.bid(miss, wait.min(MAX_WAIT)).await;
                self.buyer.market.cancel_bid().await;
                rented?
            }
        };
        self.events
            .send(Event::Rented { lease: rented.terms.lease, terms: rented.terms.document() });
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
        let matches = match answers.matches().map_err(|why| ErrorKind::NoMatch.because(why)) {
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
        match rent(
            buyer,
            &matches,
            &self.request,
            (&mut self.budget, funds),
            &self.events,
            &self.stopper,
        )
        .await
        {
            Ok(rented) => Ok(Attempt::Rented(rented.into())),
            Err(error) => match error.downcast::<NotRented>()? {
                why if why.is_transient => {
                    Ok(Attempt::RetryLater(ErrorKind::NotRented.because(why)))
                }
                why => Err(ErrorKind::NotRented.because(why)),
            },
        }
    }

    async fn bid(&mut self, mut miss: anyhow::Error, wait: Duration) -> anyhow::Result<Rented> {
        let (deadline, until) = (Instant::now() + wait, format_time(clock::now() + wait.as_secs()));
        let demands = self.search.asked(self.earlier.as_ref().map(|it| it.provider))?;
        self.stopper.commit();
        self.events.say(format!("  {miss:#}").replace('\n', "\n  "));
        self.events.begin(Stage::Waiting, format!("a bid stands until {until}"));
        loop {
            let turn = tokio::select! {
                           turn = self.buyer.market.await_turn(&demands) => turn,
                           () = sleep_until(deadline) => {
            return Err(ErrorKind::NoMatch.because(format!("the bid was not filled by {until}: {miss:#}")));
            },
                           () = self.stopper.stopped() => return Err(ErrorKind::Stopped.because("the bid is cancelled")),
                       };
            match self.try_now(turn).await? {
                Attempt::Rented(rented) => return Ok(*rented),
                Attempt::RetryLater(newer) if turn.is_none() => miss = newer,
                Attempt::RetryLater(_) => sleep(PAUSE).await,
            }
        }
    }

    /// Says when the money will run out, for a job that has no time limit of its own.
    fn how_long(&self, plan: &PaymentPlan) -> String {
        let (seconds, what) = match plan.tariff.seconds_for(self.free) {
            seconds if self.free < plan.budget => {
                (seconds, format!("the wallet's {} USDC", self.free))
            }
            _ => (
                plan.tariff.seconds_for(plan.budget),
                format!("the --budget of {} USDC", plan.budget),
            ),
        };
        let seconds = seconds.min(Limits::MAX_SECONDS);
        let length = humantime::format_duration(Duration::from_secs(if seconds < 600 {
            seconds
        } else {
            seconds / 60 * 60
        }));
        format!("{what} runs out in {length}, at about {}", format_time(clock::now() + seconds))
    }

    fn report_risks(&self, rented: &Rented) {
        let (plan, host, spec) = (rented.lease.record.plan, &rented.host, self.spec);
        let signed = plan.first_payment();
        let prepaid = spec.prepay.map(|_| {
            ("prepaid", format!("{signed} USDC is signed in advance. An honest host refunds what is not used; a dishonest one can keep all of it"))
        });
        let booked = plan.starts_at.map(|_| {
            ("booked", format!("a fee of {signed} USDC is signed now, and counts toward the bill. A dishonest host can keep it"))
        });
        let leaves = host.available_until.filter(|until| *until < clock::now() + plan.job_seconds);
        let leaves = leaves.map(|until| {
            let time = format_time(until);
            ("note", format!("the host leaves at {time}, which ends the lease; see --for"))
        });
        let cut = rented.reserved_from.filter(|_| spec.time.is_none()).map(|_| {
            let seconds = plan.job_seconds;
            (
                "note",
                format!("a reservation follows, so the job has {seconds} s at most; see --for"),
            )
        });
        let stays = (rented.terms.addition() == Some(Tenure::Spot) && self.spec.is_detached())
            .then(|| {
                ("note", "in the background, a job that is pre-empted does not resume".to_owned())
            });
        let offline = (self.request.job.image.is_some() && !host.internet && !spec.offline)
            .then(|| ("note", "this host gives its jobs no internet; see --internet".to_owned()));
        let is_pod = host.runtimes.iter().any(|runtime| **runtime == *Job::KUBERNETES);
        let unprivileged = is_pod.then(|| ("note", "on this host, a job is not root".to_owned()));
        let capped = rented.is_capped.then(|| {
            ("note", format!("a quota gives the job {} s at most; see --for", plan.job_seconds))
        });
        let money = (spec.time.is_none() && self.spec.mode != Mode::Trial)
            .then(|| ("money", self.how_long(&plan)));
        for (topic, text) in
            [money, prepaid, booked, leaves, cut, capped, stays, offline, unprivileged]
                .into_iter()
                .flatten()
        {
            self.events.notice(topic, text);
        }
    }
}

async fn check_name_is_free(buyer: &Buyer, request: &LeaseRequest) -> anyhow::Result<()> {
    let Some(name) = &request.name else { return Ok(()) };
    for mut lease in buyer.open_leases().await? {
        if lease.record.name.as_ref() == Some(name) {
            buyer.recover(&mut lease).await?;
            let is_open = lease.record.token.is_some()
                && lease.record.receipt.is_none()
                && lease.settled.is_none();
            ensure!(
                !is_open,
                "an open lease is named `{name}`\n  end it with `gpumart down {name}`"
            );
        }
    }
    Ok(())
}
