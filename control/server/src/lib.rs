//! The control plane: it stores what each sandbox should be, makes the runtime, the gateway and
//! egress agree, and only then answers.

mod api;
mod authority;
mod catalog;
mod fleet;
mod hook;
mod idle;
mod ledger;
mod lifecycle;
mod metrics;
mod quantity;
mod random;
mod record;
mod reseal;
mod seal;
mod settings;
mod store;
mod vault;

pub use api::{
    Api, ApiError, FleetApi, PoolLevel, SandboxApi, TENANT_HEADER, is_label, node_routes,
    serve_health,
};
pub use authority::{open_authority, renew_authority, replace_authority};
pub use catalog::{Catalog, PolicyPaths};
pub use fleet::{Fleet, Placed, Placement, Rulebook};
pub use ledger::Ledger;
pub use lifecycle::{Basis, Claim, Error, Lifecycle, Parts, Start, Terms};
pub use metrics::{FlowMetrics, verdict_name};
pub use quantity::{cpu_millis, memory_bytes};
pub use random::{new_id, new_token};
pub use record::{Extras, Record, State, Status};
pub use reseal::{is_sealed_with, reseal};
pub use seal::VaultKey;
pub use settings::{Allowance, PoolSettings, Settings, Tenant};
pub use store::Store;

/// An error with all of its causes, on one line.
pub fn chain(error: &dyn std::error::Error) -> String {
    let causes = std::iter::successors(Some(error), |error| error.source());
    causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}
