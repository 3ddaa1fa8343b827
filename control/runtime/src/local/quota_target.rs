//! A local sandbox, as the disk quota sees it.

use std::{io, path::PathBuf, sync::Arc};

use async_trait::async_trait;
use rustix::process::Signal;

use super::process::Process;
use crate::{
    disk::{QuotaTarget, usage},
    kernel::unblock,
};

pub(super) struct LocalQuotaTarget {
    /// The bundle holds only symlinks to the layers, and no mounts in our namespace, so all of it
    /// counts.
    pub bundle: PathBuf,
    pub process: Arc<Process>,
}

#[async_trait]
impl QuotaTarget for LocalQuotaTarget {
    async fn usage(&self, max_bytes: u64) -> io::Result<u64> {
        let bundle = self.bundle.clone();
        let pid = self.process.pid.into();
        unblock(move || {
            Ok(usage::of_tree(&bundle, max_bytes)?.saturating_add(usage::of_deleted_files(pid)))
        })
        .await
    }

    async fn kill(&self) -> io::Result<()> {
        self.process.signal(Signal::KILL)
    }
}
