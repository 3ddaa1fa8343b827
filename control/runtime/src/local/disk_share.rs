//! Keeps the disks of sandboxes and volumes within their share of the node.

use std::{
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use super::{Sandboxes, volumes::Volumes};
use crate::{
    disk::{LoopDisk, share},
    model::Cause,
};

const INTERVAL: Duration = Duration::from_secs(1);
const LEAST_INTERVAL: Duration = Duration::from_millis(50);
/// About as fast as sandboxes can fill the page cache. The next round comes before that spends
/// what is spare.
const FASTEST_BYTES_PER_SECOND: f64 = 4e9;

/// Ends when the runtime that owns `dir` is dropped. Each round holds `turn`.
pub(super) async fn run(
    dir: PathBuf,
    sandboxes: Weak<Sandboxes>,
    volumes: Arc<Volumes>,
    turn: Arc<tokio::sync::Mutex<()>>,
) {
    let mut was_spent = false;
    let (mut pause, mut trimmed) = (INTERVAL, Instant::now());
    loop {
        tokio::time::sleep(pause).await;
        let _turn = turn.lock().await;
        let Some(sandboxes) = sandboxes.upgrade() else { return };
        let disks = all_disks(&sandboxes, &volumes);
        if disks.is_empty() {
            continue;
        }
        let trims = trimmed.elapsed() >= INTERVAL;
        let dir = dir.clone();
        let balanced = tokio::task::spawn_blocking(move || {
            let outcome = share::balance(&disks);
            if !outcome.overrunning.is_empty() {
                kill_writers(&dir, &sandboxes, &outcome.overrunning);
            }
            if trims {
                share::trim(&disks);
            }
            outcome.spare
        });
        let spare = balanced.await.unwrap_or(u64::MAX);
        if trims {
            trimmed = Instant::now();
        }
        let to_spend = Duration::from_secs_f64(spare as f64 / FASTEST_BYTES_PER_SECOND);
        pause = to_spend.clamp(LEAST_INTERVAL, INTERVAL);
        let is_spent = spare == 0;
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
