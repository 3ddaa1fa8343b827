//! Every failure leaves as `{code, message}`, those of the extractors included.

use axum::{
    Json,
    body::Bytes,
    extract::{FromRequest, FromRequestParts, Request},
    response::{IntoResponse, Response},
};
use http::{StatusCode, request::Parts};

use serde::de::DeserializeOwned;
use serde_json::json;

use crate::{chain, lifecycle, vault::VaultError};

#[derive(Debug)]
pub(crate) struct ApiError {
    status: StatusCode,
    code: &'static str,
    message: String,
}

/// A JSON body, whatever its content type says. An error names the field.
pub(super) struct Body<T>(pub T);

/// A JSON body that holds secrets. An error names the field, and quotes nothing.
pub(super) struct Private<T>(pub T);

pub(super) struct Path<T>(pub T);

impl ApiError {
    pub(super) fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code, message: message.into() }
    }

    /// A value that is wrong.
    pub(super) fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "INVALID_PARAMETER", message)
    }

    /// A request that breaks the schema in a way that OpenSandbox answers with 422.
    pub(super) fn malformed(message: impl Into<String>) -> Self {
        Self::new(StatusCode::UNPROCESSABLE_ENTITY, "INVALID_REQUEST", message)
    }

    pub(super) fn unimplemented(feature: &str) -> Self {
        Self::new(
            StatusCode::NOT_IMPLEMENTED,
            "NOT_IMPLEMENTED",
            format!("this version does not implement {feature}"),
        )
    }
}

impl From<lifecycle::Error> for ApiError {
    fn from(error: lifecycle::Error) -> Self {
        use lifecycle::Error as E;
        let (status, code) = match &error {
            E::NotFound(_) => (StatusCode::NOT_FOUND, "SANDBOX_NOT_FOUND"),
            E::NotRunning => (StatusCode::CONFLICT, "SANDBOX_NOT_RUNNING"),
            E::NotPaused => (StatusCode::CONFLICT, "SANDBOX_NOT_PAUSED"),
            E::NoExpiry => (StatusCode::CONFLICT, "INVALID_EXPIRATION"),
            E::Vault(VaultError::Absent) => (StatusCode::NOT_FOUND, "VAULT_NOT_FOUND"),
            E::Vault(VaultError::Exists | VaultError::Stale { .. }) => {
                (StatusCode::CONFLICT, "VAULT_CONFLICT")
            }
            E::Vault(VaultError::Exchange(_)) => (StatusCode::NOT_IMPLEMENTED, "NOT_IMPLEMENTED"),
            E::Vault(VaultError::Invalid(_)) => (StatusCode::BAD_REQUEST, "INVALID_VAULT"),
            E::UnknownPolicy(_) | E::Policy(_) | E::Unenforceable(_) => {
                (StatusCode::BAD_REQUEST, "INVALID_POLICY")
            }
            E::Entrypoint(_) => (StatusCode::BAD_REQUEST, "INVALID_ENTRYPOINT"),
            E::Runtime(sandgate_runtime::Error::UnknownImage(_)) => {
                (StatusCode::BAD_REQUEST, "IMAGE_NOT_FOUND")
            }
            E::Egress(sandgate_egress::Error::SubnetFull(_)) => {
                (StatusCode::SERVICE_UNAVAILABLE, "NO_CAPACITY")
            }
            E::Unresponsive
            | E::Interrupted
            | E::Runtime(_)
            | E::Egress(_)
            | E::Store(_)
            | E::Seal(_)
            | E::DamagedVault
            | E::Authority(_) => {
                tracing::error!("{}", chain(&error));
                (StatusCode::INTERNAL_SERVER_ERROR, "INTERNAL_ERROR")
            }
        };
        Self::new(status, code, chain(&error))
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.status, Json(json!({"code": self.code, "message": self.message}))).into_response()
    }
}

impl<S: Send + Sync, T: DeserializeOwned> FromRequest<S> for Body<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self, ApiError> {
        read_json(request, |cause| cause).await.map(Self)
    }
}

impl<S: Send + Sync, T: DeserializeOwned> FromRequest<S> for Private<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> Result<Self, ApiError> {
        // serde quotes what it found, and then says what it expected.
        let redact = |cause: String| match cause.rsplit_once(", expected ") {
            Some((found, expected)) if !found.starts_with("unknown field") => {
                format!("expected {expected}")
            }
            _ => cause,
        };
        read_json(request, redact).await.map(Self)
    }
}

async fn read_json<T: DeserializeOwned>(
    request: Request,
    word: fn(String) -> String,
) -> Result<T, ApiError> {
    let bytes = Bytes::from_request(request, &()).await;
    let bytes = bytes.map_err(|refusal| {
        ApiError::new(refusal.status(), "INVALID_REQUEST", refusal.body_text())
    })?;
    let not_json =
        |error: &serde_json::Error| ApiError::malformed(format!("the body is not JSON: {error}"));
    let mut json = serde_json::Deserializer::from_slice(
        bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes),
    );
    let value = serde_path_to_error::deserialize(&mut json).map_err(|error| {
        if !error.inner().is_data() {
            return not_json(error.inner());
        }
        let field = if error.path().iter().len() == 0 {
            "the body".into()
        } else {
            error.path().to_string()
        };
        ApiError::invalid(format!("{field}: {}", word(error.inner().to_string())))
    })?;
    json.end().map_err(|error| not_json(&error))?;
    Ok(value)
}

impl<S: Send + Sync, T: DeserializeOwned + Send> FromRequestParts<S> for Path<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self, ApiError> {
        let path = axum::extract::Path::from_request_parts(parts, state).await;
        path.map(|path| Self(path.0)).map_err(|refusal| ApiError::invalid(refusal.body_text()))
    }
}
