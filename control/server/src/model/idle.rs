//! What a caller may ask to have done when a sandbox is, or is not, in use. These are stored formats.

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

impl RenewalPolicy {
    pub(crate) fn check(self) -> Result<Self, String> {
        match self.extend_seconds {
            300..=86_400 => Ok(self),
            _ => Err("it must be a number of seconds from 300 to 86400".into()),
        }
    }
}

impl IdlePolicy {
    pub(crate) fn check(&self) -> Result<(), String> {
        let fault = match (self.idle_timeout_seconds, self.on_idle, &self.active_probe) {
            (Some(0), ..) => "idleTimeoutSeconds must be at least 1",
            (Some(_), None, _) | (None, Some(_), _) => "idleTimeoutSeconds and onIdle go together",
            (None, _, Some(_)) => "activeProbe needs idleTimeoutSeconds",
            (.., Some(probe)) => {
                return probe.check().map_err(|fault| format!("activeProbe.{fault}"));
            }
            (.., None) => return Ok(()),
        };
        Err(fault.into())
    }

    pub(crate) fn wakes(&self) -> bool {
        self.wake_on_access.unwrap_or(true)
    }
}

impl Probe {
    fn check(&self) -> Result<(), &'static str> {
        if self.port == 0 {
            return Err("port must be from 1 to 65535");
        }
        if !self.path.starts_with('/') || self.path.parse::<http::uri::PathAndQuery>().is_err() {
            return Err("path must start with /, and have no space or control character");
        }
        match self.timeout_seconds {
            None | Some(1..=60) => Ok(()),
            _ => Err("timeoutSeconds must be from 1 to 60"),
        }
    }
}
