//! Seeing a paid lease through to its end: uploads, input, output, payments and Ctrl-C.

use std::{collections::BTreeSet, future::pending, pin::pin};

use gpumart_protocol::api::{FileEntry, LeaseState};
use tokio::sync::watch;

use crate::{
    buyer::Buyer,
    client::{Client, RESTART_PATIENCE, SHORT_PATIENCE, retry},
    files::{self, Upload},
    interrupt::Interrupts,
    renew,
    rent::Rented,
    stdio,
    terminal::Stages,
};

pub(super) struct Job<'a> {
    pub(super) buyer: &'a Buyer,
    pub(super) client: &'a Client,
    pub(super) rented: &'a Rented,
    pub(super) stages: &'a Stages,
}

pub(super) struct Attended {
    /// The work folder as the job found it, or `None` if it was never filled.
    pub(super) uploaded: Option<BTreeSet<FileEntry>>,
    /// What went wrong on our side. The lease was then stopped.
    pub(super) fault: Option<anyhow::Error>,
}

impl Job<'_> {
    /// Returns once the lease has ended and its output is printed. An error means that it may not
    /// have ended.
    pub(super) async fn attend(
        &self,
        uploads: &[Upload],
        json: bool,
        interrupts: &mut Interrupts,
    ) -> anyhow::Result<Attended> {
        let state = watch::Sender::new(self.rented.status.state);
        let mut output = pin!(self.print_output(state.subscribe(), json));
        let (mut uploaded, mut printed) = (None, None);
        let printing = async {
            if printed.insert((&mut output).await).is_ok() {
                pending::<()>().await;
            }
        };
        let (mut ended, mut fault) = (false, None);
        tokio::select! {
            // In this order, the start is shown before whatever follows it.
            biased;
            Err(error) = self.feed(uploads, &mut uploaded) => fault = Some(error),
            paid = renew::until_ended(self.buyer, self.client, self.rented, &state) => {
                paid?;
                ended = true;
            }
            () = printing => {}
            () = interrupts.first() => {}
        }
        if !ended {
            retry(SHORT_PATIENCE, || self.client.end()).await?;
        }
        if *state.borrow() < LeaseState::Running {
            state.send_replace(LeaseState::Ended);
        }
        let printed = match printed {
            Some(printed) => printed,
            None => output.await,
        };
        let lost_output = printed.err().filter(|error| !stdio::is_closed_pipe(error));
        Ok(Attended { uploaded, fault: fault.or(lost_output) })
    }

    /// Fills the work folder, starts the job, and sends it our standard input.
    async fn feed(
        &self,
        uploads: &[Upload],
        uploaded: &mut Option<BTreeSet<FileEntry>>,
    ) -> anyhow::Result<()> {
        let files = uploads.iter().filter(|upload| upload.file.is_some()).count();
        let work = match files {
            0 => "compiling".to_owned(),
            1 => "uploading 1 file, and compiling".to_owned(),
            _ => format!("uploading {files} files, and compiling"),
        };
        self.stages.begin("starting", &format!("lease {}: {work}", self.rented.terms.lease));
        *uploaded = Some(files::upload(self.client, uploads).await?);
        if !uploads.is_empty() {
            retry(RESTART_PATIENCE, || self.client.start()).await?;
        }
        stdio::send_input(self.client).await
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
        stdio::read_log(self.client, true, RESTART_PATIENCE, print).await
    }
}
