//! Snapshots, as images that Docker commits. Its commit leaves out every mount.

use std::{
    collections::{HashMap, HashSet},
    fs::File,
    sync::Arc,
    time::Duration,
};

use bollard::{
    models::{ContainerConfig, ImageInspect},
    query_parameters::{CommitContainerOptions, ListImagesOptions, RemoveImageOptions},
};
use tokio::sync::RwLock;

use super::{
    Daemon, OWNER_LABEL,
    container::{ROLE_LABEL, SANDBOX_LABEL, map},
    daemon::optional,
    image::Image,
};
use crate::model::{Error, blocking};

const REPOSITORY: &str = "sandgate-snapshot";
/// The label on a snapshot. Its value is the state directory's identity.
const SNAPSHOT_LABEL: &str = "sandgate.snapshot";
/// Docker answers only when it has copied every changed file.
const COMMIT_TIMEOUT: Duration = Duration::from_secs(3600);

pub(super) struct Snapshots {
    daemon: Arc<Daemon>,
    owner: String,
    /// An image has no tag until its commit ends, and must not be collected meanwhile.
    commits: RwLock<()>,
}

impl Snapshots {
    pub(super) fn new(daemon: Arc<Daemon>, owner: &str) -> Self {
        Self { daemon, owner: owner.to_owned(), commits: RwLock::default() }
    }

    pub(super) async fn image(&self, snapshot: &str) -> Result<Image, Error> {
        let found = optional(self.daemon.api.inspect_image(&self.reference(snapshot)).await);
        let found = found.map_err(self.daemon.failed("find the snapshot"))?;
        found.map(Image::from).ok_or_else(|| {
            Error::UnknownImage(format!("the image of snapshot {snapshot} is no longer in Docker"))
        })
    }

    pub(super) async fn missing(&self, mut snapshots: Vec<String>) -> Result<Vec<String>, Error> {
        let pattern = match &snapshots[..] {
            [] => return Ok(snapshots),
            [only] => self.reference(only),
            _ => self.reference("*"),
        };
        let filters = Some(HashMap::from([("reference".to_owned(), vec![pattern])]));
        let options = ListImagesOptions { filters, ..Default::default() };
        let images = self.daemon.api.list_images(Some(options)).await;
        let images = images.map_err(self.daemon.failed("list the snapshots"))?;
        let present: HashSet<_> = images.into_iter().flat_map(|image| image.repo_tags).collect();
        snapshots.retain(|snapshot| !present.contains(&self.reference(snapshot)));
        Ok(snapshots)
    }

    /// Fails if gVisor keeps the container's changes in a file of its own, as it does by default
    /// since 2023. A commit would then succeed without them.
    pub(super) async fn check_changes_show(&self, container: &str) -> Result<(), Error> {
        let changes = self.daemon.api.container_changes(container).await;
        let changes = changes.map_err(self.daemon.failed("list the sandbox's changes"))?;
        if changes.iter().flatten().any(|change| change.path.starts_with("/.gvisor.")) {
            return Err(Error::Unavailable(
                "gVisor hides this sandbox's changes from Docker, so a snapshot would miss them. \
                 Add --overlay2=none to the runtimeArgs of runsc in daemon.json"
                    .into(),
            ));
        }
        Ok(())
    }

    pub(super) async fn take(&self, container: &str, snapshot: &str) -> Result<(), Error> {
        let options = CommitContainerOptions {
            container: Some(container.to_owned()),
            repo: Some(REPOSITORY.into()),
            tag: Some(self.tag(snapshot)),
            pause: false,
            ..Default::default()
        };
        // Docker fills in from the container whatever is absent here, so labels can only be blanked.
        let config = ContainerConfig {
            labels: Some(map([
                (OWNER_LABEL, ""),
                (SANDBOX_LABEL, ""),
                (ROLE_LABEL, ""),
                (SNAPSHOT_LABEL, &self.owner),
            ])),
            entrypoint: Some(Vec::new()),
            ..Default::default()
        };
        let committed = {
            let _committing = self.commits.read().await;
            self.daemon
                .api
                .clone()
                .with_timeout(COMMIT_TIMEOUT)
                .commit_container(options, config)
                .await
        };
        self.collect().await;
        committed.map_err(self.daemon.failed("take the snapshot"))?;

        // Docker does not flush a new layer. Sync everything if we cannot see its directory.
        let data = self.daemon.info.docker_root_dir.clone().unwrap_or_default();
        blocking(move || match File::open(format!("{data}/image")) {
            Ok(dir) => rustix::fs::syncfs(dir).map_err(Error::during("flush the snapshot")),
            Err(_) => {
                rustix::fs::sync();
                Ok(())
            }
        })
        .await
    }

    /// An image that is in use only loses its tag, and is collected after its last user.
    pub(super) async fn remove(&self, snapshot: &str) -> Result<(), Error> {
        let removed = self.remove_image(&self.reference(snapshot), true).await;
        optional(removed).map_err(self.daemon.failed("remove the snapshot"))?;
        self.collect().await;
        Ok(())
    }

    /// Removes our images that have no tag, no child and no container. What it misses, because a
    /// commit is under way or Docker is away, the next call gets.
    pub(super) async fn collect(&self) {
        let Ok(_alone) = self.commits.try_write() else { return };
        let filters = [
            ("dangling", "true".to_owned()),
            ("label", format!("{SNAPSHOT_LABEL}={}", self.owner)),
        ];
        let filters =
            Some(HashMap::from(filters.map(|(key, value)| (key.to_owned(), vec![value]))));
        let options = ListImagesOptions { filters, ..Default::default() };
        // Removing an image may free its parent.
        while let Ok(images) = self.daemon.api.list_images(Some(options.clone())).await {
            let mut removed = false;
            // Keep an image that has been pushed to a registry, because someone now uses it as
            // their own.
            for image in images.iter().filter(|image| {
                image
                    .repo_digests
                    .iter()
                    .all(|it| it.starts_with('<') || it.starts_with(REPOSITORY))
            }) {
                removed |= self.remove_image(&image.id, false).await.is_ok();
            }
            if !removed {
                return;
            }
        }
    }

    async fn remove_image(&self, name: &str, force: bool) -> Result<(), bollard::errors::Error> {
        // Pruning would go on to untagged parents, which need not be ours.
        let options = RemoveImageOptions { force, noprune: true, ..Default::default() };
        self.daemon.api.remove_image(name, Some(options), None).await.map(drop)
    }

    fn tag(&self, snapshot: &str) -> String {
        format!("{}-{snapshot}", self.owner)
    }

    fn reference(&self, snapshot: &str) -> String {
        format!("{REPOSITORY}:{}", self.tag(snapshot))
    }
}

/// A container has its image's labels.
pub(super) fn is_marked(labels: Option<&HashMap<String, String>>) -> bool {
    labels.is_some_and(|labels| labels.contains_key(SNAPSHOT_LABEL))
}

/// Whether the image is a snapshot of any Sandgate, and the operator has given it no other name.
pub(super) fn is_snapshot(image: &ImageInspect) -> bool {
    let mut names = image.repo_tags.iter().chain(&image.repo_digests).flatten();
    is_marked(image.config.as_ref().and_then(|config| config.labels.as_ref()))
        && names.all(|name| name.split([':', '@']).next() == Some(REPOSITORY))
}
