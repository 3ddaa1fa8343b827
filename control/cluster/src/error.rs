//! Why a role cannot start, and how failures are told to callers.

use std::error::Error as StdError;

use http::StatusCode;
use sandgate_server::chain;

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

/// Kubernetes's objections, such as a quota's or an admission policy's, are the caller's to read.
pub(crate) fn from_kubernetes(error: kube::Error) -> sandgate_server::Error {
    match error {
        kube::Error::Api(status) if matches!(status.code, 400 | 403 | 413 | 422) => {
            let message = format!("Kubernetes refused: {}", status.message);
            refusal(StatusCode::BAD_REQUEST, "REFUSED_BY_CLUSTER", message)
        }
        error => unavailable(format!("the Kubernetes API does not answer: {}", chain(&error))),
    }
}

pub(crate) fn gone_is_fine<T>(outcome: kube::Result<T>) -> Answer<()> {
    match outcome {
        Err(kube::Error::Api(status)) if status.is_not_found() => Ok(()),
        outcome => outcome.map(drop).map_err(from_kubernetes),
    }
}
