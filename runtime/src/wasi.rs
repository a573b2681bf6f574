//! The worker's side of a WASI job's process, and what that process may tell it.
//!
//! A CUDA kernel is native code, so a job could take its process over. The meter, the log, the lock
//! and the status therefore stay with the worker, which believes only the job's own output and exit.

use std::{
    io::{self, BufReader, Read, Write},
    process::Stdio,
    thread,
};

use gpumart_protocol::{
    EndReason,
    log::{MAX_FRAME_BYTES, Stream},
    printable,
};

use super::{Task, Worker, stdio};
use crate::job::Outcome;

/// Of what it writes to the worker's own log.
const MAX_COMPLAINT_BYTES: u64 = 64 * 1024;

pub(super) enum Report {
    /// The job's first instruction is next.
    Started,
    Output(Stream, Vec<u8>),
    Ended(Outcome),
}

impl Report {
    pub(super) fn write(&self, to: &mut impl Write) -> io::Result<()> {
        let (tag, body) = match self {
            Self::Started => (0, &Vec::new()),
            Self::Output(Stream::Stdout, bytes) => (1, bytes),
            Self::Output(Stream::Stderr, bytes) => (2, bytes),
            Self::Ended(outcome) => (3, &serde_json::to_vec(outcome)?),
        };
        to.write_all(&[&[tag][..], &(body.len() as u32).to_le_bytes(), body].concat())
    }

    fn read(from: &mut impl Read) -> Option<Self> {
        let mut head = [0; 5];
        from.read_exact(&mut head).ok()?;
        let [tag, length @ ..] = head;
        let mut body =
            vec![0; Some(u32::from_le_bytes(length) as usize).filter(|it| *it <= MAX_FRAME_BYTES)?];
        from.read_exact(&mut body).ok()?;
        match tag {
            0 => Some(Self::Started),
            1 => Some(Self::Output(Stream::Stdout, body)),
            2 => Some(Self::Output(Stream::Stderr, body)),
            _ => serde_json::from_slice(&body).ok().map(Self::Ended),
        }
    }
}

/// Starts the job's process, and follows it to its end.
pub(super) fn supervise(worker: &Worker) -> Outcome {
    let crashed = || Outcome::because(EndReason::ProviderFailed, "the runtime crashed");
    let mut reports = match spawn(worker) {
        Ok(reports) => BufReader::new(reports),
        Err(error) => {
            eprintln!("cannot start the job's process: {error}");
            return crashed();
        }
    };
    let mut has_started = false;
    loop {
        match Report::read(&mut reports) {
            Some(Report::Started) if !std::mem::replace(&mut has_started, true) => worker.start(),
            Some(Report::Output(stream, bytes)) => worker.print(stream, &bytes),
            Some(Report::Ended(outcome)) if has_started => return as_far_as_believed(outcome),
            Some(Report::Ended(outcome)) => return outcome,
            Some(Report::Started) | None => return crashed(),
        }
    }
}

fn spawn(worker: &Worker) -> io::Result<impl Read + use<>> {
    let mut command = Task::Wasi.command(&worker.folder);
    command.stdin(stdio::input(&worker.folder, 0)?).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut slot = worker.child();
    let child = slot.insert(command.spawn()?);
    let (reports, mut complaints) =
        child.stdout.take().zip(child.stderr.take()).ok_or(io::ErrorKind::BrokenPipe)?;
    worker.disk.include(Vec::new(), format!("/proc/{}", child.id()).into());
    thread::spawn(move || {
        let _ = io::copy(&mut complaints.by_ref().take(MAX_COMPLAINT_BYTES), &mut io::stderr());
        io::copy(&mut complaints, &mut io::sink())
    });
    Ok(reports)
}

/// Once the job has run, its process cannot put the end down to the host.
fn as_far_as_believed(Outcome { reason, exit_code, detail, .. }: Outcome) -> Outcome {
    let reason = if matches!(reason, EndReason::Exited | EndReason::MemoryLimit) {
        reason
    } else {
        EndReason::Trapped
    };
    Outcome { reason, exit_code, detail: detail.as_deref().map(printable), is_void: false }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_job_cannot_report_its_own_time_as_free() {
        let mut sent = Vec::new();
        Report::Ended(Outcome { is_void: true, ..EndReason::HardwareFault.into() })
            .write(&mut sent)
            .unwrap();
        let Some(Report::Ended(claimed)) = Report::read(&mut &sent[..]) else { panic!() };
        assert_eq!(as_far_as_believed(claimed), EndReason::Trapped.into());
        assert!(Report::read(&mut &[1, 255, 255, 255, 255, 0][..]).is_none());
    }
}
