//! The share of the node's file system that disks get together.
//!
//! Disks are sparse, so their sizes may add up to more than the node has. The node keeps a reserve,
//! and no disk is left more room than half of what is free beyond it. When that is gone, the
//! disks that hold most get ENOSPC, and the others may use half of the reserve.

use std::{collections::HashMap, io, path::Path, sync::Arc};

use rustix::fs::statvfs;

use super::loop_disk::{LoopDisk, Usage};

/// The reserve is a tenth of the file system, up to this.
const MAX_RESERVE_BYTES: u64 = 4 << 30;
/// A disk that holds less than the reserve divided by this always has room.
const FLOOR_DIVISOR: u64 = 16;
const MIN_ROOM_BYTES: u64 = 1 << 20;

/// The node's file system, in bytes.
#[derive(Clone, Copy)]
struct Space {
    total: u64,
    free: u64,
}

pub(crate) struct Outcome {
    /// What is left beyond the reserve, on the fullest file system.
    pub spare: u64,
    /// Disks that are eating into the node's half of the reserve. A balloon cannot stop them,
    /// because they write to blocks that they hold already, as after `fallocate`.
    pub overrunning: Vec<Arc<LoopDisk>>,
}

/// The largest disk that the file system of `dir` may hold: half of it.
pub(crate) fn largest_disk(dir: &Path) -> io::Result<u64> {
    Ok(Space::at(dir)?.total >> 21 << 20)
}

/// Limits a new disk until the next [`balance`].
pub(crate) fn admit(disk: &LoopDisk) -> io::Result<()> {
    let space = Space::at(&disk.image)?;
    disk.leave_room(disk.usage()?, (space.spare(0) / 2).max(space.floor()))
}

/// Sets the room of each of `disks`.
pub(crate) fn balance(disks: &[Arc<LoopDisk>]) -> Outcome {
    let mut by_file_system = HashMap::<u64, Vec<_>>::new();
    // A disk that cannot be read is being removed.
    for (usage, disk) in disks.iter().filter_map(|it| Some((it.usage().ok()?, it))) {
        by_file_system.entry(usage.node_device).or_default().push((usage, disk));
    }
    let mut outcome = Outcome { spare: u64::MAX, overrunning: Vec::new() };
    for disks in by_file_system.into_values() {
        let Some(space) = disks.iter().find_map(|(_, it)| Space::at(&it.image).ok()) else {
            continue;
        };
        let (spare, rooms) = space.divide(&Vec::from_iter(disks.iter().map(|(usage, _)| *usage)));
        outcome.spare = outcome.spare.min(spare);
        for ((usage, disk), room) in disks.into_iter().zip(rooms) {
            if let Err(error) = disk.leave_room(usage, room) {
                tracing::debug!("cannot adjust {}: {error}", disk.image.display());
            }
            if disk.has_grown(usage) && room == 0 && space.free < space.reserve() / 2 {
                outcome.overrunning.push(disk.clone());
            }
        }
    }
    outcome
}

/// Gives the node back the blocks of deleted files. It waits for each disk's unwritten data.
pub(crate) fn trim(disks: &[Arc<LoopDisk>]) {
    for disk in disks {
        if let Err(error) = disk.usage().and_then(|usage| disk.trim(usage)) {
            tracing::debug!("cannot trim {}: {error}", disk.image.display());
        }
    }
}

impl Space {
    fn at(path: &Path) -> io::Result<Self> {
        let found = statvfs(path)?;
        Ok(Self { total: found.f_blocks * found.f_frsize, free: found.f_bavail * found.f_frsize })
    }

    fn reserve(self) -> u64 {
        (self.total / 10).min(MAX_RESERVE_BYTES)
    }

    fn floor(self) -> u64 {
        (self.reserve() / FLOOR_DIVISOR).max(MIN_ROOM_BYTES)
    }

    /// `promised` is what files take on their disks, and not yet on the node. A last crumb counts as
    /// nothing, since rooms that are halves of it would never use it up.
    fn spare(self, promised: u64) -> u64 {
        let spare = self.free.saturating_sub(promised).saturating_sub(self.reserve());
        if spare < MIN_ROOM_BYTES { 0 } else { spare }
    }

    /// Returns what is spare, and the room of each disk. There is at least one.
    fn divide(self, disks: &[Usage]) -> (u64, Vec<u64>) {
        let count = disks.len() as u64;
        let spare = self.spare(disks.iter().map(|it| it.used.saturating_sub(it.allocated)).sum());
        let heavy = (disks.iter().map(|it| it.used).sum::<u64>() / count).max(self.floor());
        let of_reserve = self.free.saturating_sub(self.reserve() / 2) / count;
        let room = |disk: &Usage| match disk.used < heavy {
            true => (spare / 2).max(of_reserve).max(MIN_ROOM_BYTES),
            false => spare / 2,
        };
        (spare, disks.iter().map(room).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    #[test]
    fn only_the_heaviest_disks_lose_their_room_and_unwritten_blocks_count() {
        let disk = |used, allocated| Usage { used, available: 20 * GIB, allocated, node_device: 0 };
        let space = Space { total: 100 * GIB, free: 24 * GIB };
        let written = [disk(20 * GIB, 20 * GIB), disk(GIB, GIB)];
        assert_eq!(space.divide(&written), (20 * GIB, vec![10 * GIB, 11 * GIB]));
        let promised = [disk(20 * GIB, 0), disk(GIB, GIB)];
        assert_eq!(space.divide(&promised), (0, vec![0, 11 * GIB]));
        let nearly = Space { free: 4 * GIB + 4096, ..space };
        assert_eq!(nearly.divide(&written).0, 0);
        let full = Space { free: 0, ..space };
        assert_eq!(full.divide(&written), (0, vec![0, MIN_ROOM_BYTES]));
    }
}
