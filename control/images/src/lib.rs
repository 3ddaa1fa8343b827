//! The local runtime's store of OCI images and of snapshots. Each layer is verified and unpacked
//! once, as a lower directory for overlayfs. Any number of processes may share a store.

#![forbid(unsafe_code)]

mod archive;
mod attributes;
mod digest;
mod entries;
mod layer;
mod lease;
mod manifest;
mod pull;
mod registry;
mod snapshot;
mod store;
mod tree;
mod turn;
mod unpack;

use std::{io, path::PathBuf};

pub use lease::Lease;
pub use manifest::architecture;
pub use pull::{Progress, Silent};
pub use registry::{Credentials, Name};
use serde::{Deserialize, Serialize};
pub use store::Store;
pub use tree::remove_tree;

/// overlayfs stacks 500, and the runtime adds some of its own.
pub const MAX_LAYERS: usize = 490;

/// The `[images]` table.
#[derive(Debug, Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Registries, as `host` or `host:port`, that speak plain HTTP. Loopback needs no entry.
    pub insecure_registries: Vec<String>,
    /// Where the store is kept.
    #[serde(skip)]
    pub dir: PathBuf,
    /// Roots, in PEM, that registries may chain to besides the node's own.
    #[serde(skip)]
    pub extra_roots: String,
}

/// The stored record of an image or a snapshot.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Image {
    pub name: String,
    /// The digest of its configuration, as Docker has it.
    pub id: String,
    pub contents: Contents,
    /// Of all its layers, unpacked.
    pub bytes: u64,
    /// It was pulled with one caller's credentials, so the registry is asked about every use.
    pub private: bool,
}

/// All that a sandbox gets from an image.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Contents {
    /// The topmost first.
    pub layers: Vec<String>,
    /// Whether the node's own files lie beneath the layers.
    pub on_host: bool,
    pub env: Vec<String>,
    pub user: String,
    pub working_dir: String,
}

/// The texts are whole messages.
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
    Unreachable(String),
    #[error("cannot use the image store")]
    Store(#[from] io::Error),
}

impl Error {
    /// Says which part of a bad image is to blame.
    fn within(self, part: impl std::fmt::Display) -> Self {
        match self {
            Self::Bad(cause) => Self::Bad(format!("{part}: {cause}")),
            other => other,
        }
    }
}

async fn unblock<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(io::Error::from)?
}
