//! A job that is ready to go, and getting it a lease: at once, or when its standing bid is filled.

use std::{cell::Cell, time::Duration};

use anyhow::{Context as _, anyhow, bail, ensure};
use gpumart_node::clock;
use gpumart_protocol::{Job, Limits, PeerKey, Right, Tenure, Usdc};
use tokio::time::{Instant, sleep, sleep_until};

use super::{
    Run,
    attend::{self, Attended},
    checkpoint::Checkpoint,
    earlier::Earlier,
    prepare::{INCLUDING, Reading},
    search::Search,
};
use crate::{
    budget::{Budget, Plan},
    buyer::Buyer,
    commands::Context,
    files::{History, Scan},
    image::{DEFAULT_IMAGE_BYTES, Needs},
    interrupt::Interrupts,
    jobfile::Note,
    market,
    ports::Ports,
    rent::{Funds, Rented, Unrented, Wish, rent},
    session::Session,
    terminal::{Stages, facts, note, time},
};

/// After a turn that came to nothing.
const PAUSE: Duration = Duration::from_secs(1);
/// Longer than anyone waits, and short enough to add to a clock.
const LONGEST_WAIT: Duration = Duration::from_secs(365 * 24 * 3600);

pub(super) struct Errand<'a> {
    pub(super) run: &'a Run,
    pub(super) buyer: &'a Buyer,
    pub(super) reading: Reading,
    pub(super) search: Search,
    pub(super) scan: Scan,
    pub(super) wish: Wish,
    pub(super) budget: Budget,
    pub(super) wait: Option<Duration>,
    pub(super) stages: Stages,
    pub(super) checkpoint: Option<Checkpoint>,
    pub(super) has_piped: Cell<bool>,
    ports: Ports,
    /// Until a bid or a payment is near, Ctrl-C simply ends the process.
    interrupts: Option<Interrupts>,
    /// The lease whose work folder is to be taken up, and whose host must therefore be rented.
    earlier: Option<Earlier>,
    /// What the job's earlier leases have brought home.
    pub(super) history: History,
    /// What the wallet had before the newest lease.
    free: Usdc,
}

/// All that needs no wallet and no network.
pub(super) struct Prepared(Reading, Search, Scan, Wish, Ports);

impl Run {
    pub(super) async fn prepare(&self, context: &Context) -> anyhow::Result<Prepared> {
        let reading = self.read()?;
        let (search, scan) = (
            self.search(&reading, context.network.is_chainless())?,
            self.scan(&reading, &context.home)?,
        );
        let (wish, ports) = (self.wish(&reading, &scan)?, self.listen(&reading).await?);
        let remarks = reading.file.notes.iter().map(Note::row).chain(scan.remarks(INCLUDING));
        remarks.for_each(|remark| note(&facts([remark])));
        Ok(Prepared(reading, search, scan, wish, ports))
    }
}

impl<'a> Errand<'a> {
    pub(super) async fn new(
        run: &'a Run,
        buyer: &'a Buyer,
        Prepared(reading, mut search, scan, mut wish, ports): Prepared,
    ) -> anyhow::Result<Self> {
        buyer.network().members()?.map(|members| members.check_own(Right::Lease)).transpose()?;
        check_name_is_free(buyer, &wish).await?;
        let earlier = match &run.flags.files.resume {
            Some(wanted) => Some(Earlier::find(buyer, wanted).await?),
            None => None,
        };
        wish.upload_bytes = wish.upload_bytes.max(earlier.as_ref().map(|it| it.bytes));
        match &wish.job.image {
            Some(_) if wish.has_default_image => wish.image_bytes = Some(DEFAULT_IMAGE_BYTES),
            Some(image) if !run.flags.container.no_image_check => {
                let needs = Needs::of(image, reading.login(), &buyer.home).await;
                (search.implied, wish.image_bytes) = (needs.conditions, needs.bytes);
            }
            _ => {}
        }
        let mut checkpoint = None;
        if run.goes_back(&reading) {
            let folder = run.flags.market.checkpoint.clone().and_then(|it| it.0);
            checkpoint = Some(Checkpoint::new(folder, buyer.home.folder("buyer/checkpoints")?));
        }
        let (budget, wait) = (Budget::new(run.flags.budget), run.flags.market.wait);
        let (stages, has_piped, interrupts) = Default::default();
        Ok(Self {
            run,
            buyer,
            reading,
            search,
            scan,
            wish,
            budget,
            wait,
            stages,
            checkpoint,
            has_piped,
            ports,
            interrupts,
            earlier,
            history: History::default(),
            free: Usdc::ZERO,
        })
    }

