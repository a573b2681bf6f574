//! `gpumart exec`.

use std::{
    future::pending,
    io::{self, IsTerminal},
};

use anyhow::{Context as _, ensure};
use axum::http::Method;
use clap::Args;
use gpumart_buyer::{Buyer, has_code, is_closed_pipe, within};
use gpumart_net::{
    SESSION_TIMEOUT,
    http::tunnel::{read_packet, write_packet},
};
use gpumart_protocol::{
    exec::{self, MAX_PACKET_BYTES, Packet, TerminalSize},
    log::{Frame, Stream},
};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use serde_json::json;
use tokio::{
    io::{AsyncReadExt, AsyncWrite},
    signal::unix::{SignalKind, signal},
};

use super::{Context, values::parse_variable, warning::keep_warning};
use crate::{
    interrupt::first_signal,
    terminal::{note, print_frame, print_json},
};

/// A shell's exit code for a command that it cannot find.
const NOT_FOUND_EXIT_CODE: u8 = 127;
/// A shell's exit code for a process killed by `SIGPIPE`.
const CLOSED_PIPE_EXIT_CODE: u8 = 141;
/// The most bytes of each stream that `--json` buffers.
const MAX_KEPT_BYTES: usize = 64 << 20;

/// Run a command in a lease's container, or a shell
#[derive(Debug, Args)]
pub struct Exec {
    /// The lease's name, or the start of its id
    lease: String,
    /// The program and its arguments [default: a shell]
    #[arg(trailing_var_arg = true)]
    command: Vec<String>,
    /// Set a variable. With no value, yours is passed on
    #[arg(short, long, value_name = "NAME[=VALUE]", value_parser = parse_variable)]
    env: Vec<(String, String)>,
    /// Give it a terminal [default: if your input and output are a terminal]
    #[arg(short, long)]
    tty: bool,
    /// Give it no terminal
    #[arg(short = 'T', long, conflicts_with = "tty")]
    no_tty: bool,
    /// Changes nothing, since input is always passed on. It is there for `-it`
    #[arg(short, long, hide = true)]
    interactive: bool,
}

impl Exec {
    /// Runs the command, and returns the remote command's exit code.
    pub async fn run(self, context: &Context) -> anyhow::Result<u8> {
        let buyer = context.buyer().await?;
        let ended = self.run_on(&buyer, context).await;
        buyer.hang_up().await;
        ended
    }

    async fn run_on(self, buyer: &Buyer, context: &Context) -> anyhow::Result<u8> {
        let session = buyer.connect_running(&self.lease).await?;
        let at_terminal = io::stdin().is_terminal() && io::stdout().is_terminal() && !context.json;
        let terminal = (self.tty || (at_terminal && !self.no_tty)).then(terminal_size);
        let term =
            terminal.map(|_| ("TERM".into(), std::env::var("TERM").unwrap_or("xterm".into())));
        let env = term.into_iter().chain(self.env).collect();
        let request = serde_json::to_vec(&exec::Exec { command: self.command, env, terminal })?;
        let opened = session.client.tunnel(Method::POST, "/exec", request.into()).await;
        let (mut from, to) = match opened {
            Err(error) if has_code(&error, "refused") => {
                note(&format!("error: {error}"));
                return Ok(NOT_FOUND_EXIT_CODE);
            }
            opened => tokio::io::split(opened?),
        };

        let signalled = first_signal()?;
        let raw = terminal.and_then(|_| RawMode::enter());
        let mut has_exited = false;
        let mut kept = [Vec::new(), Vec::new()];
        let listen = async {
            loop {
                let next = within(SESSION_TIMEOUT, async { Ok(read_packet(&mut from).await?) });
                match next.await.context("the connection to the container was lost")? {
                    Packet::Output(stream, bytes) if context.json => {
                        let kept = &mut kept[usize::from(stream == Stream::Stderr)];
                        kept.extend(bytes);
                        ensure!(kept.len() <= MAX_KEPT_BYTES, "its output is too large for --json");
                    }
                    Packet::Output(stream, bytes) => {
                        print_frame(Frame { stream, bytes }, false).await?
                    }
                    Packet::Exit(code) => {
                        has_exited = true;
                        return anyhow::Ok(code);
                    }
                    _ => {}
                }
            }
        };
        let is_closed_here =
            |error: &anyhow::Error| error.chain().count() == 1 && is_closed_pipe(error);
        let exit_code = tokio::select! {
            ended = listen => match ended {
                Err(error) if is_closed_here(&error) => CLOSED_PIPE_EXIT_CODE,
                ended => ended?,
            },
            // Ignore write errors, since the command may exit without reading its input.
            never = async { drop(send_input(to).await); pending().await } => never,
            never = keep_warning(buyer, session.id) => never,
            code = signalled => code,
        };
        drop((raw, from));
        if !has_exited {
            session.client.confirm_dropped().await;
        }
        if context.json {
            let [stdout, stderr] = kept.each_ref().map(|bytes| String::from_utf8_lossy(bytes));
            print_json(&json!({
                "lease": session.id, "exit_code": exit_code, "stdout": stdout, "stderr": stderr
            }))?;
        }
        Ok(exit_code)
    }
}

/// Forwards standard input, and each change of the terminal's size.
async fn send_input(mut to: impl AsyncWrite + Unpin) -> io::Result<()> {
    let (mut resized, mut input) = (signal(SignalKind::window_change())?, tokio::io::stdin());
    let (mut bytes, mut is_open) = (vec![0; MAX_PACKET_BYTES], true);
    loop {
        let packet = tokio::select! {
            read = input.read(&mut bytes), if is_open => {
                let read = read.unwrap_or(0);
                is_open = read > 0;
                Packet::Input(bytes[..read].to_vec())
            }
            _ = resized.recv() => Packet::Resize(terminal_size()),
        };
        write_packet(&mut to, &packet).await?;
    }
}

fn terminal_size() -> TerminalSize {
    let size = tcgetwinsize(io::stdout()).ok().filter(|size| size.ws_col > 0);
    let (columns, rows) = size.map_or((80, 24), |size| (size.ws_col, size.ws_row));
    TerminalSize { columns, rows }
}

/// Keeps the terminal in raw mode until dropped, so that every key is forwarded, even Ctrl-C.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> Option<Self> {
        let before = tcgetattr(io::stdin()).ok()?;
        let mut raw = before.clone();
        raw.make_raw();
        tcsetattr(io::stdin(), OptionalActions::Now, &raw).ok().map(|()| Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = tcsetattr(io::stdin(), OptionalActions::Drain, &self.0);
    }
}
