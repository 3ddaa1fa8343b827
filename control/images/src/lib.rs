//! The local runtime's store of OCI images.

use std::path::PathBuf;

use serde::Deserialize;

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
