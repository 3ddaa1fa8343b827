//! How an agent gets its node. In a rollout the old agent is still there, and hands it over.

use std::{
    fs::{self, File, TryLockError},
    io,
    net::TcpListener,
    path::{Path, PathBuf},
    sync::Arc,
};

use kube::Client;
use sandgate_server::{Inheritance, Takeover};
use tokio::task::spawn_blocking;

use super::api_client::ApiClient;
use crate::{
    apiserver,
    error::Error,
    rpc::{
        keys::fetch_ca_certificate,
        protocol::{CONTROL_PORT, Enrolment, HEALTH_PORT, api, bind},
    },
};

/// The chart's startup probe looks for this file. The health port would not do, since the old agent
/// answers there until the handover.
const STARTED_FILE: &str = "/sandgate-started";

/// An agent that the cluster has accepted, and that has its node's state directory to itself.
pub struct AgentStart {
    pub(super) client: Client,
    pub(super) ca_certificate: Vec<u8>,
    pub(super) api: Arc<ApiClient>,
    pub(super) enrolment: Enrolment,
    pub(super) dir: PathBuf,
    pub(super) lock: File,
    /// The old agent's listeners, if it has handed over.
    pub(super) inherited: Vec<TcpListener>,
    pub(super) takeover: Option<Takeover>,
}

impl AgentStart {
    /// Enrols first, so that an agent which cannot reach the API never disturbs the old one.
    pub async fn begin(dir: PathBuf) -> Result<Self, Error> {
        let client = apiserver::connect().await?;
        let ca_certificate = fetch_ca_certificate(&client).await?;
        let api = ApiClient::start(&client, &ca_certificate).await?;
        let enrolment = api.call_until_ok(api::ENROL, &()).await;
        let locking = || Error::during("lock the state directory");
        let (lock, inherited, takeover) = lock_or_inherit(&dir).await.map_err(locking())?;
        Ok(Self { client, ca_certificate, api, enrolment, dir, lock, inherited, takeover })
    }
}

/// The control port and the health port.
pub(super) async fn listeners(inherited: Vec<TcpListener>) -> Result<[TcpListener; 2], Error> {
    match inherited.try_into() {
        Ok(both) => Ok(both),
        Err(_) => Ok([listen(CONTROL_PORT).await?, listen(HEALTH_PORT).await?]),
    }
}

/// Lets Kubernetes end the old agent's pod.
pub(super) fn report_started() {
    if let Err(error) = fs::write(STARTED_FILE, "") {
        tracing::error!("the startup probe will fail: cannot write {STARTED_FILE}: {error}");
    }
}

async fn lock_or_inherit(dir: &Path) -> io::Result<(File, Vec<TcpListener>, Option<Takeover>)> {
    let lock = File::open(dir)?;
    match lock.try_lock() {
        Ok(()) => return Ok((lock, Vec::new(), None)),
        Err(TryLockError::Error(error)) => return Err(error),
        Err(TryLockError::WouldBlock) => {}
    }
    match Inheritance::claim(dir).await {
        Ok(Inheritance { lock, listeners, takeover }) => Ok((lock, listeners, Some(takeover))),
        Err(error) => {
            tracing::warn!(
                "waiting for the old agent to stop, since it does not hand over: {error}"
            );
            report_started();
            spawn_blocking(move || lock.lock().map(|()| (lock, Vec::new(), None))).await?
        }
    }
}

async fn listen(port: u16) -> Result<TcpListener, Error> {
    bind(port).await?.into_std().map_err(Error::during("listen"))
}
