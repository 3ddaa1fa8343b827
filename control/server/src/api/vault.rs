//! The credential vault, served in the same two places as the policy. Values are write-only.

use std::{collections::HashMap, sync::Arc};

use axum::{Json, Router, extract::State, routing::get};
use http::StatusCode;
use serde_json::{Value, json};

use super::{
    error::{ApiError, Path, Private},
    subject::Subject,
};
use crate::{
    Lifecycle,
    lifecycle::Error,
    vault::{Contents, Patch, Vault, VaultError},
};

type Reply = Result<Json<Value>, ApiError>;

pub(super) fn routes() -> Router<Arc<Lifecycle>> {
    let whole = Router::new().route("/", get(show).post(create).patch(patch).delete(delete));
    ["credentials", "bindings"].into_iter().fold(whole, |router, part| {
        let list = async move |lifecycle, subject| {
            let Json(mut vault) = show(lifecycle, subject).await?;
            Reply::Ok(Json(json!({"revision": vault["revision"].take(), part: vault[part].take()})))
        };
        let one = async move |lifecycle, subject, Path(path): Path<HashMap<String, String>>| {
            let Json(vault) = show(lifecycle, subject).await?;
            let found = vault[part]
                .as_array()
                .into_iter()
                .flatten()
                .find(|entry| entry["name"].as_str() == path.get("name").map(String::as_str));
            found.cloned().map(Json).ok_or_else(|| {
                ApiError::new(
                    StatusCode::NOT_FOUND,
                    "NOT_FOUND",
                    format!("none of the vault's {part} has this name"),
                )
            })
        };
        router.route(&format!("/{part}"), get(list)).route(&format!("/{part}/{{name}}"), get(one))
    })
}

async fn show(State(lifecycle): State<Arc<Lifecycle>>, Subject(id): Subject) -> Reply {
    let vault = lifecycle.vault_of(&*lifecycle.get(&id)?)?;
    Ok(Json(vault.ok_or(Error::from(VaultError::Absent))?.describe()))
}

async fn create(
    State(lifecycle): State<Arc<Lifecycle>>,
    Subject(id): Subject,
    Private(contents): Private<Contents>,
) -> Result<(StatusCode, Json<Option<Value>>), ApiError> {
    let create = |old: Option<Vault>| {
        if old.is_some() { Err(VaultError::Exists) } else { Vault::create(contents).map(Some) }
    };
    Ok((StatusCode::CREATED, Json(lifecycle.edit_vault(&id, create).await?)))
}

async fn patch(
    State(lifecycle): State<Arc<Lifecycle>>,
    Subject(id): Subject,
    Private(patch): Private<Patch>,
) -> Result<Json<Option<Value>>, ApiError> {
    Ok(Json(
        lifecycle
            .edit_vault(&id, |old| old.ok_or(VaultError::Absent)?.patch(patch).map(Some))
            .await?,
    ))
}

async fn delete(
    State(lifecycle): State<Arc<Lifecycle>>,
    Subject(id): Subject,
) -> Result<StatusCode, ApiError> {
    lifecycle.edit_vault(&id, |old| old.ok_or(VaultError::Absent).map(|_| None)).await?;
    Ok(StatusCode::NO_CONTENT)
}
