//! The control plane: it stores what each sandbox should be, makes the runtime, the gateway and
//! egress agree, and only then answers.
//!
//! Each module imports only from the rows below it.
//!
//! | Module                          | Holds                                                      |
//! |---------------------------------|------------------------------------------------------------|
//! | `tenure/`                       | Serving until a stop or an upgrade, and then draining      |
//! | `api/`                          | The listener, API keys, the route table and the handlers   |
//! | `sandbox/`                      | [`Lifecycle`]: create, edit, pause, supervise and recover  |
//! | `handover/`, `gate`             | An upgrade's messages; holding changes back for it         |
//! | `fleet`                         | The trait through which an API replica reaches many nodes  |
//! | `pools`, `snapshots`, `volumes` | Warm sandboxes, snapshots and named volumes                |
//! | `audit/`                        | The audit trail: who changed what                          |
//! | `node/`                         | A sandbox's container, egress attachment and execd         |
//! | `operator/`                     | What the settings and the policy files allow a sandbox     |
//! | `keys/`, `record_store`         | The CA's key and key rotation; where records are kept      |
//! | `error`                         | Why an operation failed                                    |
//! | `policy_files/`, `vault/`       | Loading and watching policy files; sealed credentials      |
//! | `store/`, `metrics`             | The SQLite database; counters of flows                     |
//! | `model/`                        | Records, settings and other plain data                     |

mod api;
mod audit;
mod error;
mod fleet;
mod gate;
mod handover;
mod keys;
mod metrics;
mod model;
mod node;
mod operator;
mod policy_files;
mod pools;
mod record_store;
mod sandbox;
mod snapshots;
mod storage;
mod store;
mod tenure;
mod vault;
mod volumes;

pub use api::{Api, ApiError, FleetApi, SandboxApi, TENANT_HEADER, node_routes, serve_health};
pub use audit::record_restore;
pub use error::{Error, chain};
pub use fleet::{Fleet, ScheduledSandbox};
pub use gate::Pass;
pub use handover::{Inheritance, RootSocket, Takeover};
pub use keys::{
    authority::{open_authority, renew_authority, replace_authority},
    reseal::{is_sealed_with, reseal},
};
pub use metrics::{FlowMetrics, verdict_name};
pub use model::{
    audit::{Actor, AuditSettings, Event as AuditEvent, EventSink},
    create_spec::{CreateSpec, ProcessSpec, SandboxSource, VolumeClaim},
    group::{GROUP_EXTENSIONS, GroupError, membership},
    hook::Periodic,
    idle::{IdlePolicy, RenewalPolicy},
    label::is_label,
    quantity::{InvalidAmount, cpu_millis, disk_bytes, memory_bytes},
    random::{new_id, new_token},
    record::{Platform, Record, State, Status, StoredTokens},
    settings::{ListedResolver, PoolSettings, Settings, Tenant, TenantQuota},
};
pub use operator::OperatorConfig;
pub use policy_files::{Catalog, PolicyPaths};
pub use pools::PoolLevel;
pub use record_store::RecordStore;
pub use sandbox::{Dependencies, Lifecycle, MutableSpec};
pub use store::Store;
pub use tenure::{Drain, Listeners, Tenure};
pub use vault::VaultKey;
