//! Keeps the disks of sandboxes and volumes within their share of the node.

use std::{
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Arc, Weak},
    time::Duration,
};

use super::{Sandboxes, volumes::Volumes};
use crate::{
    disk::{LoopDisk, share},
    model::Cause,
};

const INTERVAL: Duration = Duration::from_secs(1);

/// Ends when the runtime that owns `dir` is dropped. Each round holds `turn`.
pub(super) async fn run(
    dir: PathBuf,
    sandboxes: Weak<Sandboxes>,
    volumes: Arc<Volumes>,
    turn: Arc<tokio::sync::Mutex<()>>,
) {
    let mut was_spent = false;
    loop {
        tokio::time::sleep(INTERVAL).await;
        let _turn = turn.lock().await;
        let Some(sandboxes) = sandboxes.upgrade() else { return };
        let disks = all_disks(&sandboxes, &volumes);
        if disks.is_empty() {
            continue;
        }
        let dir = dir.clone();
        let balanced = tokio::task::spawn_blocking(move || {
            let outcome = share::balance(disks);
            if !outcome.overrunning.is_empty() {
                kill_writers(&dir, &sandboxes, &outcome.overrunning);
            }
            outcome.is_spent
        });
        let is_spent = balanced.await.unwrap_or_default();
        if is_spent && !was_spent {
            tracing::warn!(
                share = "disk",
                "the node's disk is nearly full: the largest sandboxes and volumes get ENOSPC"
            );
        }
        was_spent = is_spent;
    }
}

pub(super) fn all_disks(sandboxes: &Sandboxes, volumes: &Volumes) -> Vec<Arc<LoopDisk>> {
    let mut disks = volumes.disks();
    disks.extend(sandboxes.lock().values().filter_map(|sandbox| sandbox.disk.clone()));
    disks
}

/// Kills each sandbox that can write to one of `disks`. Which of a volume's users filled it cannot
/// be told.
fn kill_writers(dir: &Path, sandboxes: &Sandboxes, disks: &[Arc<LoopDisk>]) {
    let device_of = |path: PathBuf| Some(path.metadata().ok()?.dev());
    let devices = Vec::from_iter(disks.iter().filter_map(|disk| device_of(disk.path())));
    let started: Vec<_> = (sandboxes.lock().iter())
        .filter_map(|(id, sandbox)| Some((id.clone(), sandbox.started(dir, id)?)))
        .collect();
    for (id, (bundle, process)) in started {
        let mut writable = bundle.writable_sources().unwrap_or_default();
        writable.push(bundle.files());
        if writable.into_iter().filter_map(device_of).any(|device| devices.contains(&device)) {
            tracing::warn!(
                sandbox = id,
                share = "disk",
                "killing it: its files or a volume of its are filling the node's disk"
            );
            if let Err(error) = process.kill_for(Cause::DiskQuota) {
                tracing::error!(sandbox = id, "cannot kill it: {error}");
            }
        }
    }
}
