//! A sandbox's metadata, which follows the rules of Kubernetes labels, as in OpenSandbox.

use std::{collections::BTreeMap, sync::Arc};

use axum::{Json, extract::State};
use http::StatusCode;

use super::sandboxes::Sandbox;
use crate::{
    api::{Reply, error::ApiError, extract::Body, target::TargetSandbox},
    sandbox::Lifecycle,
};

const RESERVED: &str = "opensandbox.io/";

/// Change metadata as a JSON merge patch: null deletes a key
#[utoipa::path(patch, path = "/sandboxes/{id}/metadata", operation_id = "patch_metadata",
    request_body = BTreeMap<String, Option<String>>, responses((status = 200, body = Sandbox)))]
pub(crate) async fn patch(
    State(lifecycle): State<Arc<Lifecycle>>,
    TargetSandbox(id): TargetSandbox,
    Body(patch): Body<BTreeMap<String, Option<String>>>,
) -> Reply<Sandbox> {
    for (key, value) in &patch {
        // Only new values are checked, so that an invalid key in a stored record can be deleted.
        if let Some(value) = value {
            check(key, value)?;
        }
    }
    let record = lifecycle.patch_metadata(&id, patch.into_iter().collect()).await?;
    Ok(Json(Sandbox::of(&record)))
}

pub(crate) fn check(key: &str, value: &str) -> Result<(), ApiError> {
    if key.starts_with(RESERVED) {
        return Err(rejection(format!("keys under {RESERVED} are reserved")));
    }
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
    Err(rejection(format!("{part} {key:?} must be {rule}")))
}

fn rejection(cause: String) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, "INVALID_METADATA_LABEL", format!("metadata: {cause}"))
}
