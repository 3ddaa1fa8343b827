//! The control plane: it stores what each sandbox should be, makes the runtime, the gateway and
//! egress agree, and only then answers.

mod api;
mod error;
mod fleet;
mod keys;
mod metrics;
mod model;
mod policy_files;
mod record_store;
mod sandbox;
mod store;
mod vault;

pub use api::{
    Api, ApiError, FleetApi, PoolLevel, SandboxApi, TENANT_HEADER, is_label, node_routes,
    serve_health,
};
pub use error::{Error, chain};
pub use fleet::{Fleet, Placed, Placement, Rulebook};
pub use keys::{
    authority::{open_authority, renew_authority, replace_authority},
    reseal::{is_sealed_with, reseal},
};
pub use metrics::{FlowMetrics, verdict_name};
pub use model::{
    quantity::{cpu_millis, memory_bytes},
    random::{new_id, new_token},
    record::{Extras, Record, State, Status},
    settings::{Allowance, PoolSettings, Settings, Tenant},
};
pub use policy_files::{Catalog, PolicyPaths};
pub use record_store::Ledger;
pub use sandbox::{Basis, Claim, Lifecycle, Parts, Start, Terms};
pub use store::Store;
pub use vault::VaultKey;
