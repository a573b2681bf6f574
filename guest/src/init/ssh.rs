//! An SSH server for any image: shells, commands, SFTP, and connections out of the container.
//! It needs no key: the client has shown the lease's token, over an authenticated stream.

use std::{collections::VecDeque, sync::Arc};

use futures::future::{Fuse, FusedFuture, FutureExt};
use gpumart_protocol::{
    exec::{MAX_PACKET_BYTES, Packet, TerminalSize},
    log::Stream,
};
use russh::{
    Channel, ChannelId, ChannelMsg, ChannelOpenFailure, ChannelWriteHalf, Error, Pty,
    keys::ssh_key::private::Ed25519Keypair,
    server::{self, Auth, ChannelOpenHandle, Config, Handler, Msg, Session},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    sync::mpsc,
};

use super::{
    Init,
    process::{Launch, ProcessIo},
    shell,
};
use crate::link;

const BACKLOG: usize = 16;
/// While a channel's input is blocked, russh reads nothing, not even window adjustments. So more
/// input is buffered while output is pending, or the two directions would deadlock.
const BACKLOG_WHILE_SENDING: usize = 1024;
const NOT_FOUND: u8 = 127;

pub(super) async fn serve(init: Arc<Init>, stream: link::Stream) -> Result<(), Error> {
    let config = Config {
        keys: vec![Ed25519Keypair::from_seed(&rand::random()).into()],
        inactivity_timeout: None,
        ..Config::default()
    };
    server::run_stream(Arc::new(config), stream, Server(init)).await?.await
}

struct Server(Arc<Init>);

/// Requests are acknowledged here, in order, and carried out by their channel's task.
impl Handler for Server {
    type Error = Error;

    async fn auth_none(&mut self, _: &str) -> Result<Auth, Error> {
        Ok(Auth::Accept)
    }

