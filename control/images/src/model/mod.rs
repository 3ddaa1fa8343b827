//! Image references, digests, manifests and records. Nothing here touches the disk or the network.

pub(crate) mod digest;
mod error;
mod image;
pub(crate) mod manifest;
mod name;
mod settings;

pub use error::Error;
pub use image::{Contents, Image, MAX_LAYERS};
pub use name::Name;
pub use settings::{Caller, Settings};
