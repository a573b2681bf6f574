//! Shows an operation's events as they come.

use std::time::Duration;

use anyhow::Context as _;
use futures::future::pending;
use gpumart_buyer::{AuditReport, Error, Event, Handle, Stage, show_finding};
use gpumart_net::clock::format_time;
use gpumart_protocol::log::Frame;
use serde_json::json;

use crate::{
    context::Context,
    interrupt::Interrupts,
    terminal::{
        Stages, fields, hanging, note, or_dash, print, print_frame, print_json, show_progress,
        show_receipt,
    },
};

/// After Ctrl-C, how long a blocked write of the job's output may delay the receipt.
const OUTPUT_FLUSH_TIMEOUT: Duration = Duration::from_secs(3);

const FINISH_POLL: Duration = Duration::from_millis(100);
const FILES_SHOWN: usize = 5;

fn show_files(head: &'static str, lines: impl ExactSizeIterator<Item = String>) {
    let more = lines.len().saturating_sub(FILES_SHOWN);
    lines.take(FILES_SHOWN).for_each(|line| note(&fields([(head, line)])));
    if more > 0 {
        note(&fields([("", format!("and {more} more"))]));
    }
}

/// How an operation ended.
pub(super) struct Followed<T> {
    pub(super) result: Result<T, Error>,
    /// The exit code to use, if a signal stopped the operation.
    pub(super) signal_code: Option<u8>,
    /// The write error that made us stop the operation, if any.
    pub(super) output_error: Option<anyhow::Error>,
    /// Whether a fault was shown that did not stop the operation.
    pub(super) has_fault: bool,
}

/// Shows the events of an operation that spends money. Ctrl-C stops it, and waits for it to settle.
pub(super) async fn follow_paid<T: Send + 'static>(
    handle: Handle<T>,
    context: &Context,
) -> anyhow::Result<Followed<T>> {
    let interrupts = Interrupts::catch(&handle.stopper())?;
    follow(handle, context, Some(interrupts)).await
}

pub(super) async fn follow<T: Send + 'static>(
    mut handle: Handle<T>,
    context: &Context,
    mut interrupts: Option<Interrupts>,
) -> anyhow::Result<Followed<T>> {
    let (mut stages, mut output_error, mut is_muted) = (Stages::default(), None, false);
    let mut has_fault = false;
    while let Some(event) = handle.next_event().await {
        has_fault |= matches!(event, Event::Fault { .. });
        let shown = match event {
            Event::Output { .. } if is_muted => Ok(()),
            Event::Output { stream, bytes } => {
                let stalled = async {
                    match &mut interrupts {
                        Some(it) => it.first().await,
                        None => pending().await,
                    }
                    // The job may print more while it stops, and the reader may come back for that.
                    while !handle.is_finished() {
                        tokio::time::sleep(FINISH_POLL).await;
                    }
                    tokio::time::sleep(OUTPUT_FLUSH_TIMEOUT).await
                };
                let printing = print_frame(Frame { stream, bytes }, context.json);
                tokio::select! {
                    written = printing => written.context("cannot write the job's output"),
                    () = stalled => { is_muted = true; Ok(()) }
                }
            }
            event => show_event(event, &mut stages, context),
        };
        if let Err(error) = shown {
            handle.stopper().stop();
            (is_muted, output_error) = (true, Some(error));
        }
    }
    drop(stages);
    let result = handle.wait().await;
    let signal_code = interrupts.and_then(|it| it.exit_code());
    Ok(Followed { result, signal_code, output_error, has_fault })
}

fn show_event(event: Event, stages: &mut Stages, context: &Context) -> anyhow::Result<()> {
    // A sweep's leases come and go, and its table shows them.
    if stages.has_table()
        && matches!(event, Event::Stage { .. } | Event::Progress { .. } | Event::Ended { .. })
    {
        return Ok(());
    }
    if !matches!(event, Event::Progress { .. } | Event::Rented { .. }) {
        stages.end();
    }
    match event {
        Event::Stage { stage, detail } => {
            let hint = match stage {
                Stage::Running => "; Ctrl-C stops it",
                Stage::Waiting => "; Ctrl-C cancels it",
                _ => "",
            };
            stages.begin(&stage.to_string(), &(detail + hint));
            // End the spinner, since it would draw over the job's output.
            (stage == Stage::Running).then(|| stages.end());
        }
        Event::Progress { bytes, total_bytes } => stages.advance(bytes, total_bytes),
        Event::Notice { topic: None, text } => note(&text),
        Event::Notice { topic: Some(topic), text } => {
            let hint = if topic == "stopping" { "; Ctrl-C exits without waiting" } else { "" };
            note(&fields([(&*topic, text + hint)]));
        }
        Event::Ended { receipt, files, kept_both } => {
            if let Some(receipt) = receipt {
                note(&format!("\n{}", show_receipt(&receipt.open(&context.network.id)?)));
            }
            show_files("saved", files.iter().map(|path| path.display().to_string()));
            let both = kept_both.iter().map(|[new, other]| {
                let (new, other) = (new.display(), other.display());
                format!("this lease's is {new}, and the one that was here is {other}")
            });
            show_files("kept both", both);
        }
        Event::Sweep(progress) => stages.show_table(show_progress(&progress)),
        Event::TaskEnded { name, exit_code: Some(0), .. } => note(&fields([("done", name)])),
        Event::TaskEnded { name, exit_code, log } => {
            let log = log.map(|it| format!(": see {}", it.display())).unwrap_or_default();
            note(&fields([("failed", format!("{name} exited with {}{log}", or_dash(exit_code)))]));
        }
        Event::Fault { error } => note(&format!("error: {error}")),
        Event::GaveUp { earlier, checkpoint } if context.json => {
            print_json(&json!({ "earlier": earlier, "checkpoint": checkpoint }))?
        }
        Event::Audited(report) if context.json => note(&show_audit(&report)),
        Event::Audited(report) => print(&show_audit(&report))?,
        Event::Rented { .. } | Event::Output { .. } | Event::GaveUp { .. } => {}
    }
    Ok(())
}

fn show_audit(report: &AuditReport) -> String {
    let AuditReport { unanswered, earlier, charged, verdict: view, .. } = report;
    let verdict = &view.verdict;
    let mut rows = Vec::from_iter(unanswered.clone().map(|why| ("unchecked", why)));
    if *earlier {
        let why = if unanswered.is_some() { "" } else { ", which covered more than is free now" };
        rows.push(("standing", format!("your verdict of {}{why}", format_time(verdict.issued_at))));
    }
    match &verdict.failure {
        Some(why) => rows.push(("FAILED", why.clone())),
        None if unanswered.is_some() => {}
        None if let Some(it) = &view.model => {
            let like =
                if &*it.weights == "same" { "the same".into() } else { it.weights.to_string() };
            let distance = it.distance_micros as f64 / 1e6;
            rows.push((
                "passed",
                format!("{} is {distance:.3} from the reference, as {like} weights are", it.model),
            ));
        }
        None => rows.extend(verdict.findings.iter().map(|it| ("passed", show_finding(it)))),
    }
    rows.extend([
        ("until", format_time(verdict.expires_at)),
        ("charged", format!("{charged} USDC")),
        ("verifier", view.verifier.to_string()),
    ]);
    let lines: Vec<_> =
        rows.iter().map(|(name, text)| hanging(&format!("  {name:<10} "), text)).collect();
    format!("\nVerdict on {}\n{}", verdict.provider, lines.join("\n"))
}
