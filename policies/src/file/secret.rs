//! `[[secret]]`: where a credential comes from and which requests get it. Never its value.

use std::path::PathBuf;

use serde::Deserialize;

use crate::{HostPattern, path::PathPattern, rule::Method};

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Secret {
    pub name: String,
    source: Origin,
    hosts: Vec<HostPattern>,
    methods: Option<Vec<Method>>,
    paths: Option<Vec<PathPattern>>,
    auth: Auth,
    placeholder_env: Option<String>,
    #[serde(rename = "in")]
    places: Option<Vec<Place>>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(deny_unknown_fields)]
struct Origin {
    env: Option<String>,
    file: Option<PathBuf>,
    command: Option<Vec<String>>,
    refresh: Option<String>,
}

#[derive(Debug, Clone, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Auth {
    Bearer,
    Basic,
    Placeholder,
    Header(String),
}

/// Where in a request a placeholder is swapped.
#[derive(Debug, Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Place {
    Header,
    Path,
    Query,
    Body,
}

impl Secret {
    pub(super) fn validate(&self, earlier: &[Self]) -> Result<(), String> {
        let Origin { env, file, command, refresh } = &self.source;
        let sources =
            [env.is_some(), file.is_some(), command.as_ref().is_some_and(|argv| !argv.is_empty())];
        let is_token = |name: &str| {
            !name.is_empty()
                && name.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b))
        };
        let fault = if earlier.iter().any(|other| other.name == self.name) {
            "another secret has this name"
        } else if sources.iter().filter(|given| **given).count() != 1 {
            "`source` needs exactly one of `env`, `file` and `command`"
        } else if refresh.as_deref().is_some_and(|text| humantime::parse_duration(text).is_err()) {
            "`refresh` must be a duration such as \"50m\""
        } else if self.hosts.is_empty()
            || self.methods.as_ref().is_some_and(Vec::is_empty)
            || self.paths.as_ref().is_some_and(Vec::is_empty)
        {
            "`hosts`, `methods` and `paths` cannot be empty lists"
        } else if matches!(&self.auth, Auth::Header(name) if !is_token(name)) {
            "`auth.header` is not a header name"
        } else if (matches!(self.auth, Auth::Placeholder) || self.places.is_some())
            && self.placeholder_env.is_none()
        {
            "a placeholder needs `placeholder_env`"
        } else {
            return Ok(());
        };
        Err(format!("secret {:?}: {fault}", self.name))
    }
}
