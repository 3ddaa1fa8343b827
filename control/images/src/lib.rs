//! The local runtime's store of OCI images and of snapshots. Each layer is verified and unpacked
//! once, as a lower directory for overlayfs. Any number of processes may share a store.

#![forbid(unsafe_code)]

mod archive;
mod attributes;
mod budget;
mod digest;
mod entries;
mod layer;
mod lease;
mod manifest;
mod name;
mod preflight;
mod pull;
mod registry;
mod snapshot;
mod store;
mod tree;
mod turn;
mod unpack;

use std::{io, path::PathBuf, sync::Arc};

pub use lease::Lease;
pub use manifest::architecture;
pub use name::Name;
pub use preflight::Preflight;
pub use pull::{Progress, Silent};
pub use registry::Credentials;
use sandgate_policies::Node;
use serde::{Deserialize, Serialize};
pub use store::Store;
pub use tree::remove_tree;

/// overlayfs stacks 500, and the runtime adds some of its own.
pub const MAX_LAYERS: usize = 490;

#[derive(Debug, Clone)]
pub struct Settings {
    /// Registries, as `host` or `host:port`, that speak plain HTTP. They are trusted too.
    pub insecure_registries: Vec<String>,
    /// Registries that may be at a closed address, or lead to one, whoever names them.
    pub trusted_registries: Vec<String>,
    /// Of one image, unpacked.
    pub max_bytes: u64,
    pub max_files: u64,
    /// Where the store is kept.
    pub dir: PathBuf,
    /// Roots, in PEM, that registries may chain to besides the node's own.
    pub extra_roots: String,
}

/// Who chose an image's name.
#[derive(Debug, Clone)]
pub enum Caller {
    /// On the node's command line, or in its configuration.
    Operator,
    /// Through the API, so the pull must keep away from the addresses that are closed on `node`.
    Api { node: Arc<Node>, is_tenant: bool },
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
    TooLarge(String),
    #[error("{0}")]
    Unreachable(String),
    #[error("cannot use the image store")]
    Store(#[from] io::Error),
}

impl Settings {
    /// The node whose closed addresses a pull of `name` must obey, if it must.
    pub fn guard(&self, name: &Name, caller: &Caller) -> Option<Arc<Node>> {
        let is_listed =
            name.is_at_any(&self.trusted_registries) || name.is_at_any(&self.insecure_registries);
        match caller {
            Caller::Api { node, .. } if !is_listed => Some(node.clone()),
            _ => None,
        }
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            insecure_registries: Vec::new(),
            trusted_registries: Vec::new(),
            max_bytes: 32 << 30,
            max_files: 1_000_000,
            dir: PathBuf::new(),
            extra_roots: String::new(),
        }
    }
}

impl Error {
    fn too_large(what: impl std::fmt::Display, limit_bytes: u64) -> Self {
        Self::TooLarge(format!("{what} is larger than the limit of {} MiB", limit_bytes >> 20))
    }

    /// Says which part of a bad image is to blame.
    fn within(self, part: impl std::fmt::Display) -> Self {
        match self {
            Self::Bad(cause) => Self::Bad(format!("{part}: {cause}")),
            Self::TooLarge(cause) => Self::TooLarge(format!("{part}: {cause}")),
            other => other,
        }
    }
}

async fn unblock<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Error> + Send + 'static,
) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(io::Error::from)?
}
