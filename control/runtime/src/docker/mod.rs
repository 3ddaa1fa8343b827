//! The Docker runtime.

use std::{path::Path, sync::Arc, time::Duration};

use crate::{Error, Runtime};

pub struct Docker;

/// OpenSandbox's `[docker]` hardening keys, and its `[secure_runtime]`.
#[derive(Debug, Clone, Default)]
pub struct DockerSettings {
    /// Names without `CAP_`, in upper case. They go besides those that no sandbox ever has.
    pub drop_capabilities: Vec<String>,
    pub no_new_privileges: bool,
    pub apparmor_profile: Option<String>,
    /// The profile's JSON, or `unconfined`. Absent: the one that the local runtime uses.
    pub seccomp_profile: Option<String>,
    /// A runtime that the daemon knows, such as `runsc`.
    pub runtime: Option<String>,
    pub api_timeout: Option<Duration>,
}

impl Docker {
    /// `dir` is an absolute path that this runtime owns. `extra_roots` holds PEM certificates for
    /// sandboxes to trust.
    pub async fn connect(
        _dir: &Path,
        _extra_roots: &str,
        _settings: DockerSettings,
    ) -> Result<Arc<dyn Runtime>, Error> {
        Err(Error::Unavailable("this version has no docker runtime; use \"local\"".into()))
    }
}
