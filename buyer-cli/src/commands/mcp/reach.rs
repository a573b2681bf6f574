//! Reaches into an agent's running containers: commands, copies, and requests to a service.

use std::{collections::BTreeMap, fs, path::PathBuf, time::Duration};

use anyhow::{Context, ensure};
use axum::{
    extract::Request,
    http::{Method, header},
};
use futures::StreamExt;
use gpumart_net::http::{
    exchange,
    tunnel::{read_packet, write_packet},
};
use gpumart_protocol::{
    exec::{self, MAX_PACKET_BYTES, Packet},
    log::Stream,
};
use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::{net::TcpStream, time::timeout};

use super::call::{Answer, MAX_TEXT_BYTES, MAX_WAIT_S, ToolCall, keep_end, pick};

/// For a client that waits longer than most.
const MAX_TIMEOUT_S: u64 = 3600;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Exec {
    /// The name or the id of a box, or of any running container
    job: String,
    /// A program and its arguments, such as `["sh", "-c", "ls | wc -l"]`. It starts in /work
    args: Vec<String>,
    /// More variables
    #[serde(default)]
    env: BTreeMap<String, String>,
    /// Its standard input
    #[serde(default)]
    stdin: String,
    /// When to hang it up: after 50 unless set. Start longer work with `nohup … &`
    timeout_seconds: Option<u64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Upload {
    /// The name or the id of a box, or of any running job
    job: String,
    /// A file or a folder in the agent's folders
    path: PathBuf,
    /// Its place in /work, as for `cp -r`. By default it goes there under its own name
    #[serde(default)]
    to: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Download {
    /// The name or the id of a box or a job, which may have ended
    job: String,
    /// A file or a folder in its /work
    path: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct CallService {
    /// The service's name or id
    job: String,
    /// Such as `/v1/chat/completions`
    path: String,
    /// The JSON to post. With none, the request is a GET
    body: Option<Value>,
    /// How long to wait, for a replica too: 50 unless set
    timeout_seconds: Option<u64>,
}

fn time_limit(seconds: Option<u64>) -> Duration {
    Duration::from_secs(seconds.unwrap_or(MAX_WAIT_S).clamp(1, MAX_TIMEOUT_S))
}

impl ToolCall {
    pub(super) async fn exec(self, asked: Exec) -> Answer {
        ensure!(!asked.args.is_empty(), "args must name a program");
        let (job, limit) = (self.own_job(&asked.job).await?.job, time_limit(asked.timeout_seconds));
        let request = exec::Exec { command: asked.args, env: asked.env, terminal: None };
        let (mut tails, mut has_begun) = ([Vec::new(), Vec::new()], false);
        let running = async {
            let client = self.buyer.connect_running(&job).await?.client;
            let tunnel = client.tunnel(Method::POST, "/exec", serde_json::to_vec(&request)?.into());
            let (mut from, mut to) = tokio::io::split(tunnel.await?);
            has_begun = true;
            let sending = async {
                // The command may exit without reading its input.
                for piece in asked.stdin.as_bytes().chunks(MAX_PACKET_BYTES).chain([&[][..]]) {
                    let _ = write_packet(&mut to, &Packet::Input(piece.into())).await;
                }
                std::future::pending().await
            };
            let reading = async {
                loop {
                    match read_packet(&mut from)
                        .await
                        .context("the connection to the container was lost")?
                    {
                        Packet::Output(stream, bytes) => {
                            keep_end(&mut tails[usize::from(stream == Stream::Stderr)], &bytes)
                        }
                        Packet::Exit(code) => return anyhow::Ok(code),
                        _ => {}
                    }
                }
            };
            tokio::select! {
                ended = reading => ended,
                never = sending => never,
            }
        };
        let ended = timeout(limit, running).await;
        self.buyer.hang_up().await;
        let [stdout, stderr] = tails.map(|it| self.shown(&it));
        let mut answer = json!({ "stdout": stdout, "stderr": stderr });
        let error = match ended {
            Ok(Ok(code)) => {
                answer["exit_code"] = json!(code);
                (code != 0).then(|| format!("the command exited with {code}"))
            }
            Ok(Err(error)) => Some(format!("{error:#}")),
            Err(_) if has_begun => {
                Some(format!("the command was hung up after {} s", limit.as_secs()))
            }
            Err(_) => Some("the container is still starting, and the command has not run".into()),
        };
        error.inspect(|it| answer["error"] = json!(it));
        Ok(answer)
    }

    async fn copy(&self, from: String, to: String) -> Answer {
        let copied = self.buyer.copy(vec![from, to]).wait().await?;
        let mut answer = pick(&copied, &["files", "bytes"]);
        if copied.refused > 0 {
            answer["note"] = json!(format!(
                "{} credentials, links or special files were left out",
                copied.refused
            ));
        }
        Ok(answer)
    }

    pub(super) async fn upload(self, Upload { job, path, to }: Upload) -> Answer {
        let (job, real) = (self.own_job(&job).await?.job, self.agent.folders.readable(&path)?);
        self.copy(real.to_str().context("its path is not UTF-8")?.into(), format!("{job}:{to}"))
            .await
    }

    /// What a host sends never goes among the owner's own files.
    pub(super) async fn download(self, Download { job, path }: Download) -> Answer {
        let job = self.own_job(&job).await?.job;
        let folder = self.agent.folders.out.join(format!("{job}-downloads"));
        let mut answer =
            self.copy(format!("{job}:{path}"), format!("{}/", folder.display())).await?;
        let name = std::path::Path::new(&path).file_name().filter(|_| !path.ends_with("/."));
        let saved = name.map(|it| folder.join(it)).filter(|it| it.exists());
        answer["path"] = json!(saved.unwrap_or(folder));
        Ok(answer)
    }

    pub(super) async fn call_service(self, asked: CallService) -> Answer {
        let service = self.own_job(&asked.job).await?.service.context("that job is no service")?;
        let url = service.url.context("the service has ended: watch_lease says why")?;
        let key = service.api_key_file.map(fs::read_to_string).transpose()?.unwrap_or_default();
        ensure!(asked.path.starts_with('/'), "path must begin with /");
        let request = Request::builder()
            .method(if asked.body.is_some() { Method::POST } else { Method::GET })
            .uri(&asked.path)
            .header(header::AUTHORIZATION, format!("Bearer {key}"))
            .header(header::CONTENT_TYPE, "application/json")
            .body(asked.body.map(|it| it.to_string()).unwrap_or_default().into())?;
        let asking = async {
            let answer =
                exchange(TcpStream::connect(url.trim_start_matches("http://")).await?, request)
                    .await?;
            let (status, mut pieces, mut body) =
                (answer.status(), answer.into_body().into_data_stream(), Vec::new());
            while body.len() <= MAX_TEXT_BYTES
                && let Some(piece) = pieces.next().await
            {
                body.extend(piece.context("the answer broke off")?);
            }
            anyhow::Ok((status, body))
        };
        let late = "it has not answered yet; a replica may be starting, which watch_lease shows";
        let (status, body) =
            timeout(time_limit(asked.timeout_seconds), asking).await.ok().context(late)??;
        let shown = self.shown(&body[..body.len().min(MAX_TEXT_BYTES)]);
        let mut answer = json!({ "status": status.as_u16(), "body": shown });
        (body.len() > MAX_TEXT_BYTES)
            .then(|| answer["note"] = json!("the rest of the body is left out"));
        (status.as_u16() >= 400)
            .then(|| answer["error"] = json!(format!("the service answers {status}")));
        Ok(answer)
    }
}
