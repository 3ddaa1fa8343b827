//! Asking things of a sandbox over HTTP. What answers is not trusted: replies are small and timed.

use std::{collections::BTreeMap, io, time::Duration};

use bytes::Bytes;
use http::{Request, StatusCode, header};
use http_body_util::{BodyExt, Full, Limited};
use hyper_util::rt::TokioIo;
use sandgate_egress::Sandbox;
use sandgate_gateway::EXECD_PORT;
use serde::{Deserialize, Serialize};
use tokio::{
    net::TcpStream,
    time::{sleep, timeout},
};

use super::Lifecycle;
use crate::{error::Error, model::hook::Hook};

const READY_TIME: Duration = Duration::from_secs(30);
const MAX_REPLY: usize = 64 << 10;

/// What a held execd is told.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Start {
    pub entrypoint: Vec<String>,
    pub env: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) pre_start: Option<Hook>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Outcome {
    pub exit_code: i32,
    pub timed_out: bool,
    pub output: String,
}

#[derive(Deserialize)]
struct Refusal {
    code: String,
    message: String,
}

impl Lifecycle {
    /// Connects to execd as soon as it listens.
    pub(super) async fn reach_execd(&self, id: &str, link: &Sandbox) -> Result<TcpStream, Error> {
        let connect = async {
            let mut pause = Duration::from_millis(1);
            loop {
                match self.egress.dial(link, EXECD_PORT).await {
                    Ok(stream) => return stream,
                    Err(_) => sleep(pause).await,
                }
                pause = pause.mul_f32(1.2);
            }
        };
        tokio::select! {
            biased;
            stream = timeout(READY_TIME, connect) => stream.map_err(unresponsive),
            _ = self.runtime.wait(id) => {
                Err(Error::Unresponsive(format!("it ended. {}", self.output(id, 1024).await.trim())))
            }
        }
    }

    pub(super) async fn run_hook(&self, link: &Sandbox, hook: &Hook) -> Result<Outcome, Error> {
        let stream = self.egress.dial(link, EXECD_PORT).await.map_err(unresponsive)?;
        let (_, body) = post(stream, "/sandgate/run", hook, hook.timeout_seconds).await?;
        serde_json::from_slice(&body).map_err(unresponsive)
    }
}

impl Start {
    pub fn new(entrypoint: Vec<String>, env: BTreeMap<String, String>) -> Self {
        Self { entrypoint, env, pre_start: None }
    }
    /// Returns once the hook has ended and the entrypoint runs.
    pub(super) async fn send(self, execd: TcpStream) -> Result<(), Error> {
        let seconds = self.pre_start.as_ref().map_or(0, |hook| hook.timeout_seconds);
        let (status, body) = post(execd, "/sandgate/start", &self, seconds).await?;
        if status.is_success() {
            return Ok(());
        }
        let Refusal { code, message } = serde_json::from_slice(&body).map_err(unresponsive)?;
        Err(match code.as_str() {
            "INVALID_ENTRYPOINT" => Error::Entrypoint(message),
            "PRE_START_FAILED" => Error::PreStart(message),
            _ => Error::Unresponsive(message),
        })
    }
}

pub(super) async fn exchange(
    stream: TcpStream,
    request: http::request::Builder,
    body: Bytes,
) -> io::Result<(StatusCode, Bytes)> {
    let request = request.header(header::HOST, "localhost").body(Full::new(body));
    let handshake = hyper::client::conn::http1::handshake(TokioIo::new(stream));
    let (mut sender, connection) = handshake.await.map_err(io::Error::other)?;
    // The connection ends with its sender.
    let reply = async move {
        let reply = sender.send_request(request.map_err(io::Error::other)?).await;
        let (head, body) = reply.map_err(io::Error::other)?.into_parts();
        let body = Limited::new(body, MAX_REPLY).collect().await.map_err(io::Error::other)?;
        Ok((head.status, body.to_bytes()))
    };
    tokio::join!(reply, connection).0
}

/// `seconds` is how long the work may take.
async fn post(
    execd: TcpStream,
    path: &str,
    body: &impl Serialize,
    seconds: u32,
) -> Result<(StatusCode, Bytes), Error> {
    let body = serde_json::to_vec(body).map_err(unresponsive)?;
    let request = Request::post(path).header(header::CONTENT_TYPE, "application/json");
    let patience = READY_TIME + Duration::from_secs(seconds.into());
    let reply = timeout(patience, exchange(execd, request, body.into())).await;
    reply.map_err(unresponsive)?.map_err(unresponsive)
}

fn unresponsive(cause: impl ToString) -> Error {
    Error::Unresponsive(cause.to_string())
}
