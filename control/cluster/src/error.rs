//! Why a role cannot start, and how failures are told to callers.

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

/// A field that we do not implement, or that could defeat the gate.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{field}: {why}")]
pub(crate) struct FieldError {
    pub field: String,
    pub why: String,
}

impl FieldError {
    pub(crate) fn new(field: impl Display, why: impl Display) -> Self {
        Self { field: field.to_string(), why: why.to_string() }
    }

    /// Names the field from further out.
    pub(crate) fn within(self, parent: &str) -> Self {
        Self { field: format!("{parent}.{}", self.field), ..self }
    }
}

pub(crate) type Answer<T> = Result<T, sandgate_server::Error>;

pub(crate) fn refusal(
    status: StatusCode,
    code: &str,
    message: impl ToString,
) -> sandgate_server::Error {
    sandgate_server::Error::Refused { status, code: code.into(), message: message.to_string() }
}

/// Trying again may help.
pub(crate) fn unavailable(message: impl ToString) -> sandgate_server::Error {
    sandgate_runtime::Error::Unavailable(message.to_string()).into()
}
