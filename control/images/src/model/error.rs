//! Why an image could not be pulled, loaded or stored.

use std::io;

/// Each string is a complete message.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Unknown(String),
    #[error("{0}")]
    Denied(String),
    /// Corrupt, hostile or for another platform.
    #[error("{0}")]
    Bad(String),
    #[error("{0}")]
    TooLarge(String),
    #[error("{0}")]
    Unreachable(String),
    #[error("cannot use the image store")]
    Store(#[from] io::Error),
}

impl Error {
    pub(crate) fn too_large(what: impl std::fmt::Display, limit_bytes: u64) -> Self {
        Self::TooLarge(format!("{what} is larger than the limit of {} MiB", limit_bytes >> 20))
    }

    /// Says which part of a bad image is to blame.
    pub(crate) fn within(self, part: impl std::fmt::Display) -> Self {
        match self {
            Self::Bad(cause) => Self::Bad(format!("{part}: {cause}")),
            Self::TooLarge(cause) => Self::TooLarge(format!("{part}: {cause}")),
            other => other,
        }
    }
}
