//! A container, as the disk quota sees it. If we cannot see its writable layer, Docker measures it,
//! by the lengths of files and not by their blocks.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use async_trait::async_trait;
use bollard::{models::ContainerInspectResponse, query_parameters::InspectContainerOptions};

use super::{Daemon, Docker, daemon::optional};
use crate::{
    disk::{FreeSpace, Quota, QuotaTarget, usage},
    kernel::unblock,
};

pub(super) struct ContainerQuotaTarget {
    daemon: Arc<Daemon>,
    container: String,
}

pub(super) fn quota(daemon: &Daemon, bytes: Option<u64>) -> Arc<Quota> {
    let root = Path::new(daemon.info.docker_root_dir.as_deref().unwrap_or("/var/lib/docker"));
    // If we run in a container, this is the part of Docker's directory that is mounted there.
    let volumes = root.join("volumes");
    let free_space = FreeSpace::new(volumes.clone());
    if bytes.is_some() && free_space.is_none() {
        tracing::warn!("sandboxes have no disk quota, since {} cannot be seen", volumes.display());
    }
    Quota::start(bytes, free_space)
}

impl Docker {
    pub(super) fn quota_target(&self, container: &str) -> ContainerQuotaTarget {
        ContainerQuotaTarget { daemon: self.daemon.clone(), container: container.to_owned() }
    }
}

impl ContainerQuotaTarget {
    async fn inspect(&self, size: bool) -> io::Result<ContainerInspectResponse> {
        let options = Some(InspectContainerOptions { size });
        let found = optional(self.daemon.api.inspect_container(&self.container, options).await);
        Ok(found.map_err(io::Error::other)?.ok_or(io::ErrorKind::NotFound)?)
    }
}

#[async_trait]
impl QuotaTarget for ContainerQuotaTarget {
    async fn usage(&self, max_bytes: u64) -> io::Result<u64> {
        let found = self.inspect(false).await?;
        let upper = found.graph_driver.and_then(|mut driver| driver.data.remove("UpperDir"));
        let files = match upper.map(PathBuf::from).filter(|upper| upper.is_dir()) {
            Some(upper) => unblock(move || usage::of_tree(&upper, max_bytes)).await?,
            None => (self.inspect(true).await?.size_rw)
                .and_then(|size| u64::try_from(size).ok())
                .ok_or(io::Error::new(io::ErrorKind::InvalidData, "Docker gives no size"))?,
        };
        let pid = found.state.and_then(|state| state.pid).unwrap_or(0);
        unblock(move || Ok(files.saturating_add(usage::of_deleted_files(pid)))).await
    }

    async fn kill(&self) -> io::Result<()> {
        self.daemon.api.kill_container(&self.container, None).await.map_err(io::Error::other)
    }
}
