//! Tunnels into a running container: to a command, a port, or ssh.

use axum::{
    Json,
    extract::Request,
    http::{StatusCode, request::Parts},
    response::{IntoResponse, Response},
};
use gpumart_guest::link;
use gpumart_net::{
    http::{
        ApiError, path_part,
        tunnel::{self, Caller},
    },
    socket,
};
use gpumart_protocol::{
    api::LeaseState,
    exec::{Exec, Packet},
};
use serde_json::json;
use tokio::{net::UnixStream, time::timeout};

use super::{ApiResult, Lease, json_body};

/// This is long because a container whose processors are all busy is slow to answer.
const ANSWER_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(40);
/// The limit on stdout and on stderr, when `exec` returns them as JSON.
const MAX_OUTPUT_BYTES: usize = 1 << 20;

pub(super) fn check_is_container(lease: &Lease) -> ApiResult<()> {
    if lease.state() == LeaseState::Ended {
        return Err(ApiError::ended());
    }
    if lease.is_volume {
        return Err(ApiError::conflict("no_container", "a volume has no commands and no ports"));
    }
    if lease.job.capabilities()?.is_some_and(|it| !it.has_guest) {
        return Err(ApiError::conflict("no_container", "a WASI job has no commands and no ports"));
    }
    Ok(())
}

/// Connects to the container's agent, and returns the stream once it has accepted `request`.
pub(super) async fn connect_agent(lease: &Lease, request: &link::Request) -> ApiResult<UnixStream> {
    if lease.state() != LeaseState::Running {
        check_is_container(lease)?;
        return Err(ApiError::conflict("not_running", "the container has not started yet"));
    }
    let ask = async {
        let mut stream = socket::connect(&lease.job.folder.agent_socket()).await?;
        std::io::Result::Ok(link::ask::<()>(&mut stream, request).await?.map(|()| stream))
    };
    let refused = |why| ApiError::new(StatusCode::BAD_GATEWAY, "refused", why);
    match timeout(ANSWER_TIMEOUT, ask).await {
        Ok(Ok(reply)) => reply.map_err(refused),
        _ => check_is_container(lease).and(Err(no_answer())),
    }
}

pub(super) fn no_answer() -> ApiError {
    ApiError::new(StatusCode::BAD_GATEWAY, "no_answer", "the container does not answer")
}

/// Requires that the request asks to upgrade to a tunnel.
pub(super) fn caller(request: &mut Request) -> ApiResult<Caller> {
    Caller::of_ours(request).ok_or_else(|| {
        let message = format!("this route is a tunnel: send `Upgrade: {}`", tunnel::PROTOCOL);
        ApiError::new(StatusCode::UPGRADE_REQUIRED, "upgrade_required", message)
    })
}

async fn open(lease: &Lease, mut request: Request, to: link::Request) -> ApiResult<Response> {
    caller(&mut request)?.accept(connect_agent(lease, &to).await?)
}

pub(super) async fn port_in(parts: &mut Parts) -> ApiResult<u16> {
    let port = path_part(parts, "port").await?.parse().ok().filter(|port| *port > 0);
    port.ok_or_else(|| ApiError::bad_request("bad_path", "a port is 1 to 65535"))
}

/// A port on the container's loopback.
#[utoipa::path(
    get, path = "/v1/leases/{id}/ports/{port}", security(("lease" = [])),
    params(("id" = gpumart_protocol::LeaseId, Path), ("port" = u16, Path)),
    responses((status = SWITCHING_PROTOCOLS, description = "With `Upgrade: tcp`, a tunnel")),
)]
pub(super) async fn port(lease: Lease, mut parts: Parts, request: Request) -> ApiResult<Response> {
    open(&lease, request, link::Request::Port(port_in(&mut parts).await?)).await
}

/// An SSH server that asks for no key.
#[utoipa::path(
    get, path = "/v1/leases/{id}/ssh", security(("lease" = [])),
    params(("id" = gpumart_protocol::LeaseId, Path)),
    responses((status = SWITCHING_PROTOCOLS, description = "With `Upgrade: tcp`, a tunnel")),
)]
pub(super) async fn ssh(lease: Lease, request: Request) -> ApiResult<Response> {
    open(&lease, request, link::Request::Ssh).await
}

/// Runs a command. Gives a tunnel of packets if asked to upgrade, or else its output when it ends.
#[utoipa::path(
    post, path = "/v1/leases/{id}/exec", security(("lease" = [])),
    params(("id" = gpumart_protocol::LeaseId, Path)),
    request_body = Exec,
    responses(
        (status = OK, body = Object),
        (status = SWITCHING_PROTOCOLS, description = "With `Upgrade: tcp`, a tunnel"),
    ),
)]
pub(super) async fn exec(lease: Lease, mut request: Request) -> ApiResult<Response> {
    let caller = Caller::of_ours(&mut request);
    let exec: Exec = json_body(request.into_body()).await?;
    let mut stream = connect_agent(&lease, &link::Request::Exec(exec)).await?;
    if let Some(caller) = caller {
        return caller.accept(stream);
    }
    let lost = |_| ApiError::new(StatusCode::BAD_GATEWAY, "no_answer", "the container has stopped");
    // A command that has exited already takes no input.
    let _ = tunnel::write_packet(&mut stream, &Packet::Input(Vec::new())).await;
    let (mut printed, mut truncated) = ([Vec::new(), Vec::new()], false);
    loop {
        match tunnel::read_packet(&mut stream).await.map_err(lost)? {
            Packet::Output(stream, bytes) => {
                let kept = &mut printed[stream as usize - 1];
                kept.extend(bytes);
                truncated |= kept.len() > MAX_OUTPUT_BYTES;
                kept.truncate(MAX_OUTPUT_BYTES);
            }
            Packet::Exit(exit_code) => {
                let [stdout, stderr] = printed.each_ref().map(|it| String::from_utf8_lossy(it));
                let answer = json!({
                    "exit_code": exit_code, "stdout": stdout, "stderr": stderr,
                    "truncated": truncated,
                });
                return Ok(Json(answer).into_response());
            }
            _ => {}
        }
    }
}
