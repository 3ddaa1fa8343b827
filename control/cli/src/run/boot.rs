//! Makes a run's edge and its sandbox, side by side. The command does not run yet.

use std::{collections::HashMap, net::Ipv4Addr, sync::Arc};

use sandgate_egress::{CertificateAuthority, Egress, FlowSink, Sandbox, Settings, Starting};
use sandgate_runtime::{Console, Local, Runtime, Spec};

use super::policy::RunPolicy;

/// All that the edge is made from.
pub(super) struct EdgeParts {
    pub settings: Settings,
    pub authority: Arc<CertificateAuthority>,
    pub sink: Arc<dyn FlowSink>,
}

/// A sandbox under its policy, which waits for [`Local::release`].
pub(super) struct Booted {
    pub runtime: Local,
    pub egress: Arc<Egress>,
    pub sandbox: Arc<Sandbox>,
}

/// `spec` is given the sandbox's name server. After a failure nothing is still being set up, so
/// the run's directory can be swept.
pub(super) async fn boot(
    runtime: impl Future<Output = anyhow::Result<Local>>,
    edge: EdgeParts,
    spec: impl FnOnce(Ipv4Addr) -> Spec,
    policy: &RunPolicy,
) -> anyhow::Result<(Booted, Console)> {
    let open = async {
        let starting = Starting::open(edge.settings, HashMap::new()).await?;
        let address = starting.edge_address();
        anyhow::Ok((address, tokio::spawn(starting.finish(edge.authority, edge.sink, None))))
    };
    let (opened, runtime) = tokio::join!(open, runtime);
    let (nameserver, finishing) = opened?;
    let spec = spec(nameserver);
    let create = async {
        let runtime = runtime?;
        anyhow::Ok((runtime.create(&spec).await?, runtime))
    };
    let (network, runtime) = match create.await {
        Ok(created) => created,
        Err(error) => {
            let _ = finishing.await;
            return Err(error);
        }
    };

    let attach = async {
        let (egress, _) = finishing.await??;
        let rules = policy.first_rules(&egress).await?;
        anyhow::Ok((egress.attach(&spec.id, network.namespace, None, rules).await?, egress))
    };
    let start = async {
        if runtime.needs_veth_first() {
            return anyhow::Ok((attach.await?, runtime.start(&spec).await?));
        }
        let (attached, console) = tokio::join!(attach, runtime.start(&spec));
        Ok((attached?, console?))
    };
    match start.await {
        Ok(((sandbox, egress), console)) => Ok((Booted { runtime, egress, sandbox }, console)),
        Err(error) => {
            runtime.destroy(&spec.id).await?;
            Err(error)
        }
    }
}
