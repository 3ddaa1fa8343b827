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
mod api;
mod apiserver;
mod cache;
mod controller;
mod crds;
mod error;
mod gateway;
mod labels;
mod pod;
mod records;
mod rpc;
mod settings;

pub use agent::{AgentParts, run_agent};
pub use api::{ApiParts, RegistryRules, run_api};
pub use crds::definitions;
pub use error::Error;
pub use gateway::{ReplicaParts, run_gateway};
pub use settings::Settings;
