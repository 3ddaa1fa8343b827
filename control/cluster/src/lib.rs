//! Sandgate on Kubernetes. It runs as three roles, and Kubernetes schedules and stores for them.
//!
//! ```text
//! SDK ──► API replica ──► Sandbox, Pod, Secret ──► watches ──► gateway replica ◄── browser, SDK
//!           │    ▲ agent API: enrol, save, report                   │ tunnel
//!           ▼    │                                                  ▼
//!         the node's agent: lifecycle, eBPF, lanes, vault ──────► pod
//! ```
//!
//! A module imports only from those below it:
//!
//! | Module | Job |
//! |---|---|
//! | `api` | The API role: creates, claims and deletes sandboxes, and writes for the agents |
//! | `gateway` | The gateway role: ingress routes, which lead through the agents |
//! | `agent` | The agent role: runs the lifecycle for the pods of one node |
//! | `controller` | Reconciles pools and batches, in the API replica that is the leader |
//! | `cache` | Reflectors, and a replica's view of every sandbox |
//! | `rpc` | Messages, TLS, keys and tunnels between the roles |
//! | `records` | Converts between the lifecycle's records and custom resources |
//! | `pod` | Builds and validates a sandbox's pod, and reads its status |
//! | `crds` | `Sandbox`, `BatchSandbox` and `Pool` |
//! | `apiserver`, `settings`, `labels`, `error` | What all the others share |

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

pub use agent::{AgentParts, AgentStart, run_agent};
pub use api::{ApiParts, RegistryRules, run_api};
pub use crds::definitions;
pub use error::{Error, FieldError};
pub use gateway::{ReplicaParts, run_gateway};
pub use settings::Settings;
