//! A file system of a fixed size, in a sparse file. The kernel answers a write past that size with
//! ENOSPC, however the blocks or the inodes are held.

use std::{
    fs::{self, File},
    io,
    os::{
        fd::AsRawFd,
        unix::fs::{MetadataExt, OpenOptionsExt, symlink},
    },
    path::{Path, PathBuf},
    thread,
    time::Duration,
};

use nix::{errno::Errno, libc};
use parking_lot::Mutex;
use rustix::{
    fs::{FallocateFlags, fallocate, statvfs},
    mount::MountAttrFlags,
};

use super::format::{self, Durability};
use crate::kernel::{loop_device::LoopDevice, mount::DetachedMount};

const FITRIM: libc::Ioctl = 0xC018_5879_u32 as libc::Ioctl;
/// Freed blocks go back to the node once there are this many bytes of them.
const TRIM_AFTER_BYTES: u64 = 16 << 20;
/// A device that is being detached still holds its file's lock.
const DETACH_POLL: Duration = Duration::from_millis(20);
const MAX_DETACH_POLLS: usize = 500;

/// It is in no mount table, and is unmounted when this and every [`Self::mount`] have gone.
pub(crate) struct LoopDisk {
    pub(super) image: PathBuf,
    device: PathBuf,
    durability: Durability,
    root: DetachedMount,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// A file with no name, whose blocks are reserved and never written. So it takes room from the
    /// disk and none from the node.
    balloon: Option<File>,
    balloon_bytes: u64,
    /// What the image took beyond its files after the last trim, such as its inode tables.
    overhead: u64,
    allocated: u64,
}

/// In bytes.
#[derive(Clone, Copy)]
pub(crate) struct Usage {
    /// What the files on the disk take.
    pub used: u64,
    /// What more they could take with no balloon.
    pub(super) available: u64,
    /// What the image takes on the node.
    pub(super) allocated: u64,
    /// The file system that the image is on.
    pub(super) node_device: u64,
}

impl LoopDisk {
    /// Creates `image`, with room for `bytes` of files.
    pub(crate) fn create(image: &Path, bytes: u64, durability: Durability) -> io::Result<Self> {
        format::format(image, bytes, durability)?;
        Self::open(image, durability)
    }

    /// A faster [`Self::create`] of a volatile disk, for a size that many have.
    pub(crate) fn create_from_blank(image: &Path, bytes: u64) -> io::Result<Self> {
        format::copy_blank(image, bytes)?;
        Self::open(image, Durability::Volatile)
    }

    /// If a sandbox of an earlier process has the disk mounted, this shares that file system.
    pub(crate) fn open(image: &Path, durability: Durability) -> io::Result<Self> {
        let device = device_for(image)?;
        let root = mount(&device.path, durability)?;
        // Or a disk that an earlier process filled would seem to have just grown.
        let allocated = image.metadata()?.blocks() * 512;
        let state = Mutex::new(State { allocated, ..State::default() });
        Ok(Self { image: image.to_owned(), device: device.path, durability, root, state })
    }

    /// Removes the files of a disk. Its blocks are freed when its last mount goes.
    pub(crate) fn remove(image: &Path) -> io::Result<()> {
        remove_if_present(&device_link(image))?;
        remove_if_present(image)
    }

    /// A path to the disk's root, valid while `self` lives.
    pub(crate) fn path(&self) -> PathBuf {
        self.root.path()
    }

    pub(crate) fn mount(&self) -> io::Result<DetachedMount> {
        mount(&self.device, self.durability)
    }

    pub(crate) fn usage(&self) -> io::Result<Usage> {
        let state = self.state.lock();
        let image = self.image.metadata()?;
        let found = statvfs(self.path())?;
        let taken = (found.f_blocks - found.f_bfree) * found.f_frsize;
        Ok(Usage {
            used: taken.saturating_sub(state.balloon_bytes),
            available: found.f_bavail * found.f_frsize + state.balloon_bytes,
            allocated: image.blocks() * 512,
            node_device: image.dev(),
        })
    }