    /// What to exit with, if a signal has come.
    pub(super) fn interrupted(&self) -> Option<u8> {
        self.interrupts.as_ref()?.exit_code()
    }

    fn catch(interrupts: &mut Option<Interrupts>) -> std::io::Result<&mut Interrupts> {
        let caught = interrupts.take().map_or_else(Interrupts::catch, Ok)?;
        Ok(interrupts.insert(caught))
    }

    /// Matches and pays.
    pub(super) async fn acquire(&mut self) -> anyhow::Result<Rented> {
        market::inform(&mut self.search.demands, &self.buyer.home, self.buyer.network()).await?;
        self.stages.begin("matching", &self.search.describe());
        let rented = match (self.try_now(None).await?, self.wait) {
            (Ok(rented), _) => rented,
            (Err(miss), None) if self.run.flags.market.start.is_some() => return Err(miss),
            (Err(miss), None) => bail!("{miss:#}\n  --wait 1h would leave a standing bid"),
            (Err(miss), Some(wait)) => {
                let rented = self.bid(miss, wait.min(LONGEST_WAIT)).await;
                self.buyer.visitor.cancel_bid().await;
                rented?
            }
        };
        self.state_risks(&rented);
        Ok(rented)
    }

    /// The inner error is one that waiting could mend.
    async fn try_now(&mut self, at: Option<PeerKey>) -> anyhow::Result<anyhow::Result<Rented>> {
        let (buyer, provider) = (self.buyer, self.earlier.as_ref().map(|it| it.provider).or(at));
        let address = buyer.wallet.address();
        let (answers, free) = tokio::join!(self.search.ask(buyer, provider), buyer.funds());
        // Once a bid stands, a node or a chain that is away for a moment does not end it.
        let has_begun = self.wait.is_some() && self.interrupts.is_some();
        let (answers, free) = match (answers, free) {
            (Err(away), _) | (_, Err(away)) if has_begun => return Ok(Err(away)),
            (answers, free) => (answers?, free),
        };
        let matches = match answers.matches() {
            Err(miss) if self.wait.is_none() => return Ok(Err(miss)),
            matches => matches,
        };
        let funds @ Funds { free, expects_refunds } = free?;
        self.free = free;
        if free == Usdc::ZERO && expects_refunds {
            return Ok(Err(anyhow!(
                "the wallet is empty until your other leases refund their deposits"
            )));
        }
        if free == Usdc::ZERO {
            let faucet = buyer.network().faucet.as_ref();
            let how =
                faucet.map_or("send it some", |_| "get test money with `gpumart wallet fund 10`");
            bail!("the wallet is empty: {address} has no USDC\n  {how}");
        }
        let matches = match matches {
            Ok(matches) => matches,
            Err(miss) => return Ok(Err(miss)),
        };
        let interrupts = Self::catch(&mut self.interrupts)?;
        let cancelled = || interrupts.exit_code().is_some();
        match rent(buyer, &matches, &self.wish, (&mut self.budget, funds), &self.stages, cancelled)
            .await
        {
            Err(error) if !error.downcast_ref().is_some_and(|it: &Unrented| it.may_pass) => {
                Err(error)
            }
            rented => Ok(rented),
        }
    }

