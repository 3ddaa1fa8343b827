//! Sends writes. A pass asks for a write again and again until the caches show its effect, so
//! repeats are dropped here.

use std::{collections::HashMap, future::pending, sync::Arc, time::Duration};

use futures_util::{StreamExt, future::BoxFuture, stream::FuturesUnordered};
use kube::Client;
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout},
};

use super::write::{Change, Write, Writer};

const MAX_CONCURRENT_WRITES: usize = 8;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a second identical write to the same version of an object is dropped as a repeat.
const REPEAT_WINDOW: Duration = Duration::from_secs(2);

pub(super) struct Outcome {
    pub write: Write,
    pub error: Option<WriteError>,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum WriteError {
    /// With the apiserver's message.
    #[error("{0}")]
    Rejected(String),
    #[error(transparent)]
    Transport(Box<kube::Error>),
    #[error("the API server does not answer")]
    TimedOut,
}

pub(super) struct Queue<'a> {
    client: &'a Client,
    namespace: &'a str,
    /// A claim is a write of a batch's status. It has its own limit, so as not to wait behind a
    /// refill.
    claims: Arc<Semaphore>,
    others: Arc<Semaphore>,
    sending: FuturesUnordered<BoxFuture<'a, Outcome>>,
    recent: HashMap<(&'static str, String), Sent>,
}

enum Sent {
    Unanswered,
    Answered { version: Option<String>, at: Instant },
}

impl<'a> Queue<'a> {
    pub(super) fn new(client: &'a Client, namespace: &'a str) -> Self {
        let [claims, others] = [(); 2].map(|()| Arc::new(Semaphore::new(MAX_CONCURRENT_WRITES)));
        let sending = Default::default();
        let recent = Default::default();
        Self { client, namespace, claims, others, sending, recent }
    }

    pub(super) fn submit(&mut self, writes: Vec<Write>) {
        self.recent.retain(|_, sent| match sent {
            Sent::Unanswered => true,
            Sent::Answered { at, .. } => at.elapsed() < REPEAT_WINDOW,
        });
        for write in writes {
            let key = (write.doing(), write.name.clone());
            match self.recent.get(&key) {
                Some(Sent::Unanswered) => continue,
                Some(Sent::Answered { version, .. }) if *version == write.version => continue,
                _ => self.recent.insert(key, Sent::Unanswered),
            };
            let is_claim = matches!(write.change, Change::BatchStatus(_));
            let permits = if is_claim { self.claims.clone() } else { self.others.clone() };
            let writer = Writer { client: self.client, namespace: self.namespace };
            self.sending.push(Box::pin(async move {
                let _permit = permits.acquire().await;
                Outcome { error: send(&writer, &write).await.err(), write }
            }));
        }
    }

    /// Writes make progress only while this is awaited. Cancel safe.
    pub(super) async fn next(&mut self) -> Outcome {
        let Some(outcome) = self.sending.next().await else { return pending().await };
        let Outcome { write, error } = &outcome;
        if let Some(error) = error {
            let namespace = self.namespace;
            let doing = write.doing();
            let name = &write.name;
            tracing::warn!(namespace, "cannot {doing} {name}: {error}");
        }
        let answered = Sent::Answered { version: write.version.clone(), at: Instant::now() };
        self.recent.insert((write.doing(), write.name.clone()), answered);
        outcome
    }
}

/// An object that has changed or gone is not a failure: a later pass will see that.
#[tracing::instrument(name = "write", level = "debug", skip_all, fields(action = write.doing(), object = write.name))]
async fn send(writer: &Writer<'_>, write: &Write) -> Result<(), WriteError> {
    tracing::debug!(namespace = writer.namespace, "sending");
    let creates = write.version.is_none();
    match timeout(REQUEST_TIMEOUT, writer.send(write)).await {
        Ok(Ok(())) => Ok(()),
        Ok(Err(kube::Error::Api(status))) => match status.code {
            404 | 409 if !creates || status.is_already_exists() => Ok(()),
            _ => Err(WriteError::Rejected(status.message)),
        },
        Ok(Err(error)) => Err(WriteError::Transport(Box::new(error))),
        Err(_) => Err(WriteError::TimedOut),
    }
}
