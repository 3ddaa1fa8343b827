//! A container, as the disk quota sees it. Docker does the counting, since only it knows where its
//! storage driver keeps the files, and those may be out of our sight.

use std::{io, path::Path, sync::Arc};

use async_trait::async_trait;
use bollard::query_parameters::InspectContainerOptions;

use super::{Daemon, Docker, daemon::optional};
use crate::{
    disk::{self, Gauge, Quota, usage},
    unblock,
};

pub(super) struct Occupant {
    daemon: Arc<Daemon>,
    container: String,
}

pub(super) fn quota(daemon: &Daemon, bytes: Option<u64>) -> Arc<Quota> {
    let root = Path::new(daemon.info.docker_root_dir.as_deref().unwrap_or("/var/lib/docker"));
    // If we run in a container, this is the part of Docker's directory that is mounted there.
    let volumes = root.join("volumes");
    let gauge = Gauge::new(volumes.clone());
    if bytes.is_some() && gauge.is_none() {
        tracing::warn!("sandboxes have no disk quota, since {} cannot be seen", volumes.display());
    }
    Quota::start(bytes, gauge)
}

impl Docker {
    pub(super) fn occupant(&self, container: &str) -> Occupant {
        Occupant { daemon: self.daemon.clone(), container: container.to_owned() }
    }
}

#[async_trait]
impl disk::Occupant for Occupant {
    async fn usage(&self, _: u64) -> io::Result<u64> {
        let options = Some(InspectContainerOptions { size: true });
        let found = optional(self.daemon.api.inspect_container(&self.container, options).await);
        let found = found.map_err(io::Error::other)?.ok_or(io::ErrorKind::NotFound)?;
        let files = found.size_rw.and_then(|size| u64::try_from(size).ok());
        let files = files.ok_or_else(|| io::Error::other("Docker gives no size"))?;
        let pid = found.state.and_then(|state| state.pid).unwrap_or(0);
        unblock(move || Ok(files.saturating_add(usage::of_deleted_files(pid)))).await
    }

    async fn kill(&self) -> io::Result<()> {
        self.daemon.api.kill_container(&self.container, None).await.map_err(io::Error::other)
    }
}
