//! A sandbox's resources on this node: its container, its attachment to egress, and its execd.
//! Nothing here reads or writes a record.

mod execd;

use std::{io, sync::Arc};

use async_trait::async_trait;
pub(crate) use execd::{HookOutcome, http_request, start_entrypoint};
use sandgate_egress::{Egress, Grants, Rules};
use sandgate_gateway::{Dial, EXECD_PORT};
use sandgate_runtime::{Init, Limits, Mount, Network, Runtime, Source, Spec};
use tokio::net::TcpStream;

use crate::{
    error::{Error, chain},
    operator::OperatorConfig,
};

pub(crate) const MAX_CONCURRENT_REMOVALS: usize = 8;

/// A sandbox's veth and rules in egress.
pub(crate) type Attachment = Arc<sandgate_egress::Sandbox>;

pub(crate) struct Node {
    pub runtime: Arc<dyn Runtime>,
    pub egress: Arc<Egress>,
    pub config: Arc<OperatorConfig>,
}

/// A sandbox in which only execd runs, under a policy that denies everything.
pub(crate) struct WarmSandbox {
    pub id: String,
    pub attachment: Attachment,
}

/// Connects to a sandbox's ports through the edge namespace.
struct EdgeDialer {
    egress: Arc<Egress>,
    attachment: Attachment,
}

impl Node {
    /// Describes a sandbox to the runtime. Its execd waits to be told the entrypoint.
    pub(crate) fn spec(
        &self,
        id: String,
        source: Source,
        limits: Limits,
        mounts: Vec<Mount>,
    ) -> Spec {
        let edge = self.egress.edge_address();
        Spec {
            id,
            source,
            init: Init::Held { port: EXECD_PORT, gateway: edge },
            limits,
            disk_bytes: None,
            mounts: self.config.settings.mounts_with(mounts),
            nameserver: edge,
        }
    }

    /// Creates the container, attaches it under `rules`, and starts execd. `attachment` is set as
    /// soon as there is one, so that the caller can [`Self::free`] it after a failure.
    pub(crate) async fn boot(
        &self,
        spec: &Spec,
        rules: Rules,
        attachment: &mut Option<Attachment>,
    ) -> Result<Attachment, Error> {
        let Network { namespace, own_stack } = self.runtime.create(spec).await?;
        tracing::debug!("container created");
        let attach = async {
            let attached = self.egress.attach(&spec.id, namespace, own_stack, rules).await?;
            tracing::debug!("attached to egress");
            Ok::<_, Error>(attachment.insert(attached).clone())
        };
        // A waiting execd runs nothing of the image, so it may start while its veth is being made.
        let (attached, started) = match self.runtime.needs_veth_first() {
            true => (Ok(attach.await?), self.runtime.start(spec).await),
            false => tokio::join!(attach, self.runtime.start(spec)),
        };
        started?;
        attached
    }

    /// Returns once execd answers. A failure leaves nothing behind.
    #[tracing::instrument(level = "debug", skip_all, fields(sandbox = spec.id))]
    pub(crate) async fn boot_warm(&self, spec: Spec) -> Result<WarmSandbox, Error> {
        let rules = self.egress.compile(Grants::closed("the sandbox is not claimed yet")).await?;
        let mut attached = None;
        let booted = async {
            let attachment = self.boot(&spec, rules, &mut attached).await?;
            self.connect_to_execd(&spec.id, &attachment).await.map(|_| attachment)
        };
        match booted.await {
            Ok(attachment) => Ok(WarmSandbox { id: spec.id, attachment }),
            Err(error) => {
                self.discard(spec.id, attached).await;
                Err(error)
            }
        }
    }

    /// Frees all that a sandbox holds on the node. Its processes end before its veth goes, so that
    /// their connections can close cleanly.
    pub(crate) async fn free(
        &self,
        id: &str,
        attachment: &mut Option<Attachment>,
    ) -> Result<(), Error> {
        let destroyed = self.runtime.destroy(id).await;
        if let Some(attached) = attachment {
            self.egress.detach(attached).await?;
            *attachment = None;
        }
        destroyed?;
        tracing::debug!("container and attachment freed");
        Ok(())
    }

    /// Frees a sandbox that has no record, and logs a failure.
    pub(crate) async fn discard(&self, id: String, mut attachment: Option<Attachment>) {
        if let Err(error) = self.free(&id, &mut attachment).await {
            let cause = chain(&error);
            tracing::error!(sandbox = id, "cannot clean up until the next start: {cause}");
        }
    }

    /// The last `max_bytes` that the entrypoint printed.
    pub(crate) async fn output(&self, id: &str, max_bytes: usize) -> String {
        String::from_utf8_lossy(&self.runtime.output(id, max_bytes as u64).await).into_owned()
    }

    pub(crate) fn dialer(&self, attachment: Attachment) -> Arc<dyn Dial> {
        Arc::new(EdgeDialer { egress: self.egress.clone(), attachment })
    }
}

#[async_trait]
impl Dial for EdgeDialer {
    async fn dial(&self, port: u16) -> io::Result<TcpStream> {
        self.egress.dial(&self.attachment, port).await
    }
}
