//! `GET /sandboxes`: filters and pages, newest first.

use std::sync::Arc;

use axum::{
    Json,
    extract::{RawQuery, State},
};
use serde_json::{Value, json};

use super::{error::ApiError, sandboxes::describe};
use crate::Lifecycle;

const MAX_PAGE_SIZE: usize = 200;

pub(super) async fn list(
    State(lifecycle): State<Arc<Lifecycle>>,
    RawQuery(query): RawQuery,
) -> Result<Json<Value>, ApiError> {
    let (mut states, mut labels, mut page, mut size) = (Vec::new(), Vec::new(), 1, 20);
    for (key, value) in form_urlencoded::parse(query.as_deref().unwrap_or_default().as_bytes()) {
        let number = |most: usize| {
            let number = value.parse().ok().filter(|number| (1..=most).contains(number));
            number.ok_or_else(|| {
                ApiError::malformed(format!("{key} must be a whole number from 1 to {most}"))
            })
        };
        match &*key {
            "page" => page = number(i32::MAX as usize)?,
            "pageSize" => size = number(MAX_PAGE_SIZE)?,
            "metadata" => labels.extend(form_urlencoded::parse(value.as_bytes()).into_owned()),
            "state" => states.push(value),
            _ => return Err(ApiError::invalid(format!("there is no query parameter {key:?}"))),
        }
    }

    let mut records = lifecycle.list();
    records.retain(|record| {
        let state = record.status.state.as_str();
        (states.is_empty() || states.iter().any(|wanted| wanted.eq_ignore_ascii_case(state)))
            && labels.iter().all(|(key, value)| record.metadata.get(key) == Some(value))
    });
    records.sort_by(|a, b| (b.created_at, &b.id).cmp(&(a.created_at, &a.id)));
    let items: Vec<Value> = records
        .chunks(size)
        .nth(page - 1)
        .into_iter()
        .flatten()
        .map(|record| describe(record))
        .collect();
    let pages = records.len().div_ceil(size);
    Ok(Json(json!({
        "items": items,
        "pagination": {"page": page, "pageSize": size, "totalItems": records.len(), "totalPages": pages, "hasNextPage": page < pages},
    })))
}
