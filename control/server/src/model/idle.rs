//! The renewal and idle policies of a create request. These are stored formats.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct RenewalPolicy {
    /// Traffic through the gateway moves the expiry to at least this far ahead.
    #[schema(minimum = 300, maximum = 86400)]
    pub extend_seconds: u32,
}

#[derive(Debug, Clone, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct IdlePolicy {
    /// Absent: it is never paused for being idle.
    #[schema(minimum = 1)]
    pub idle_timeout_seconds: Option<u32>,
    pub on_idle: Option<OnIdle>,
    /// Whether a request resumes it. The default is true.
    pub wake_on_access: Option<bool>,
    pub active_probe: Option<Probe>,
}

#[derive(Debug, Clone, Copy, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum OnIdle {
    Pause,
}

/// A route in the sandbox that answers `{"active": true}` while work is under way.
#[derive(Debug, Clone, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Probe {
    #[schema(minimum = 1, maximum = 65535)]
    pub port: u16,
    pub path: String,
    #[schema(minimum = 1, maximum = 60)]
    pub timeout_seconds: Option<u32>,
}

#[derive(Debug, thiserror::Error)]
#[error("it must be a number of seconds from 300 to 86400")]
pub(crate) struct InvalidRenewal;

#[derive(Debug, thiserror::Error)]
pub(crate) enum IdleError {
    #[error("idleTimeoutSeconds must be at least 1")]
    ZeroTimeout,
    #[error("idleTimeoutSeconds and onIdle go together")]
    Incomplete,
    #[error("activeProbe needs idleTimeoutSeconds")]
    ProbeWithoutTimeout,
    #[error("activeProbe.port must be from 1 to 65535")]
    ProbePort,
    #[error("activeProbe.path must start with /, and have no space or control character")]
    ProbePath,
    #[error("activeProbe.timeoutSeconds must be from 1 to 60")]
    ProbeTimeout,
}

impl RenewalPolicy {
    pub(crate) fn check(self) -> Result<(), InvalidRenewal> {
        if (300..=86_400).contains(&self.extend_seconds) { Ok(()) } else { Err(InvalidRenewal) }
    }
}

impl IdlePolicy {
    pub(crate) fn check(&self) -> Result<(), IdleError> {
        match (self.idle_timeout_seconds, self.on_idle, &self.active_probe) {
            (Some(0), ..) => Err(IdleError::ZeroTimeout),
            (Some(_), None, _) | (None, Some(_), _) => Err(IdleError::Incomplete),
            (None, _, Some(_)) => Err(IdleError::ProbeWithoutTimeout),
            (.., Some(probe)) => probe.check(),
            (.., None) => Ok(()),
        }
    }

    pub(crate) fn wakes(&self) -> bool {
        self.wake_on_access.unwrap_or(true)
    }
}

impl Probe {
    fn check(&self) -> Result<(), IdleError> {
        if self.port == 0 {
            return Err(IdleError::ProbePort);
        }
        if !self.path.starts_with('/') || self.path.parse::<http::uri::PathAndQuery>().is_err() {
            return Err(IdleError::ProbePath);
        }
        match self.timeout_seconds {
            None | Some(1..=60) => Ok(()),
            _ => Err(IdleError::ProbeTimeout),
        }
    }
}
