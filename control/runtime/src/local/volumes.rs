//! Named volumes. Each is a directory, on which its disk is mounted if it has a quota.

use std::{
    collections::{BTreeSet, HashMap},
    fs::{self, DirBuilder, File, Permissions},
    io,
    os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use parking_lot::Mutex;
use rustix::{
    io::Errno,
    mount::{UnmountFlags, unmount},
};
use sandgate_images::remove_tree;

use super::{entries, no_disk};
use crate::{
    disk::{Durability, LoopDisk, share, usage},
    model::{Error, Volume},
};

/// The methods block. Only root may enter either directory, since a sandbox can make setuid files.
pub(super) struct Volumes {
    dir: PathBuf,
    /// Holds each disk as `NAME@QUOTA`.
    images: PathBuf,
    quota: Option<u64>,
    disks: Mutex<HashMap<String, VolumeDisk>>,
}

#[derive(Clone)]
struct VolumeDisk {
    quota: u64,
    /// `None` if it could not be mounted.
    mounted: Option<Arc<LoopDisk>>,
}

impl Volumes {
    pub(super) fn new(data_dir: &Path, quota: Option<u64>) -> Self {
        let [dir, images] = ["volumes", "volume-disks"].map(|name| data_dir.join(name));
        Self { dir, images, quota, disks: Mutex::default() }
    }

    /// Mounts the disks that an earlier process made, and removes those that it did not finish.
    pub(super) fn recover(&self) {
        for file in entries(&self.images).unwrap_or_default() {
            if file.starts_with('.') {
                let _ = fs::remove_file(self.images.join(file));
            } else if let Some((name, quota)) = file.rsplit_once('@')
                && let Ok(quota) = quota.parse()
                && let Err(error) = self.mount(name, quota)
            {
                tracing::error!("cannot mount the volume {name}: {error}");
            }
        }
    }

    /// Where the files of a volume are, or would be.
    pub(super) fn path(&self, name: &str) -> Result<PathBuf, Error> {
        if self.disks.lock().get(name).is_some_and(|disk| disk.mounted.is_none()) {
            let cause = "could not be mounted; the server's log says why";
            return Err(Error::BadMount(format!("the disk of the volume {name} {cause}")));
        }
        self.mount_point(name)
    }

    pub(super) fn exists(&self, name: &str) -> Result<bool, Error> {
        let found =
            self.mount_point(name)?.try_exists().map_err(Error::during("look for a volume"));
        Ok(found? || self.disks.lock().contains_key(name))
    }

    pub(super) fn disks(&self) -> Vec<Arc<LoopDisk>> {
        self.disks.lock().values().filter_map(|disk| disk.mounted.clone()).collect()
    }

    /// Closes our handles on the disks, which stay mounted.
    pub(super) fn close(&self) {
        self.disks.lock().clear();
    }

    pub(super) fn list(&self, prefix: &str) -> Vec<Volume> {
        let disks = self.disks.lock().clone();
        let mut names = BTreeSet::from_iter(entries(&self.dir).unwrap_or_default());
        names.extend(disks.keys().cloned());
        names.retain(|name| name.starts_with(prefix) && !name.starts_with('.'));
        let describe = |name: String| {
            let disk = disks.get(&name);
            let used = match disk.and_then(|disk| disk.mounted.as_ref()) {
                Some(mounted) => mounted.usage().map(|usage| usage.used),
                None => usage::of_tree(&self.dir.join(&name), u64::MAX),
            };
            Volume { name, used_bytes: used.unwrap_or(0), quota_bytes: disk.map(|it| it.quota) }
        };
        names.into_iter().map(describe).collect()
    }

    pub(super) fn create(&self, name: &str, max_bytes: Option<u64>) -> Result<(), Error> {
        if self.exists(name)? {
            return Ok(());
        }
        let make = || {
            make_private(&self.dir)?;
            match self.quota.into_iter().chain(max_bytes).min() {
                Some(quota) => {
                    self.create_disk(name, quota.min(share::largest_disk(&self.dir)?))?
                }
                None => {
                    fs::create_dir(self.dir.join(name))?;
                    open_to_all(&self.dir.join(name))?;
                }
            }
            File::open(&self.dir)?.sync_all()
        };
        let made = make().map_err(Error::during("create a volume"));
        made.inspect_err(|_| _ = self.remove(name))
    }

    pub(super) fn remove(&self, name: &str) -> Result<(), Error> {
        let path = self.mount_point(name)?;
        let trash = self.dir.join(format!(".{name}"));
        let remove = || {
            match unmount(&path, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW) {
                Ok(()) | Err(Errno::INVAL | Errno::NOENT) => {}
                Err(error) => return Err(error.into()),
            }
            remove_tree(&trash)?;
            // Rename first, so that a crash cannot leave half a volume under its name.
            match fs::rename(&path, &trash) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                moved => moved.and_then(|()| remove_tree(&trash))?,
            }
            let Some(disk) = self.disks.lock().remove(name) else { return Ok(()) };
            LoopDisk::remove(&self.image(name, disk.quota))?;
            File::open(&self.images)?.sync_all()
        };
        remove().map_err(Error::during("remove a volume"))
    }

    /// The disk gets its name only once it is whole.
    fn create_disk(&self, name: &str, quota: u64) -> io::Result<()> {
        make_private(&self.images)?;
        let staged = self.images.join(format!(".{name}"));
        let make = || {
            let disk = LoopDisk::create(&staged, quota, Durability::Journaled)
                .map_err(|cause| no_disk(&cause, "volume_quota"))?;
            // Programs such as initdb want an empty directory. fsck makes this again if need be.
            fs::remove_dir(disk.path().join("lost+found"))?;
            open_to_all(&disk.path())?;
            File::open(disk.path())?.sync_all()?;
            drop(disk);
            fs::rename(&staged, self.image(name, quota))?;
            File::open(&self.images)?.sync_all()
        };
        make().and(LoopDisk::remove(&staged))?;
        self.mount(name, quota)
    }

    /// The mount is the node's, so that the operator finds the files there. It outlives the server.
    fn mount(&self, name: &str, quota: u64) -> io::Result<()> {
        let note =
            |mounted| self.disks.lock().insert(name.to_owned(), VolumeDisk { quota, mounted });
        note(None);
        let disk = LoopDisk::open(&self.image(name, quota), Durability::Journaled)?;
        make_private(&self.dir)?;
        let place = self.dir.join(name);
        if place.metadata().map(|it| it.dev()).ok() != Some(disk.path().metadata()?.dev()) {
            disk.mount()?.attach(&place)?;
        }
        // A volume that is full must still be mounted.
        let _ = share::admit(&disk);
        note(Some(Arc::new(disk)));
        Ok(())
    }

    fn image(&self, name: &str, quota: u64) -> PathBuf {
        self.images.join(format!("{name}@{quota}"))
    }

    fn mount_point(&self, name: &str) -> Result<PathBuf, Error> {
        if name.is_empty() || name.starts_with('.') || name.contains(['/', '\0']) {
            return Err(Error::BadMount(format!("{name:?} cannot be the name of a volume")));
        }
        Ok(self.dir.join(name))
    }
}

fn make_private(dir: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(dir)
}

/// Images run as all kinds of users.
fn open_to_all(dir: &Path) -> io::Result<()> {
    fs::set_permissions(dir, Permissions::from_mode(0o777))
}
