//! Finding a sandbox's image or snapshot in the store.

use std::io;

use sandgate_images::{self as images, Image, Lease, Store};

use super::host_image;
use crate::model::{Error, HOST_IMAGE, Source};

pub(super) async fn fetch(store: &Store, source: &Source) -> Result<(Image, Option<Lease>), Error> {
    let (image, lease) = match source {
        Source::Image { reference, .. } if reference == HOST_IMAGE => {
            return Ok((host_image::record(), None));
        }
        Source::Image { reference, credentials, caller } => {
            store.get(&reference.parse()?, credentials.as_ref().map(Into::into), caller).await?
        }
        Source::Snapshot(name) => {
            let store = store.clone();
            let name = name.clone();
            with_store(move || store.snapshot(&name)).await?
        }
    };
    Ok((image, Some(lease)))
}

pub(super) async fn with_store<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, images::Error> + Send + 'static,
) -> Result<T, Error> {
    let outcome = tokio::task::spawn_blocking(work).await;
    Ok(outcome.map_err(|cause| images::Error::Store(io::Error::from(cause)))??)
}

/// Logs a failed garbage collection, which costs only disk space.
pub(super) fn tidy(outcome: Result<(), images::Error>) {
    if let Err(images::Error::Store(cause)) = outcome {
        tracing::warn!("cannot remove unused layers: {cause}");
    }
}

impl From<images::Error> for Error {
    fn from(error: images::Error) -> Self {
        match error {
            images::Error::Unknown(text) => Self::UnknownImage(text),
            images::Error::Denied(text) => Self::ImageDenied(text),
            images::Error::Bad(text) | images::Error::TooLarge(text) => Self::BadImage(text),
            images::Error::Unreachable(text) => Self::Pull(text),
            images::Error::Store(cause) => Self::during("use the image store")(cause),
        }
    }
}
