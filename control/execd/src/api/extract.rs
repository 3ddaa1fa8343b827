//! Extractors like axum's own, but which refuse with an [`ApiError`].

use axum::extract::{self, FromRequest, FromRequestParts, Request};
use axum::http::request::Parts;
use bytes::Bytes;
use serde::de::DeserializeOwned;

use super::ApiError;

pub(crate) struct Json<T>(pub(crate) T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequest<S> for Json<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &S) -> Result<Self, ApiError> {
        parse_json("request body", &read_body(request, state).await?).map(Self)
    }
}

/// An empty body is `None`, whatever type the client says that it has.
impl<S: Send + Sync, T: DeserializeOwned> extract::OptionalFromRequest<S> for Json<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &S) -> Result<Option<Self>, ApiError> {
        let body = read_body(request, state).await?;
        (!body.is_empty()).then(|| parse_json("request body", &body).map(Self)).transpose()
    }
}

async fn read_body(request: Request, state: &(impl Send + Sync)) -> Result<Bytes, ApiError> {
    let body = Bytes::from_request(request, state).await;
    body.map_err(|refusal| ApiError::new(refusal.status(), "INVALID_REQUEST", refusal.body_text()))
}

pub(crate) struct Query<T>(pub(crate) T);

impl<S: Sync, T: DeserializeOwned> FromRequestParts<S> for Query<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self, ApiError> {
        extract::Query::try_from_uri(&parts.uri)
            .map(|query| Self(query.0))
            .map_err(|refusal| ApiError::invalid(refusal.body_text()))
    }
}

pub(crate) struct Path<T>(pub(crate) T);

impl<S: Send + Sync, T: DeserializeOwned + Send> FromRequestParts<S> for Path<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, ApiError> {
        extract::Path::from_request_parts(parts, state)
            .await
            .map(|path| Self(path.0))
            .map_err(|refusal| ApiError::invalid(refusal.body_text()))
    }
}

/// A refusal names the field at fault.
pub(crate) fn parse_json<T: DeserializeOwned>(what: &str, json: &[u8]) -> Result<T, ApiError> {
    let mut parser = serde_json::Deserializer::from_slice(json);
    serde_path_to_error::deserialize(&mut parser)
        .map_err(|cause| cause.to_string())
        .and_then(|value| parser.end().map(|()| value).map_err(|cause| cause.to_string()))
        .map_err(|cause| ApiError::invalid(format!("invalid {what}: {cause}")))
}
