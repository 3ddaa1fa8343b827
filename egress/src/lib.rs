//! Everything between a sandbox and the world: its link, its resolver, the lanes and the vault.
//!
//! [`Egress`] is the control side. Each of its changes is in force when the call returns.

#![forbid(unsafe_code)]

mod abortable;
mod authority;
mod checked;
mod connections;
mod denial;
mod dial;
mod dns;
mod error;
mod flow;
mod listen;
pub mod log;
mod meter;
mod names;
mod network;
mod outside;
mod quota;
mod rules;
mod sandbox;
mod scrub;
mod service;
mod vault;
mod web;

pub use authority::{Authority, AuthorityError};
pub use denial::is_beyond_policy;
pub use dns::Lookup;
use error::Context;
pub use error::{Error, Unenforceable};
pub use flow::{FlowRecord, FlowSink, Kind, Stage, Traffic};
pub use network::{POD_EDGE_ADDRESS, SubnetChoice, dismantle};
pub use outside::UpstreamProxy;
pub use quota::{Quota, RateLimit};
pub use rules::{Grants, Rules};
pub use sandbox::Sandbox;
pub use service::{Adopted, Egress, Settings, Wiring};
pub use vault::{Binding, Credential, Form, HeaderRule, KEY_VARIABLE, Secret, Substitution};

/// Runs blocking work off the async threads, and passes on its panic.
async fn unblock<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(value) => value,
        Err(error) => match error.try_into_panic() {
            Ok(panic) => std::panic::resume_unwind(panic),
            // The runtime is shutting down, and will drop this task too.
            Err(_) => std::future::pending().await,
        },
    }
}
