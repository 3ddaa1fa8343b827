//! Sandgate on Kubernetes, which schedules and stores.
//!
//! ```text
//! SDK ──► API replica ──► Sandbox, Pod, Secret ──► watches ──► gateway replica ◄── browser, SDK
//!           │    ▲ hub: enrol, save, report                         │ tunnel
//!           ▼    │                                                  ▼
//!         the node's agent: lifecycle, eBPF, lanes, vault ──────► pod
//! ```

#![forbid(unsafe_code)]

mod agent;
mod channel;
mod directory;
mod error;
mod ingress;
mod keys;
mod names;
mod node;
mod pod;
mod protocol;
mod ranges;
mod reconciler;
mod records;
mod replica;
mod resources;
mod roles;
mod settings;
mod tunnel;
mod watch;

pub use agent::{AgentParts, run_agent};
pub use error::Error;
pub use resources::definitions;
pub use roles::{ReplicaParts, run_api, run_gateway};
pub use settings::Settings;

/// With the pod's own account, or else as `KUBECONFIG` says.
async fn connect() -> Result<kube::Client, Error> {
    // kube uses the process's provider. This fails only if there is one already.
    let _ = channel::provider().install_default();
    let mut config =
        kube::Config::infer().await.map_err(Error::during("find a Kubernetes cluster"))?;
    // kube's default is to wait for ever. This is just longer than a watch may be silent.
    config.read_timeout = Some(std::time::Duration::from_secs(u64::from(watch::SECONDS) + 10));
    // It would repeat a create whose outcome is unknown, and keep a caller waiting for minutes.
    config.default_retry = false;
    config.try_into().map_err(Error::during("connect to Kubernetes"))
}
