//! The errors of this crate: why a role cannot start, what is wrong with a resource, and what an
//! API caller is told.

use std::{error::Error as StdError, fmt::Display};

use http::StatusCode;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the Secret sandgate-keys needs a field \"key\" of at least 32 random bytes")]
    BadKey,
    #[error("cannot make a certificate")]
    Certificate(#[from] rcgen::Error),
    #[error("cannot set up TLS")]
    Tls(#[from] rustls::Error),
    #[error(transparent)]
    Lifecycle(#[from] sandgate_server::Error),
    #[error("cannot {doing}")]
    System { doing: &'static str, source: Box<dyn StdError + Send + Sync> },
}

impl Error {
    /// `doing` completes "cannot ...".
    pub(crate) fn during<E: Into<Box<dyn StdError + Send + Sync>>>(
        doing: &'static str,
    ) -> impl FnOnce(E) -> Self {
        move |source| Self::System { doing, source: source.into() }
    }
}

/// A field of a resource or template that is invalid, not implemented, or could bypass the filter.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{field}: {why}")]
pub struct FieldError {
    pub field: String,
    pub why: String,
}

impl FieldError {
    pub(crate) fn new(field: impl Display, why: impl Display) -> Self {
        Self { field: field.to_string(), why: why.to_string() }
    }

    /// Prefixes the field's path with `parent`.
    pub(crate) fn within(self, parent: &str) -> Self {
        Self { field: format!("{parent}.{}", self.field), ..self }
    }
}

pub(crate) type ApiResult<T> = Result<T, sandgate_server::Error>;

pub(crate) fn api_error(
    status: StatusCode,
    code: &str,
    message: impl ToString,
) -> sandgate_server::Error {
    sandgate_server::Error::Refused { status, code: code.into(), message: message.to_string() }
}

/// A 503: the caller may retry.
pub(crate) fn unavailable(message: impl ToString) -> sandgate_server::Error {
    sandgate_runtime::Error::Unavailable(message.to_string()).into()
}
