//! Finding an image, and having Docker pull one that is absent.

use bollard::{
    auth::DockerCredentials,
    models::{ImageConfig, ImageInspect},
    query_parameters::CreateImageOptions,
};
use futures_util::StreamExt;
use sandgate_images::{Name, architecture};
use tokio::time::timeout;

use super::{
    Daemon,
    daemon::{complaint, optional, status},
    private::{Access, Private},
    snapshot,
};
use crate::{Credentials, Error, HOST_IMAGE};

const MAX_REFERENCE: usize = 512;

pub(super) struct Image {
    pub id: String,
    pub config: ImageConfig,
}

impl Image {
    pub(super) fn variables(&self) -> impl Iterator<Item = (String, String)> {
        let pairs = self.config.env.iter().flatten().filter_map(|entry| entry.split_once('='));
        pairs.map(|(name, value)| (name.to_owned(), value.to_owned()))
    }

    /// The paths that Docker gives an anonymous volume.
    pub(super) fn volumes(&self) -> impl Iterator<Item = &str> {
        self.config.volumes.iter().flatten().map(String::as_str)
    }

    pub(super) fn working_dir(&self) -> &str {
        self.config.working_dir.as_deref().filter(|dir| !dir.is_empty()).unwrap_or("/")
    }
}

impl From<ImageInspect> for Image {
    fn from(found: ImageInspect) -> Self {
        Self { id: found.id.unwrap_or_default(), config: found.config.unwrap_or_default() }
    }
}

/// What was pulled with a caller's credentials is only for those whom its registry admits.
pub(super) async fn obtain(
    daemon: &Daemon,
    private: &Private,
    reference: &str,
    credentials: Option<&Credentials>,
) -> Result<Image, Error> {
    if reference == HOST_IMAGE {
        return Err(Error::UnknownImage(format!(
            "the built-in image {HOST_IMAGE:?} exists only on the local runtime, and this server \
             uses Docker; name an image, such as python:3.13"
        )));
    }
    if !is_plausible(reference) {
        return Err(Error::UnknownImage(format!("{reference:?} is not an image reference")));
    }
    let name: Name = reference.parse()?;
    let mut found = inspect(daemon, reference).await?;
    let access = found.as_ref().map_or(Ok(Access::Guarded), |found| private.access(&name, found));
    let access = access.map_err(Error::during("look up who may use the image"))?;
    if access == Access::Guarded {
        let _arrival = credentials.map(|_| private.expect(&name));
        pull(daemon, reference, credentials).await?;
        found = inspect(daemon, reference).await?;
        match (&found, credentials) {
            (Some(found), Some(_)) => {
                private.mark(&name, found).map_err(Error::during("note who may use the image"))?;
            }
            (Some(found), None) => private.unmark(&name, found),
            (None, _) => {}
        }
    }
    // A snapshot holds someone's files, and is to be had only by its id, which the server checks.
    let found = found.filter(|found| access != Access::Hidden && !snapshot::is_one(found));
    let found =
        found.ok_or_else(|| Error::UnknownImage(format!("there is no image {reference}")))?;

    let platform = [&found.os, &found.architecture].map(|part| part.as_deref().unwrap_or_default());
    if !["", "linux"].contains(&platform[0]) || !["", architecture()].contains(&platform[1]) {
        return Err(Error::BadImage(format!(
            "{reference} is for {}, and this node is linux/{}",
            platform.join("/"),
            architecture()
        )));
    }
    Ok(found.into())
}

async fn inspect(daemon: &Daemon, reference: &str) -> Result<Option<ImageInspect>, Error> {
    optional(daemon.api.inspect_image(reference).await).map_err(|error| match status(&error) {
        Some(400) => Error::UnknownImage(format!(
            "{reference:?} is not an image reference: {}",
            complaint(&error).unwrap_or_default()
        )),
        _ => daemon.failed("inspect the image")(error),
    })
}

async fn pull(
    daemon: &Daemon,
    reference: &str,
    credentials: Option<&Credentials>,
) -> Result<(), Error> {
    // With no tag, Docker would pull every one.
    let is_tagged = reference.rsplit('/').next().is_some_and(|name| name.contains(':'));
    let options = CreateImageOptions {
        from_image: Some(reference.to_owned()),
        tag: (!is_tagged).then(|| "latest".into()),
        ..Default::default()
    };
    let login = credentials.map(|credentials| DockerCredentials {
        username: Some(credentials.username.clone()),
        password: Some(credentials.password.as_str().to_owned()),
        ..Default::default()
    });
    let refused = |error| match complaint(&error) {
        Some(text) => classify(reference, text, credentials.is_some()),
        None => daemon.failed("pull the image")(error),
    };
    if reference.contains('@') {
        // Docker answers a pull by digest from its cache, whatever the credentials.
        daemon.api.inspect_registry_image(reference, login.clone()).await.map_err(refused)?;
    }
    let mut progress = daemon.api.create_image(Some(options), None, login);
    let stalled = |_| Error::Pull(format!("cannot pull {reference}: the download has stalled"));
    while let Some(step) = timeout(daemon.api.timeout(), progress.next()).await.map_err(stalled)? {
        step.map_err(refused)?;
    }
    Ok(())
}

/// Docker passes on a registry's answer only as prose.
fn classify(reference: &str, complaint: &str, with_credentials: bool) -> Error {
    let prose = complaint.to_lowercase();
    // Each phrase has a space, so none can come from the image's name.
    let says = |phrases: &[&str]| phrases.iter().any(|phrase| prose.contains(phrase));
    let message = format!("cannot pull {reference}: {complaint}");
    if says(&["repository does not exist"]) && !with_credentials {
        Error::UnknownImage(message)
    } else if says(&[
        "unauthorized: ",
        "denied: ",
        "access denied",
        "no basic auth credentials",
        "401 unauthorized",
        "403 forbidden",
    ]) {
        Error::ImageDenied(message)
    } else if says(&[
        "no matching manifest",
        "no match for platform",
        "cannot be used on this platform",
        "verification failed",
        "unexpected commit digest",
        "failed to register layer",
        "failed to extract layer",
        "layers from manifest don't match",
        "unsupported media type",
    ]) && !says(&["no space left"])
    {
        Error::BadImage(message)
    } else if says(&["not found", "manifest unknown", "name unknown", "invalid reference"]) {
        Error::UnknownImage(message)
    } else {
        Error::Pull(message)
    }
}

/// The reference becomes a part of a URL's path, where it must not name another route. The rest of
/// its grammar is left to Docker.
fn is_plausible(reference: &str) -> bool {
    let allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-:/@".contains(&byte);
    reference.len() <= MAX_REFERENCE
        && reference.bytes().all(allowed)
        && reference.split('/').all(|part| part.starts_with(|c: char| c.is_ascii_alphanumeric()))
}
