//! A local sandbox, as the disk quota sees it.

use std::{io, path::PathBuf, sync::Arc};

use async_trait::async_trait;
use rustix::process::Signal;

use super::process::Process;
use crate::{
    disk::{self, usage},
    unblock,
};

pub(super) struct Occupant {
    /// Its layers are only links there, and nothing is mounted there in our namespace.
    pub bundle: PathBuf,
    pub process: Arc<Process>,
}

#[async_trait]
impl disk::Occupant for Occupant {
    async fn usage(&self, most: u64) -> io::Result<u64> {
        let (bundle, pid) = (self.bundle.clone(), self.process.pid.into());
        unblock(move || {
            Ok(usage::of_tree(&bundle, most)?.saturating_add(usage::of_deleted_files(pid)))
        })
        .await
    }

    async fn kill(&self) -> io::Result<()> {
        self.process.signal(Signal::KILL)
    }
}
