//! The API's errors. Each is sent as `{code, message}`.

use std::borrow::Cow;

use axum::{
    Json,
    response::{IntoResponse, Response},
};
use http::StatusCode;
use sandgate_egress::approvals::AnswerError;
use sandgate_runtime::Error as Runtime;
use serde::Serialize;
use utoipa::ToSchema;

use crate::{
    error::{Error, chain},
    model::group::GroupError,
    vault::VaultError,
};

/// Nothing was done, and the same request on a new connection reaches the new process.
const UPGRADED: &str = "SERVER_UPGRADED";

#[derive(Debug)]
pub struct ApiError {
    status: StatusCode,
    body: ErrorBody,
}

#[derive(Debug, Serialize, ToSchema)]
#[schema(as = Error)]
pub(crate) struct ErrorBody {
    #[schema(value_type = String)]
    code: Cow<'static, str>,
    message: String,
}

impl ApiError {
    pub(crate) fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, body: ErrorBody { code: code.into(), message: message.into() } }
    }

    /// A 400 for a value that is wrong.
    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "INVALID_PARAMETER", message)
    }

    /// A request that breaks the schema in a way that OpenSandbox answers with 422.
    pub(crate) fn malformed(message: impl Into<String>) -> Self {
        Self::new(StatusCode::UNPROCESSABLE_ENTITY, "INVALID_REQUEST", message)
    }

    pub(crate) fn unimplemented(feature: &str) -> Self {
        Self::new(
            StatusCode::NOT_IMPLEMENTED,
            "NOT_IMPLEMENTED",
            format!("this version does not implement {feature}"),
        )
    }

    pub(crate) fn internal(error: impl std::error::Error) -> Self {
        let message = chain(&error);
        tracing::error!("{message}");
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "INTERNAL_ERROR", message)
    }
}

