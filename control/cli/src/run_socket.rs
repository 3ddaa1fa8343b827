//! The socket on which a `sandgate run` takes answers, since it has no API.
//!
//! It lies in the run's directory, which only root can enter. Each connection carries one [`Call`]
//! and its outcome, as JSON.

use std::{
    fs, io,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Context;
use sandgate_egress::approvals::Answer;
use sandgate_server::RootSocket;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{UnixListener, UnixStream},
    time::timeout,
};

pub(crate) const NAME: &str = "approvals.sock";
const MAX_CALL_BYTES: u64 = 4096;
const CALL_TIMEOUT: Duration = Duration::from_secs(10);

/// Each is answered as its route of the API is.
#[derive(Deserialize, Serialize)]
pub(crate) enum Call {
    ListHeld,
    Answer { id: String, answer: Answer },
    ListLasting,
    Withdraw { id: String },
}

/// A run on this machine.
pub(crate) struct Run {
    /// Its sandbox's id.
    pub id: String,
    dir: PathBuf,
}

impl Run {
    /// The runs whose directories are in `runs`. Only root can see any.
    pub(crate) fn all(runs: &Path) -> Vec<Self> {
        let entries = fs::read_dir(runs).into_iter().flatten().flatten();
        entries
            .filter(|entry| entry.path().join(NAME).exists())
            .map(|entry| Self { id: entry.file_name().display().to_string(), dir: entry.path() })
            .collect()
    }

    pub(crate) async fn call(&self, call: &Call) -> anyhow::Result<Value> {
        let exchange = async {
            let mut stream = RootSocket(NAME).connect(&self.dir).await?;
            stream.write_all(&serde_json::to_vec(call)?).await?;
            stream.shutdown().await?;
            let mut reply = Vec::new();
            stream.read_to_end(&mut reply).await?;
            anyhow::Ok(serde_json::from_slice::<Result<Value, String>>(&reply)?)
        };
        let outcome = timeout(CALL_TIMEOUT, exchange).await.unwrap_or_else(|late| Err(late.into()));
        let outcome = outcome.with_context(|| format!("the run {} does not answer", self.id))?;
        outcome.map_err(anyhow::Error::msg)
    }
}

pub(crate) fn listen(dir: &Path) -> io::Result<UnixListener> {
    RootSocket(NAME).listen(dir)
}

/// Reads one call from `stream`, and writes what `handle` makes of it.
pub(crate) async fn respond<F: Future<Output = anyhow::Result<Value>>>(
    mut stream: UnixStream,
    handle: impl FnOnce(Call) -> F,
) -> anyhow::Result<()> {
    let mut call = Vec::new();
    timeout(CALL_TIMEOUT, (&mut stream).take(MAX_CALL_BYTES).read_to_end(&mut call)).await??;
    let outcome = async {
        RootSocket::check_peer(&stream)?;
        handle(serde_json::from_slice(&call)?).await
    };
    let outcome = outcome.await.map_err(|error| format!("{error:#}"));
    Ok(stream.write_all(&serde_json::to_vec(&outcome)?).await?)
}
