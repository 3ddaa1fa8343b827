//! `POST /sandboxes`. A field is honoured or refused by name, and never ignored.

use std::{collections::BTreeMap, sync::Arc};

use axum::{Json, extract::State};
use http::StatusCode;
use jiff::{SignedDuration, Timestamp};
use sandgate_policies::NetworkPolicy;
use sandgate_runtime::Limits;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;

use super::{
    error::{ApiError, Body},
    sandboxes::describe,
};
use crate::{Lifecycle, cpu_millis, lifecycle::Order, memory_bytes, record};

pub(super) const POLICY_EXTENSION: &str = "sandgate.policy";
const MIN_TIMEOUT_SECONDS: i64 = 60;
/// Linux's limit on one argument or variable.
const MAX_ARGUMENT: usize = (128 << 10) - 1;

type Map = BTreeMap<String, String>;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub(super) struct CreateRequest {
    image: Option<Image>,
    entrypoint: Option<Vec<String>>,
    timeout: Option<i64>,
    resource_limits: Option<Map>,
    env: Option<BTreeMap<String, Option<String>>>,
    metadata: Option<Map>,
    network_policy: Option<NetworkPolicy>,
    secure_access: Option<bool>,
    platform: Option<Platform>,
    extensions: Option<Map>,
    snapshot_id: Option<IgnoredAny>,
    template_id: Option<IgnoredAny>,
    resource_requests: Option<Map>,
    lifecycle: Option<BTreeMap<String, IgnoredAny>>,
    volumes: Option<Vec<IgnoredAny>>,
    /// Every sandbox can have a vault, so there is nothing to turn on.
    #[serde(rename = "credentialProxy")]
    _credential_proxy: Option<CredentialProxy>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Image {
    uri: String,
    auth: Option<IgnoredAny>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Platform {
    os: String,
    arch: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct CredentialProxy {
    #[serde(default, rename = "enabled")]
    _enabled: bool,
}

pub(super) async fn create(
    State(lifecycle): State<Arc<Lifecycle>>,
    Body(request): Body<CreateRequest>,
) -> Result<(StatusCode, Json<Value>), ApiError> {
    request.refuse_unimplemented()?;
    let record = lifecycle.create(request.into_order()?).await?;
    Ok((StatusCode::ACCEPTED, Json(describe(&record))))
}

impl CreateRequest {
    fn refuse_unimplemented(&self) -> Result<(), ApiError> {
        let asked = [
            ("snapshotId", self.snapshot_id.is_some()),
            ("templateId", self.template_id.is_some()),
            ("image.auth", self.image.as_ref().is_some_and(|image| image.auth.is_some())),
            (
                "resourceRequests",
                self.resource_requests.as_ref().is_some_and(|map| !map.is_empty()),
            ),
            ("volumes", self.volumes.as_ref().is_some_and(|volumes| !volumes.is_empty())),
        ];
        let fields = asked.into_iter().filter(|(_, asked)| *asked).map(|(name, _)| name.to_owned());
        let hooks = self.lifecycle.iter().flatten().map(|(key, _)| format!("lifecycle.{key}"));
        let unknown = |field: &'static str, map: &Option<Map>, known: &[&str]| {
            let key = map.iter().flat_map(Map::keys).find(|key| !known.contains(&key.as_str()));
            key.map(|key| format!("{field}.{key}"))
        };
        let foreign = self.platform.as_ref().filter(|platform| !platform.is_native());
        let mut all = (fields.chain(hooks))
            .chain(unknown("extensions", &self.extensions, &[POLICY_EXTENSION]))
            .chain(unknown("resourceLimits", &self.resource_limits, &["cpu", "memory"]))
            .chain(
                foreign.map(|Platform { os, arch }| format!("platform {os}/{arch} on this node")),
            );
        all.next().map_or(Ok(()), |field| Err(ApiError::unimplemented(&field)))
    }

    fn into_order(self) -> Result<Order, ApiError> {
        let required = |field| ApiError::malformed(format!("{field} is required"));
        let image = self.image.ok_or_else(|| required("image"))?.uri;
        let entrypoint = self
            .entrypoint
            .filter(|words| !words.is_empty())
            .ok_or_else(|| required("entrypoint"))?;
        let resources = self.resource_limits.ok_or_else(|| required("resourceLimits"))?;
        let limit = |key: &str, parse: fn(&str) -> Result<u64, String>| {
            let parsed = resources.get(key).map(|text| parse(text)).transpose();
            parsed.map_err(|cause| ApiError::invalid(format!("resourceLimits.{key}: {cause}")))
        };
        let limits = Limits {
            cpu_millis: limit("cpu", cpu_millis)?,
            memory_bytes: limit("memory", memory_bytes)?,
            ..Limits::default()
        };

        entrypoint.iter().try_for_each(|word| check_argument("entrypoint", word))?;
        let env: Map = self
            .env
            .into_iter()
            .flatten()
            .map(|(name, value)| (name, value.unwrap_or_default()))
            .collect();
        for (name, value) in &env {
            if name.is_empty() || name.contains('=') {
                return Err(ApiError::invalid(format!("env: {name:?} is not a variable name")));
            }
            check_argument(&format!("env.{name}"), &format!("{name}={value}"))?;
        }
        let metadata = self.metadata.unwrap_or_default();
        metadata.iter().try_for_each(|(key, value)| check_label(key, value))?;

        Ok(Order {
            image,
            entrypoint,
            env,
            metadata,
            limits,
            expires_at: self.timeout.map(expiry).transpose()?,
            network_policy: self.network_policy,
            policy_file: self
                .extensions
                .and_then(|mut extensions| extensions.remove(POLICY_EXTENSION)),
            secure_access: self.secure_access.unwrap_or_default(),
        })
    }
}

impl Platform {
    fn is_native(&self) -> bool {
        let arch = (self.arch.as_str(), std::env::consts::ARCH);
        self.os == "linux" && matches!(arch, ("amd64", "x86_64") | ("arm64", "aarch64"))
    }
}

fn expiry(seconds: i64) -> Result<Timestamp, ApiError> {
    if seconds < MIN_TIMEOUT_SECONDS {
        return Err(ApiError::malformed(format!(
            "timeout must be at least {MIN_TIMEOUT_SECONDS} seconds, or null"
        )));
    }
    (record::now().checked_add(SignedDuration::from_secs(seconds))).map_err(|_| {
        ApiError::invalid("timeout is too large; use null for a sandbox that does not expire")
    })
}

fn check_argument(field: &str, text: &str) -> Result<(), ApiError> {
    if text.contains('\0') || text.len() > MAX_ARGUMENT {
        return Err(ApiError::invalid(format!(
            "{field} must have no NUL character, and be under 128 KiB"
        )));
    }
    Ok(())
}

/// Metadata follows the rules of Kubernetes labels, as in OpenSandbox.
fn check_label(key: &str, value: &str) -> Result<(), ApiError> {
    let is_word = |text: &str, limit: usize| {
        let edges = [text.bytes().next(), text.bytes().last()];
        text.len() <= limit
            && edges.iter().all(|edge| edge.is_some_and(|byte| byte.is_ascii_alphanumeric()))
            && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
    };
    let key_fits = match key.split_once('/') {
        Some((prefix, name)) => is_word(prefix, 253) && is_word(name, 63),
        None => is_word(key, 63),
    };
    if key_fits && (value.is_empty() || is_word(value, 63)) {
        return Ok(());
    }
    let part = if key_fits { "the value of" } else { "the key" };
    let rule = "up to 63 letters, digits, '-', '_' or '.', with a letter or digit at each end";
    Err(ApiError::new(
        StatusCode::BAD_REQUEST,
        "INVALID_METADATA_LABEL",
        format!("metadata: {part} {key:?} must be {rule}"),
    ))
}
