//! Passes the edge to another process, and serves the connections that stay with this one.
//!
//! The calls come in this order: [`Egress::pause_upkeep`], [`Egress::release_sockets`], and then
//! [`Egress::resume`] or [`Egress::begin_drain`].

use std::{
    io,
    os::fd::OwnedFd,
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use tokio::time::timeout;

use super::Egress;
use crate::{
    blocking::run_blocking,
    edge::NodeWatch,
    error::{Context, Error},
    sandbox::Sandbox,
};

/// New queries wait for as long as this. A lookup that takes longer gets SERVFAIL, on which its
/// client asks again.
const LOOKUP_GRACE: Duration = Duration::from_secs(1);

impl Egress {
    /// Stops repairing the firewall and reclaiming entries, which the other process is about to do.
    pub async fn pause_upkeep(&self) {
        self.upkeep.cancel().await;
    }

    /// Stops reading the edge's sockets, and returns them for [`super::Starting::inheriting`]. What
    /// arrives meanwhile waits in their queues.
    pub async fn release_sockets(&self) -> io::Result<Vec<OwnedFd>> {
        self.listening.cancel().await;
        self.lookups.close();
        let _too_slow = timeout(LOOKUP_GRACE, self.lookups.wait()).await;
        self.kernel.is_superseded.store(true, SeqCst);
        self.sockets.duplicate()
    }

    /// Takes the edge back from a process that has gone, and may have attached its own programs.
    pub async fn resume(self: &Arc<Self>) -> Result<(), Error> {
        self.listening.cancel().await;
        self.kernel.is_superseded.store(false, SeqCst);
        let egress = self.clone();
        run_blocking(move || {
            let watch = NodeWatch::open().context("watch the node's links and firewall")?;
            if let Err(error) = egress.edge.connect_node() {
                tracing::error!(?error, "cannot restore the node's routes and firewall");
            }
            egress.attach_programs()?;
            egress.start_upkeep(Some(watch));
            egress.listen().context("listen in the edge namespace")
        })
        .await
    }

    /// Asks HTTP clients to move to new connections, and denies what awaits an approval, since no
    /// answer can reach this process now. [`Self::apply`] goes on revoking connections.
    pub fn begin_drain(&self) {
        self.edge.drop_throttles();
        self.registry.load().values().for_each(|sandbox| sandbox.draining.cancel());
    }

    /// Resets the sandbox's connections to this process, and leaves the node alone.
    pub async fn disconnect(&self, sandbox: &Sandbox) {
        sandbox.pool.close();
        sandbox.connections.close_all().wait().await;
    }

    /// The settings that open and close addresses for all sandboxes, as text to compare.
    pub fn address_settings(&self) -> String {
        let lists = [&self.settings.internal, &self.settings.allow_internal];
        format!("{:?}", lists.map(|list| Vec::from_iter(list.iter().map(|cidr| cidr.net()))))
    }
}