    async fn channel_open_session(
        &mut self,
        channel: Channel<Msg>,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> Result<(), Error> {
        reply.accept().await;
        tokio::spawn(session(self.0.clone(), channel));
        Ok(())
    }

    async fn channel_open_direct_tcpip(
        &mut self,
        channel: Channel<Msg>,
        host: &str,
        port: u32,
        _: &str,
        _: u32,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> Result<(), Error> {
        let address = (host.to_owned(), port as u16);
        tokio::spawn(async move {
            let connected = match &*address.0 {
                "localhost" => super::connect(address.1).await,
                _ => TcpStream::connect(address).await,
            };
            match connected {
                Ok(connection) => {
                    reply.accept().await;
                    bridge(channel, as_packets(connection)).await;
                }
                Err(_) => reply.reject(ChannelOpenFailure::ConnectFailed).await,
            }
        });
        Ok(())
    }

    async fn pty_request(
        &mut self,
        id: ChannelId,
        _: &str,
        _: u32,
        _: u32,
        _: u32,
        _: u32,
        _: &[(Pty, u32)],
        session: &mut Session,
    ) -> Result<(), Error> {
        session.channel_success(id)
    }

    async fn shell_request(&mut self, id: ChannelId, session: &mut Session) -> Result<(), Error> {
        session.channel_success(id)
    }

    async fn exec_request(
        &mut self,
        id: ChannelId,
        _: &[u8],
        session: &mut Session,
    ) -> Result<(), Error> {
        session.channel_success(id)
    }

    async fn subsystem_request(
        &mut self,
        id: ChannelId,
        name: &str,
        session: &mut Session,
    ) -> Result<(), Error> {
        if name == "sftp" { session.channel_success(id) } else { session.channel_failure(id) }
    }
}

fn window(columns: u32, rows: u32) -> TerminalSize {
    TerminalSize { columns: columns as u16, rows: rows as u16 }
}

async fn session(init: Arc<Init>, mut channel: Channel<Msg>) {
    let mut launch = init.launch(Vec::new());
    launch.env.insert("SHELL".into(), shell().into());
    let command = loop {
        match channel.wait().await {
            Some(ChannelMsg::RequestPty { term, col_width, row_height, .. }) => {
                launch.terminal = Some(window(col_width, row_height));
                launch.env.insert("TERM".into(), term.into());
            }
            // Not a login shell, whose profile would reset the image's PATH.
            Some(ChannelMsg::RequestShell { .. }) => break vec![shell()],
            Some(ChannelMsg::Exec { command, .. }) => {
                break vec![shell(), "-c".into(), String::from_utf8_lossy(&command).into()];
            }
            Some(ChannelMsg::RequestSubsystem { name, .. }) if name == "sftp" => {
                launch.env.clear();
                break link::own_command("sftp");
            }
            Some(_) => {}
            None => return,
        }
    };
    match init.children.spawn(Launch { command, ..launch }) {
        Ok(streams) => bridge(channel, streams).await,
        Err(why) => {
            let (_, client) = channel.split();
            deliver(&client, Some(Packet::Output(Stream::Stderr, (why + "\n").into()))).await;
            deliver(&client, Some(Packet::Exit(NOT_FOUND))).await;
        }
    }
}

/// Wraps a TCP connection as process streams. An empty output packet marks EOF.
fn as_packets(connection: TcpStream) -> ProcessIo {
    let ((input, mut packets), (sender, output)) = (mpsc::channel(1), mpsc::channel(1));
    let (mut from, mut to) = connection.into_split();
    tokio::spawn(async move {
        let write = async {
            while let Some(Packet::Input(bytes)) = packets.recv().await {
                if bytes.is_empty() || to.write_all(&bytes).await.is_err() {
                    break;
                }
            }
            drop((packets, to));
        };
        let read = async {
            let mut bytes = vec![0; MAX_PACKET_BYTES];
            loop {
                let read = tokio::select! {
                    read = from.read(&mut bytes) => read.unwrap_or(0),
                    () = sender.closed() => 0,
                };
                let _ = sender.send(Packet::Output(Stream::Stdout, bytes[..read].to_vec())).await;
                if read == 0 {
                    break;
                }
            }
        };
        tokio::join!(write, read);
    });
    ProcessIo { input, output, is_job: false }
}

async fn bridge(channel: Channel<Msg>, ProcessIo { input, mut output, .. }: ProcessIo) {
    let ((mut requests, client), mut backlog) = (channel.split(), VecDeque::new());
    let (mut sending, mut is_open) = (Box::pin(Fuse::terminated()), true);
    while is_open || !backlog.is_empty() {
        let is_sending = !sending.is_terminated();
        let room = if is_sending { BACKLOG_WHILE_SENDING } else { BACKLOG };
        tokio::select! {
            request = requests.wait(), if is_open && backlog.len() < room => match request {
                Some(ChannelMsg::Data { data }) if !data.is_empty() => {
                    backlog.push_back(Packet::Input(data.into()));
                }
                Some(ChannelMsg::Eof) => backlog.push_back(Packet::Input(Vec::new())),
                Some(ChannelMsg::WindowChange { col_width, row_height, .. }) => {
                    backlog.push_back(Packet::Resize(window(col_width, row_height)));
                }
                Some(ChannelMsg::Close) | None => {
                    is_open = false;
                    output.close();
                }
                Some(_) => {}
            },
            place = input.reserve(), if !backlog.is_empty() => {
                if let (Some(packet), Ok(place)) = (backlog.pop_front(), place) {
                    place.send(packet);
                }
            }
            packet = output.recv(), if is_open && !is_sending => {
                sending.set(deliver(&client, packet).fuse());
            }
            goes_on = &mut sending, if is_sending => if !goes_on {
                return;
            },
        }
    }
}

/// Sends one packet to the client, and returns whether the channel is still open.
async fn deliver(client: &ChannelWriteHalf<Msg>, packet: Option<Packet>) -> bool {
    const STANDARD_ERROR: u32 = 1;
    let sent = match packet {
        Some(Packet::Output(_, bytes)) if bytes.is_empty() => client.eof().await,
        Some(Packet::Output(Stream::Stdout, bytes)) => client.data_bytes(bytes).await,
        Some(Packet::Output(_, bytes)) => client.extended_data_bytes(STANDARD_ERROR, bytes).await,
        last => {
            if let Some(Packet::Exit(code)) = last {
                let _ = client.exit_status(code.into()).await;
                let _ = client.eof().await;
            }
            let _ = client.close().await;
            return false;
        }
    };
    sent.is_ok()
}
