//! Posts denials to the operator's URL, in batches. A slow receiver only fills a bounded queue.

use std::{error::Error, sync::Arc, time::Duration};

use bytes::Bytes;
use foldhash::HashMap;
use http::{Request, StatusCode, Uri, header};
use http_body_util::Full;
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    sync::mpsc,
    time::{sleep, timeout},
};
use tokio_util::task::TaskTracker;

use super::{Entry, Loss, Losses, Outcome};
use crate::outside::Outside;

const MAX_BATCH: usize = 500;
const MAX_QUEUED: usize = 10_000;
/// So that one sandbox cannot fill the queue.
const MAX_QUEUED_BY_ONE: usize = 1000;
const REQUEST_TIME: Duration = Duration::from_secs(10);
/// The waits between attempts double from this, to about a minute in all.
const FIRST_WAIT: Duration = Duration::from_millis(250);
const RETRIES: u32 = 8;

type Failure = Box<dyn Error + Send + Sync>;
/// How many queued entries each sandbox has.
type Shares = Arc<Mutex<HashMap<String, usize>>>;

pub(super) struct Webhook {
    queue: mpsc::Sender<Entry>,
    shares: Shares,
    losses: Arc<Losses>,
}

impl Webhook {
    /// Its task ends once it has been dropped and its queue is empty.
    pub(super) fn start(
        url: Uri,
        outside: Outside,
        losses: Arc<Losses>,
        tasks: &TaskTracker,
    ) -> Self {
        let (queue, mut queued) = mpsc::channel::<Entry>(MAX_QUEUED);
        let shares = Shares::default();
        let webhook = Self { queue, shares: shares.clone(), losses: losses.clone() };
        tasks.spawn(async move {
            let mut batch = Vec::new();
            while queued.recv_many(&mut batch, MAX_BATCH).await > 0 {
                if let Err(error) = deliver(&url, &outside, &batch).await {
                    losses.add_all(Loss::Webhook, &batch);
                    tracing::warn!("the webhook has lost {} entries: {error}", batch.len());
                }
                let mut shares = shares.lock();
                for entry in batch.drain(..) {
                    shares.entry(entry.sandbox).and_modify(|held| *held -= 1);
                }
                shares.retain(|_, held| *held > 0);
            }
        });
        webhook
    }

    pub(super) fn offer(&self, entries: Vec<Entry>) {
        let mut shares = self.shares.lock();
        for entry in entries.into_iter().filter(|entry| entry.verdict == Outcome::Deny) {
            match self.queue.try_reserve() {
                Ok(place) if shares.get(&entry.sandbox) < Some(&MAX_QUEUED_BY_ONE) => {
                    *shares.entry(entry.sandbox.clone()).or_default() += 1;
                    place.send(entry);
                }
                _ => self.losses.add(Loss::Webhook, entry.count),
            }
        }
    }
}

async fn deliver(url: &Uri, outside: &Outside, batch: &[Entry]) -> Result<(), Failure> {
    let body = Bytes::from(serde_json::to_vec(&serde_json::json!({ "items": batch }))?);
    let mut retries = 0;
    loop {
        let (failure, may_pass) =
            match timeout(REQUEST_TIME, post(url, outside, body.clone())).await {
                Ok(Ok(status)) if status.is_success() => return Ok(()),
                Ok(Ok(status)) => (
                    format!("status {status}").into(),
                    status.is_server_error() || matches!(status.as_u16(), 408 | 429),
                ),
                Ok(Err(error)) => (error, true),
                Err(late) => (late.into(), true),
            };
        if !may_pass || retries == RETRIES {
            return Err(failure);
        }
        sleep(FIRST_WAIT * (1 << retries)).await;
        retries += 1;
    }
}

async fn post(url: &Uri, outside: &Outside, body: Bytes) -> Result<StatusCode, Failure> {
    let authority = url.authority().ok_or("the URL has no host")?;
    let query = url.query().map(|query| format!("?{query}")).unwrap_or_default();
    let request = Request::post(format!("{}{query}", url.path()))
        .header(header::HOST, authority.as_str())
        .header(header::CONTENT_TYPE, "application/json")
        .body(Full::new(body))?;
    let (host, port) = (authority.host(), authority.port_u16());
    if url.scheme_str() == Some("https") {
        send(outside.connect_for_operator(host, port.unwrap_or(443)).await?, request).await
    } else {
        send(outside.dial_for_operator(host, port.unwrap_or(80)).await?, request).await
    }
}

async fn send(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    request: Request<Full<Bytes>>,
) -> Result<StatusCode, Failure> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(timeout(REQUEST_TIME, connection));
    Ok(sender.send_request(request).await?.status())
}
