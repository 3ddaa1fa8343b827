//! The `{code, message}` error reply, and the status that each I/O error gets.

use std::fmt::{self, Display};
use std::io::{self, ErrorKind};

use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use nix::libc;
use serde::Serialize;

#[derive(Debug, Serialize)]
pub(crate) struct ApiError {
    #[serde(skip)]
    status: StatusCode,
    code: &'static str,
    message: String,
}

impl ApiError {
    pub(crate) fn new(status: StatusCode, code: &'static str, message: impl Into<String>) -> Self {
        Self { status, code, message: message.into() }
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "INVALID_REQUEST", message)
    }

    pub(crate) fn not_found(message: impl Into<String>) -> Self {
        Self::new(StatusCode::NOT_FOUND, "NOT_FOUND", message)
    }

    pub(crate) fn runtime(message: impl Into<String>) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, "RUNTIME_ERROR", message)
    }

    pub(crate) fn not_implemented(feature: &str) -> Self {
        let message = format!("Sandgate does not implement {feature}");
        Self::new(StatusCode::NOT_IMPLEMENTED, "NOT_IMPLEMENTED", message)
    }

    /// Why a program did not start.
    pub(crate) fn spawn(action: &str, cause: &io::Error) -> Self {
        match cause.kind() {
            ErrorKind::NotFound => Self::invalid(format!("cannot {action}: {cause}")),
            ErrorKind::WouldBlock => Self::io(format_args!("{action} at the process limit"), cause),
            _ => Self::io(action, cause),
        }
    }

    pub(crate) fn io(action: impl Display, cause: &io::Error) -> Self {
        let (status, code) = match (cause.kind(), cause.raw_os_error()) {
            (ErrorKind::NotFound, _) => (StatusCode::NOT_FOUND, "FILE_NOT_FOUND"),
            (ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem, _) => {
                (StatusCode::FORBIDDEN, "PERMISSION_DENIED")
            }
            (
                ErrorKind::AlreadyExists
                | ErrorKind::ArgumentListTooLong
                | ErrorKind::DirectoryNotEmpty
                | ErrorKind::InvalidFilename
                | ErrorKind::InvalidInput
                | ErrorKind::IsADirectory
                | ErrorKind::NotADirectory
                | ErrorKind::ResourceBusy,
                _,
            )
            | (_, Some(libc::ELOOP | libc::ENOEXEC)) => {
                (StatusCode::BAD_REQUEST, "INVALID_REQUEST")
            }
            (ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge, _) => {
                (StatusCode::INSUFFICIENT_STORAGE, "STORAGE_FULL")
            }
            (ErrorKind::WouldBlock | ErrorKind::OutOfMemory, _)
            | (_, Some(libc::EMFILE | libc::ENFILE)) => {
                (StatusCode::SERVICE_UNAVAILABLE, "RESOURCE_EXHAUSTED")
            }
            _ => (StatusCode::INTERNAL_SERVER_ERROR, "RUNTIME_ERROR"),
        };
        Self::new(status, code, format!("cannot {action}: {cause}"))
    }
}

impl Display for ApiError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        (self.status, axum::Json(self)).into_response()
    }
}

pub(crate) trait Context<T> {
    /// Reports a failure as "cannot `action`: cause".
    fn cannot(self, action: impl Display) -> Result<T, ApiError>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn cannot(self, action: impl Display) -> Result<T, ApiError> {
        self.map_err(|cause| ApiError::io(action, &cause.into()))
    }
}
