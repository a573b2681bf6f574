//! Seeing a paid lease through: uploads, input, output, payments and Ctrl-C.

use std::{future::pending, pin::pin, time::Duration};

use gpumart_protocol::api::LeaseState;
use tokio::{fs::File, sync::watch, time::sleep};

use super::Run;
use crate::{
    client::{RESTART_PATIENCE, SHORT_PATIENCE, retry},
    files::{self, Upload},
    interrupt::Interrupts,
    payer,
    rent::Rented,
    session::Session,
    stdio,
    terminal::Stages,
};

/// After Ctrl-C, how long the rest of the output may hold up the receipt.
const LAST_OUTPUT: Duration = Duration::from_secs(3);

pub(super) struct Job<'a> {
    pub(super) run: &'a Run,
    pub(super) session: &'a Session<'a>,
    pub(super) rented: &'a Rented,
    pub(super) stages: &'a Stages,
}

pub(super) enum Attended {
    /// The job has all that it needs from us but payments.
    Detached,
    /// With what went wrong on our side, for which the lease was stopped.
    Ended(Option<anyhow::Error>),
}

impl Job<'_> {
    /// An error means that the lease may not have ended.
    pub(super) async fn attend(
        &self,
        uploads: &[Upload],
        json: bool,
        interrupts: &mut Interrupts,
    ) -> anyhow::Result<Attended> {
        let (state, mut lease) = (watch::Sender::new(LeaseState::Held), self.rented.lease.clone());
        let is_detached = self.run.is_detached();
        let mut output = pin!(self.print_output(state.subscribe(), json));
        let mut printed = is_detached.then_some(Ok(()));
        let printing = async {
            if is_detached || printed.insert((&mut output).await).is_ok() {
                pending::<()>().await;
            }
        };
        let feeding = async {
            self.feed(uploads).await?;
            if is_detached { Ok(()) } else { pending().await }
        };
        let (mut ended, mut fault) = (false, None);
        tokio::select! {
            // In this order, the start is shown before whatever follows it.
            biased;
            fed = feeding => match fed {
                Ok(()) => return Ok(Attended::Detached),
                Err(error) => fault = Some(error),
            },
            paid = payer::until_ended(self.session, &mut lease, |now| _ = state.send_replace(now)) => {
                paid?;
                if is_detached {
                    return Ok(Attended::Detached);
                }
                ended = true;
            }
            () = printing => {}
            () = interrupts.first() => {}
        }
        if !ended {
            retry(SHORT_PATIENCE, || self.session.client.end()).await?;
        }
        state.send_replace(LeaseState::Ended);
        let printed = match printed {
            Some(printed) => printed,
            None => tokio::select! {
                printed = output => printed,
                () = async { interrupts.first().await; sleep(LAST_OUTPUT).await } => Ok(()),
            },
        };
        Ok(Attended::Ended(fault.or(printed.err().filter(|error| !stdio::is_closed_pipe(error)))))
    }

    /// Fills the work folder, starts the job, and sends it its input.
    async fn feed(&self, uploads: &[Upload]) -> anyhow::Result<()> {
        let client = &self.session.client;
        let work = match uploads.iter().filter(|upload| upload.file.is_some()).count() {
            0 => "compiling".to_owned(),
            1 => "uploading 1 file, and compiling".to_owned(),
            files => format!("uploading {files} files, and compiling"),
        };
        self.stages.begin("starting", &format!("lease {}: {work}", self.session.id));
        self.session.keep_uploaded(&files::upload(client, uploads).await?)?;
        if !uploads.is_empty() {
            retry(RESTART_PATIENCE, || client.start()).await?;
        }
        match &self.run.stdin {
            Some(file) => stdio::send_input(client, File::open(file).await?).await,
            None if self.run.has_input() => stdio::send_input(client, tokio::io::stdin()).await,
            None => Ok(()),
        }
    }

    async fn print_output(
        &self,
        mut state: watch::Receiver<LeaseState>,
        json: bool,
    ) -> anyhow::Result<()> {
        state.wait_for(|state| *state >= LeaseState::Running).await?;
        let devices: Vec<&str> = self.rented.terms.devices.iter().map(|device| &**device).collect();
        self.stages.begin("running", &format!("on {}; Ctrl-C stops it", devices.join(", ")));
        self.stages.end();
        let print = async |frame| stdio::print(frame, json).await;
        stdio::read_log(&self.session.client, true, RESTART_PATIENCE, print).await
    }
}
