//! The new process's side: it takes the node, and then keeps the earlier processes told of each
//! change for as long as they drain.

use std::{
    collections::HashSet,
    fs::File,
    io,
    net::TcpListener,
    os::fd::{AsFd, OwnedFd},
    path::Path,
    sync::Arc,
    time::Duration,
};

use sandgate_egress::InheritedSockets;
use sandgate_gateway::{Gateway, InFlightGuard};
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::Value;
use tokio::{net::UnixStream, sync::Mutex, time::timeout};

use super::{Begun, Channel, Open, Request, SOCKET, kill};

/// A process that takes longer is killed, which also closes what it was asked to.
const REPLY_TIMEOUT: Duration = Duration::from_secs(10);

/// What the process that has the node hands over first. That one changes nothing from then on.
pub struct Inheritance {
    /// The lock on the state directory.
    pub lock: File,
    pub listeners: Vec<TcpListener>,
    pub takeover: Takeover,
}

/// The rest of a handover, which `Lifecycle::start` completes.
pub struct Takeover(pub(crate) Predecessors);

/// The earlier processes that still have connections, the latest first.
#[derive(Clone, Default)]
pub(crate) struct Predecessors(Arc<Mutex<Vec<Predecessor>>>);

struct Predecessor {
    channel: Channel,
    pidfd: OwnedFd,
    sandboxes: HashSet<String>,
    /// Keeps the sandboxes that are being used through it from counting as idle here.
    _in_use: Vec<InFlightGuard>,
}

impl Inheritance {
    /// Asks the process that has locked `dir`. It waits for the changes that are under way there.
    pub async fn claim(dir: &Path) -> io::Result<Self> {
        let mut channel = Channel(SOCKET.connect(dir).await?);
        let (begun, descriptors) = channel.call::<Result<Begun, String>>(&Request::Begin).await?;
        let Begun { listeners } = begun.map_err(io::Error::other)?;
        let mut descriptors = descriptors.into_iter();
        let (lock, pidfd) =
            descriptors.next().zip(descriptors.next()).ok_or(io::ErrorKind::InvalidData)?;
        let listeners = descriptors.by_ref().take(listeners).map(TcpListener::from).collect();
        let mut all = vec![Predecessor::new(channel, pidfd)];
        while let Some((stream, pidfd)) = descriptors.next().zip(descriptors.next()) {
            all.push(Predecessor::new(Channel(UnixStream::from_std(stream.into())?), pidfd));
        }
        let takeover = Takeover(Predecessors(Arc::new(all.into())));
        Ok(Self { lock: lock.into(), listeners, takeover })
    }
}

impl Takeover {
    pub(crate) fn edge_sockets(&self) -> InheritedSockets {
        let all = self.0.0.clone();
        Box::pin(async move {
            let mut all = all.lock().await;
            let latest = all.first_mut().ok_or(io::ErrorKind::NotFound)?;
            Ok(latest.channel.call::<IgnoredAny>(&Request::ReleaseEdge).await?.1)
        })
    }
}

impl Predecessors {
    pub(crate) async fn begin_drain(&self, address_settings: String) {
        let request = Request::Drain { address_settings };
        self.ask_each(|_| Some(&request), |_, IgnoredAny| {}).await;
    }

    pub(crate) async fn report_ready(&self, keys: Vec<String>) {
        let request = Request::Ready { keys };
        self.ask_each(|_| Some(&request), |_, IgnoredAny| {}).await;
    }

    /// Returns the sandboxes that still have connections there, or `None` once all have ended.
    pub(crate) async fn poll(&self, gateway: &Gateway) -> Option<HashSet<String>> {
        let note = |predecessor: &mut Predecessor, Open { sandboxes, in_use }| {
            predecessor.sandboxes = sandboxes.into_iter().collect();
            let activities = in_use.iter().filter_map(|id| gateway.activity(id));
            predecessor._in_use = activities.map(|activity| activity.enter()).collect();
        };
        self.ask_each(|_| Some(Request::Open), note).await;
        let all = self.0.lock().await;
        (!all.is_empty()).then(|| all.iter().flat_map(|it| it.sandboxes.clone()).collect())
    }

    /// Returns once they have closed what the sandbox's terms no longer allow. `terms` is called
    /// under a lock, so that older ones cannot follow newer.
    pub(crate) async fn tell(&self, sandbox: &str, terms: impl Fn() -> Value) {
        let request = |predecessor: &Predecessor| {
            let changed = || Request::Changed { sandbox: sandbox.into(), terms: terms() };
            predecessor.sandboxes.contains(sandbox).then(changed)
        };
        self.ask_each(request, |_, IgnoredAny| {}).await;
    }

    /// The channel and the pidfd of each, for the next process.
    pub(crate) async fn descriptors(&self) -> io::Result<Vec<OwnedFd>> {
        let all = self.0.lock().await;
        let both = all.iter().flat_map(|it| [it.channel.0.as_fd(), it.pidfd.as_fd()]);
        both.map(|descriptor| descriptor.try_clone_to_owned()).collect()
    }

    /// Each ends, unless the next process has its channel.
    pub(crate) async fn close(&self) {
        self.0.lock().await.clear();
    }

    async fn ask_each<Q: serde::Serialize, A: DeserializeOwned>(
        &self,
        request: impl Fn(&Predecessor) -> Option<Q>,
        note: impl Fn(&mut Predecessor, A),
    ) {
        let mut all = self.0.lock().await;
        for mut predecessor in std::mem::take(&mut *all) {
            let Some(request) = request(&predecessor) else {
                all.push(predecessor);
                continue;
            };
            match timeout(REPLY_TIMEOUT, predecessor.channel.call(&request)).await {
                Ok(Ok((answer, _))) => {
                    note(&mut predecessor, answer);
                    all.push(predecessor);
                }
                // It closes its end once its connections are closed, and then writes its logs.
                Ok(Err(error)) if error.kind() != io::ErrorKind::InvalidData => {}
                _ => {
                    tracing::warn!(
                        "killing an earlier process, which does not answer as it drains"
                    );
                    kill(predecessor.pidfd).await;
                }
            }
        }
    }
}

impl Predecessor {
    fn new(channel: Channel, pidfd: OwnedFd) -> Self {
        Self { channel, pidfd, sandboxes: HashSet::new(), _in_use: Vec::new() }
    }
}
