//! Everything between a sandbox and the world: its link, its resolver, and the lanes.
//!
//! [`Egress`] is the control side. Each of its changes is in force when the call returns.

#![forbid(unsafe_code)]

mod checked;
mod connections;
mod dns;
mod error;
mod flow;
mod listen;
mod names;
mod network;
mod quota;
mod sandbox;
mod service;

use error::Context;
pub use error::{Error, Unenforceable};
pub use flow::{FlowRecord, FlowSink, Kind};
pub use network::{SubnetChoice, dismantle};
pub use quota::{Quota, RateLimit};
pub use sandbox::Sandbox;
pub use service::{Egress, Rules, Settings};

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
