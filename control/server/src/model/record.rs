//! All that is stored about a sandbox or a snapshot. This is a stored format: a change to it needs a migration,
//! unless it only adds a field with a default.

use std::collections::BTreeMap;

use jiff::Timestamp;
use sandgate_gateway::Tokens;
use sandgate_policies::NetworkPolicy;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    hook::Periodic,
    idle::{IdlePolicy, RenewalPolicy},
};

/// The environment is not here: it may hold secrets, and is not needed after the start.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Record {
    pub id: String,
    pub image: String,
    pub entrypoint: Vec<String>,
    pub metadata: BTreeMap<String, String>,
    pub created_at: Timestamp,
    pub expires_at: Option<Timestamp>,
    pub status: Status,
    pub network_policy: Option<NetworkPolicy>,
    /// The name of a file in `policy_dir`.
    pub policy_file: Option<String>,
    /// See `Vault::seal`.
    #[serde(default)]
    pub sealed_vault: Option<String>,
    pub secure_access: bool,
    pub tokens: Tokens,
    #[serde(flatten)]
    pub extras: Extras,
    /// The end of what the entrypoint printed, once it has ended.
    #[serde(default)]
    pub last_output: String,
}

/// What records of formats 1 and 2 lack.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Extras {
    /// Absent: the local one.
    pub runtime: Option<String>,
    /// Absent: the operator's.
    pub tenant: Option<String>,
    /// Set if the sandbox is the operator's, but took its policy from this tenant's snapshot.
    pub(crate) policy_tenant: Option<String>,
    pub snapshot: Option<String>,
    pub pool: Option<String>,
    pub(crate) platform: Option<Platform>,
    /// As the caller gave them.
    pub extensions: BTreeMap<String, String>,
    pub cpu_millis: Option<u64>,
    pub memory_bytes: Option<u64>,
    /// The named volumes that it mounts, and whether each goes with the last sandbox to do so.
    pub volumes: BTreeMap<String, bool>,
    pub(crate) periodic: Vec<Periodic>,
    pub(crate) idle: Option<IdlePolicy>,
    pub(crate) renewal: Option<RenewalPolicy>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Platform {
    #[schema(example = "linux")]
    pub os: String,
    #[schema(example = "amd64")]
    pub arch: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Snapshot {
    pub id: String,
    pub sandbox: String,
    pub name: Option<String>,
    pub tenant: Option<String>,
    pub runtime: String,
    /// That of the first sandbox in its line.
    pub image: String,
    pub created_at: Timestamp,
    pub status: Status<SnapshotState>,
    #[serde(default)]
    pub mode: SnapshotMode,
    /// Absent in one that an earlier version stored.
    #[serde(default)]
    pub source: Option<SnapshotSource>,
}

/// The policy and the limits that a sandbox had when its snapshot was taken.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct SnapshotSource {
    pub network_policy: Option<NetworkPolicy>,
    pub policy_file: Option<String>,
    /// See [`Record::policy_tenant`].
    pub policy_tenant: Option<String>,
    pub cpu_millis: Option<u64>,
    pub memory_bytes: Option<u64>,
}

/// Both hold files only: `full` is the most that the runtime can capture.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) enum SnapshotMode {
    #[default]
    Full,
    RootfsOnly,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub(crate) enum SnapshotState {
    Creating,
    Ready,
    Failed,
    Deleting,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Status<S = State> {
    pub state: S,
    pub reason: String,
    pub message: String,
    #[schema(value_type = String, format = DateTime)]
    pub last_transition_at: Timestamp,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub enum State {
    Pending,
    Running,
    Paused,
    Terminated,
    Failed,
}

impl Record {
    /// As the flow log knows it. No tenant's name has brackets.
    pub(crate) fn owner(&self) -> &str {
        self.extras.tenant.as_deref().unwrap_or("(operator)")
    }

    /// The tenant whose guardrail binds it, and with whose rights its rules and file are read.
    pub(crate) fn policy_tenant(&self) -> Option<&str> {
        self.extras.tenant.as_deref().or(self.extras.policy_tenant.as_deref())
    }

    /// The one that its request asked for, as Kubernetes and OCI spell it.
    pub fn architecture(&self) -> Option<&str> {
        self.extras.platform.as_ref().map(|platform| platform.arch.as_str())
    }

    pub fn wakes_on_access(&self) -> bool {
        self.extras.idle.as_ref().is_some_and(IdlePolicy::wakes)
    }

    /// Whether its expiry or its state depends on being used.
    pub fn follows_use(&self) -> bool {
        self.extras.idle.is_some() || self.extras.renewal.is_some()
    }

    pub(crate) fn runtime(&self) -> &str {
        self.extras.runtime.as_deref().unwrap_or("local")
    }
}

impl Platform {
    pub(crate) fn is_native(&self) -> bool {
        let arch = (self.arch.as_str(), std::env::consts::ARCH);
        self.os == "linux" && matches!(arch, ("amd64", "x86_64") | ("arm64", "aarch64"))
    }
}

impl Status {
    pub fn starting() -> Self {
        Self::new(State::Pending, "STARTING", "The sandbox is starting.")
    }
}

impl<S> Status<S> {
    pub fn new(state: S, reason: &str, message: impl Into<String>) -> Self {
        Self {
            state,
            reason: reason.to_owned(),
            message: message.into(),
            last_transition_at: now(),
        }
    }
}

impl State {
    pub(crate) const ALL: [Self; 5] =
        [Self::Pending, Self::Running, Self::Paused, Self::Terminated, Self::Failed];

    /// Whether the sandbox has processes and a link.
    pub fn is_alive(self) -> bool {
        matches!(self, Self::Running | Self::Paused)
    }

    /// Whether all that it held on the node has been freed.
    pub fn has_ended(self) -> bool {
        matches!(self, Self::Terminated | Self::Failed)
    }

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Pending => "Pending",
            Self::Running => "Running",
            Self::Paused => "Paused",
            Self::Terminated => "Terminated",
            Self::Failed => "Failed",
        }
    }
}

/// In whole microseconds, which is all that the clients' own time types can hold.
pub(crate) fn now() -> Timestamp {
    let now = Timestamp::now();
    Timestamp::from_microsecond(now.as_microsecond()).unwrap_or(now)
}
