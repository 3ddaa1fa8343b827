//! All that is stored about a sandbox. This is a stored format: a change to it needs a migration,
//! unless it only adds a field with a default.

use std::collections::BTreeMap;

use jiff::Timestamp;
use sandgate_gateway::Tokens;
use sandgate_policies::NetworkPolicy;
use serde::{Deserialize, Serialize};

/// The environment is not here: it may hold secrets, and is not needed after the start.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Record {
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
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Status {
    pub state: State,
    pub reason: String,
    pub message: String,
    pub last_transition_at: Timestamp,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum State {
    Pending,
    Running,
    Paused,
    Terminated,
    Failed,
}

impl Status {
    pub(crate) fn new(state: State, reason: &str, message: impl Into<String>) -> Self {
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
    pub(crate) fn is_alive(self) -> bool {
        matches!(self, Self::Running | Self::Paused)
    }

    pub(crate) fn as_str(self) -> &'static str {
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