impl From<Error> for ApiError {
    fn from(error: Error) -> Self {
        use Error as E;
        use StatusCode as S;
        let (status, code) = match &error {
            E::Refused { status, code, message } => {
                let body = ErrorBody { code: code.clone().into(), message: message.clone() };
                return Self { status: *status, body };
            }
            E::Superseded => (S::SERVICE_UNAVAILABLE, UPGRADED),
            E::Taken => (S::CONFLICT, "TAKEN"),
            E::NotFound(_) => (S::NOT_FOUND, "SANDBOX_NOT_FOUND"),
            E::NotRunning => (S::CONFLICT, "SANDBOX_NOT_RUNNING"),
            E::NotPaused => (S::CONFLICT, "SANDBOX_NOT_PAUSED"),
            E::NoExpiry => (S::CONFLICT, "INVALID_EXPIRATION"),
            E::UnknownSnapshot(_) => (S::NOT_FOUND, "SNAPSHOT_NOT_FOUND"),
            E::SnapshotUnusable(_) => (S::CONFLICT, "SNAPSHOT_NOT_READY"),
            E::SnapshotPolicy(_) => (S::BAD_REQUEST, "INVALID_POLICY"),
            E::SnapshotWithoutLimits => (S::UNPROCESSABLE_ENTITY, "INVALID_REQUEST"),
            E::OtherArchitecture(_) => (S::SERVICE_UNAVAILABLE, "NO_CAPACITY"),
            E::UnknownPool(_) => (S::BAD_REQUEST, "POOL_NOT_FOUND"),
            E::OtherImage { .. } | E::TooMuchMetadata(_) => (S::BAD_REQUEST, "INVALID_PARAMETER"),
            E::UnknownVolume(_) | E::Runtime(Runtime::BadMount(_)) => {
                (S::BAD_REQUEST, "INVALID_VOLUME")
            }
            E::NoSuchVolume(_) => (S::NOT_FOUND, "VOLUME_NOT_FOUND"),
            E::VolumeInUse(_) => (S::CONFLICT, "VOLUME_IN_USE"),
            E::UnknownRule => (S::NOT_FOUND, "RULE_NOT_FOUND"),
            E::StillDenied(_) => (S::CONFLICT, "STILL_DENIED"),
            E::NoEffect(_) => (S::CONFLICT, "NO_EFFECT"),
            E::Group(GroupError::Invalid { .. }) => (S::BAD_REQUEST, "INVALID_PARAMETER"),
            E::Group(GroupError::NameTaken { .. }) => (S::CONFLICT, "NAME_TAKEN"),
            E::Group(GroupError::Full(_)) => (S::FORBIDDEN, "QUOTA_EXCEEDED"),
            E::Group(GroupError::Forbidden(_)) => (S::FORBIDDEN, "GROUPS_FORBIDDEN"),
            E::Quota(_) => (S::FORBIDDEN, "QUOTA_EXCEEDED"),
            E::Answer(AnswerError::NotHeld(_) | AnswerError::NotLasting(_)) => {
                (S::NOT_FOUND, "APPROVAL_NOT_FOUND")
            }
            E::Answer(AnswerError::OperatorOnly) => (S::FORBIDDEN, "FORBIDDEN"),
            E::Answer(AnswerError::OnlyOnce) => (S::BAD_REQUEST, "INVALID_PARAMETER"),
            E::Answer(AnswerError::TooMany) => (S::FORBIDDEN, "QUOTA_EXCEEDED"),
            E::Vault(VaultError::Absent) => (S::NOT_FOUND, "VAULT_NOT_FOUND"),
            E::Vault(VaultError::Exists | VaultError::Stale { .. }) => {
                (S::CONFLICT, "VAULT_CONFLICT")
            }
            E::Vault(VaultError::Invalid(_)) => (S::BAD_REQUEST, "INVALID_VAULT"),
            E::UnknownPolicy(_) | E::UnusablePolicy(_) | E::Policy(_) | E::Unenforceable(_) => {
                (S::BAD_REQUEST, "INVALID_POLICY")
            }
            E::UnlistedPolicy { .. } => (S::BAD_REQUEST, "INVALID_POLICY"),
            E::MissingPlaceholder { .. } => (S::CONFLICT, "MISSING_PLACEHOLDER"),
            E::Entrypoint(_) => (S::BAD_REQUEST, "INVALID_ENTRYPOINT"),
            E::PreStart(_) => (S::BAD_REQUEST, "PRE_START_FAILED"),
            E::Runtime(Runtime::UnknownImage(_)) => (S::BAD_REQUEST, "IMAGE_NOT_FOUND"),
            E::Runtime(Runtime::ImageDenied(_)) => (S::BAD_REQUEST, "IMAGE_ACCESS_DENIED"),
            E::Runtime(Runtime::BadImage(_)) => (S::BAD_REQUEST, "INVALID_IMAGE"),
            E::Runtime(Runtime::Pull(_)) => (S::BAD_GATEWAY, "IMAGE_PULL_FAILED"),
            E::Runtime(Runtime::Unavailable(_)) => (S::SERVICE_UNAVAILABLE, "RUNTIME_UNAVAILABLE"),
            E::Egress(
                sandgate_egress::Error::SubnetFull(_) | sandgate_egress::Error::PolicyTooLarge(_),
            ) => (S::SERVICE_UNAVAILABLE, "NO_CAPACITY"),
            E::Unresponsive(_)
            | E::Interrupted
            | E::Listen(_)
            | E::OtherRuntime { .. }
            | E::Runtime(_)
            | E::Egress(_)
            | E::Store(_)
            | E::Seal(_)
            | E::Authority(_) => return Self::internal(error),
        };
        Self::new(status, code, chain(&error))
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        tracing::debug!(code = %self.body.code, "refused");
        let again = (self.body.code == UPGRADED).then_some([(http::header::RETRY_AFTER, "0")]);
        (self.status, again, Json(self.body)).into_response()
    }
}