    /// Whether the image takes more of the node than at the last call.
    pub(super) fn has_grown(&self, usage: Usage) -> bool {
        std::mem::replace(&mut self.state.lock().allocated, usage.allocated) < usage.allocated
    }

    /// Lets the files grow by at most `room` more bytes, until the next call.
    pub(super) fn leave_room(&self, usage: Usage, room: u64) -> io::Result<()> {
        let wanted = usage.available.saturating_sub(room);
        let mut state = self.state.lock();
        if wanted == 0 {
            drop(state);
            self.deflate();
            return Ok(());
        }
        if wanted.abs_diff(state.balloon_bytes) <= room / 8 {
            return Ok(());
        }
        let balloon = match state.balloon.take() {
            Some(balloon) => balloon,
            None => {
                (File::options().write(true).custom_flags(libc::O_TMPFILE)).open(self.path())?
            }
        };
        balloon.set_len(wanted)?;
        let inflated = fallocate(&balloon, FallocateFlags::empty(), 0, wanted);
        state.balloon_bytes = balloon.metadata()?.blocks() * 512;
        state.balloon = Some(balloon);
        match inflated {
            // The files have taken the rest meanwhile.
            Err(rustix::io::Errno::NOSPC) => Ok(()),
            inflated => Ok(inflated?),
        }
    }

    /// Undoes [`Self::leave_room`].
    pub(crate) fn deflate(&self) {
        let mut state = self.state.lock();
        (state.balloon, state.balloon_bytes) = (None, 0);
    }

    /// Gives the blocks of deleted files back to the node, if there are enough of them.
    pub(super) fn trim(&self, usage: Usage) -> io::Result<()> {
        if usage.allocated < usage.used + self.state.lock().overhead + TRIM_AFTER_BYTES {
            return Ok(());
        }
        let root = File::open(self.path())?;
        if self.durability == Durability::Journaled {
            // A block is not free until its transaction is committed.
            rustix::fs::syncfs(&root)?;
        }
        // The kernel's `struct fstrim_range`: start, length, and the shortest run to trim.
        let mut range = [0, u64::MAX, 0];
        #[allow(unsafe_code)]
        // SAFETY: the kernel reads and writes three `u64`.
        let trimmed =
            Errno::result(unsafe { libc::ioctl(root.as_raw_fd(), FITRIM, &raw mut range) });
        let after = self.usage()?;
        self.state.lock().overhead = after.allocated.saturating_sub(after.used);
        Ok(trimmed.map(drop)?)
    }
}

/// Two devices on one image would corrupt it. So a device holds a lock on its image, and a symlink
/// beside the image names the device.
fn device_for(image: &Path) -> io::Result<LoopDevice> {
    let file = File::options().read(true).write(true).open(image)?;
    let link = device_link(image);
    for _ in 0..MAX_DETACH_POLLS {
        if file.try_lock().is_ok() {
            let device = LoopDevice::attach(&file)?;
            remove_if_present(&link)?;
            return symlink(&device.path, link).map(|()| device);
        }
        if let Some(device) = fs::read_link(&link).ok().and_then(|it| LoopDevice::find(&it, &file))
        {
            return Ok(device);
        }
        thread::sleep(DETACH_POLL);
    }
    Err(io::Error::other(format!("another program has locked {}", image.display())))
}

fn device_link(image: &Path) -> PathBuf {
    image.with_added_extension("device")
}

fn mount(device: &Path, durability: Durability) -> io::Result<DetachedMount> {
    let source = format!("source={}", device.display());
    // The second and the third keep an idle disk from writing, and from taking memory.
    let mut options =
        vec![&*source, "noinit_itable", "no_prefetch_block_bitmaps", "errors=remount-ro"];
    options.extend((durability == Durability::Volatile).then_some("nobarrier"));
    let flags = match durability {
        Durability::Volatile => MountAttrFlags::MOUNT_ATTR_NODEV,
        Durability::Journaled => {
            MountAttrFlags::MOUNT_ATTR_NODEV | MountAttrFlags::MOUNT_ATTR_NOSUID
        }
    };
    DetachedMount::new("ext4", &options, flags)
}

fn remove_if_present(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}