    async fn bid(&mut self, mut miss: anyhow::Error, wait: Duration) -> anyhow::Result<Rented> {
        let (deadline, until) = (Instant::now() + wait, time(clock::now() + wait.as_secs()));
        let demands = self.search.asked(self.earlier.as_ref().map(|it| it.provider))?;
        self.stages.end();
        note(&format!("  {}", format!("{miss:#}").replace('\n', "\n  ")));
        self.stages.begin("waiting", &format!("a bid stands until {until}; Ctrl-C cancels it"));
        loop {
            let turn = tokio::select! {
                turn = self.buyer.visitor.await_turn(&demands) => turn,
                () = sleep_until(deadline) => bail!("the bid was not filled by {until}: {miss:#}"),
                () = Self::catch(&mut self.interrupts)?.first() => bail!("the bid is cancelled"),
            };
            match self.try_now(turn).await? {
                Ok(rented) => return Ok(rented),
                Err(newer) if turn.is_none() => miss = newer,
                Err(_) => sleep(PAUSE).await,
            }
        }
    }

    /// An error means that the lease may not have ended.
    pub(super) async fn attend(
        &mut self,
        session: &Session<'_>,
        rented: &Rented,
        json: bool,
    ) -> anyhow::Result<Attended> {
        let job = attend::Job {
            run: self.run,
            wish: &self.wish,
            reading: &self.reading,
            session,
            rented,
            stages: &self.stages,
            scan: &self.scan,
            ports: &self.ports,
            checkpoint: self.checkpoint.as_ref(),
            has_piped: &self.has_piped,
            earlier: self.earlier.take(),
        };
        job.attend(json, Self::catch(&mut self.interrupts)?).await.with_context(|| {
            let id = session.id;
            format!("lease {id} may still run and cost money; end it with `gpumart down {id}`")
        })
    }

    /// When the money runs out, for a job that has no time limit of its own.
    fn how_long(&self, plan: &Plan) -> String {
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
        format!("{what} runs out in {length}, at about {}", time(clock::now() + seconds))
    }

    fn state_risks(&self, rented: &Rented) {
        let (plan, host, flags) = (rented.lease.record.plan, &rented.host, &self.run.flags);
        let signed = plan.first_payment();
        let prepaid = flags.prepay.map(|_| {
            ("prepaid", format!("{signed} USDC is signed in advance. An honest host refunds what is not used; a dishonest one can keep all of it"))
        });
        let booked = plan.starts_at.map(|_| {
            ("booked", format!("a fee of {signed} USDC is signed now, and counts toward the bill. A dishonest host can keep it"))
        });
        let leaves = host.available_until.filter(|until| *until < clock::now() + plan.job_seconds);
        let leaves = leaves.map(|until| {
            let time = time(until);
            ("note", format!("the host leaves at {time}, which ends the lease; see --for"))
        });
        let cut = rented.reserved_from.filter(|_| flags.time.is_none()).map(|_| {
            let seconds = plan.job_seconds;
            (
                "note",
                format!("a reservation follows, so the job has {seconds} s at most; see --for"),
            )
        });
        let stays =
            (rented.terms.addition() == Some(Tenure::Spot) && self.run.is_detached()).then(|| {
                ("note", "in the background, a job that is pre-empted does not resume".to_owned())
            });
        let offline = (self.wish.job.image.is_some() && !host.internet && !flags.container.offline)
            .then(|| ("note", "this host gives its jobs no internet; see --internet".to_owned()));
        let is_pod = host.runtimes.iter().any(|runtime| **runtime == *Job::KUBERNETES);
        let unprivileged = is_pod.then(|| ("note", "on this host, a job is not root".to_owned()));
        let capped = rented.is_capped.then(|| {
            ("note", format!("a quota gives the job {} s at most; see --for", plan.job_seconds))
        });
        let money =
            (flags.time.is_none() && !self.run.is_trial).then(|| ("money", self.how_long(&plan)));
        for risk in [money, prepaid, booked, leaves, cut, capped, stays, offline, unprivileged]
            .into_iter()
            .flatten()
        {
            self.stages.end();
            note(&facts([risk]));
        }
    }
}

async fn check_name_is_free(buyer: &Buyer, wish: &Wish) -> anyhow::Result<()> {
    let Some(name) = &wish.name else { return Ok(()) };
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
