//! The layer that turns an image into a sandbox's root: our trust stores and the directories that
//! the image lacks. It is built once for each image, along with the account to run as.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    fs, io,
    ops::Deref,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{SystemTime, UNIX_EPOCH},
};

use parking_lot::Mutex;
use sandgate_images::{Contents, Store, remove_tree};
use tokio::sync::OnceCell;

use super::{account::Account, base::Base, entries, host_image, overlay::OverlayStack, owners};
use crate::{
    execd,
    kernel::unblock,
    model::{Error, Login},
    rootfs::{
        directories::{ensure, ensure_file, ensure_standard},
        patch::Patch,
        trust,
    },
};

const DEFAULT_HOME: &str = "/home/sandbox";
pub(super) const DIR: &str = "fittings";
/// Above this many cached setups, those that no sandbox uses are removed.
const MAX_CACHED_SETUPS: usize = 64;

pub(super) struct RootfsSetup {
    /// All of a sandbox's lower directories. The first is the layer that this module builds.
    pub layers: Vec<PathBuf>,
    pub node_dirs: Vec<&'static str>,
    pub account: Account,
    /// The owners of the image's files that are not among a sandbox's low ids.
    pub high_ids: BTreeSet<u32>,
    pub env: Vec<(String, String)>,
    pub working_dir: String,
    /// Where `/etc` leads, below the root.
    pub etc: PathBuf,
}

/// Keeps a [`RootfsSetup`] from being evicted.
#[derive(Clone, Default)]
pub(super) struct SetupHandle(Arc<OnceCell<RootfsSetup>>);

pub(super) struct SetupCache {
    /// Each of our directories is this path and a number.
    prefix: String,
    count: AtomicU64,
    roots: Arc<str>,
    store: Store,
    base: Base,
    known: Mutex<HashMap<(Contents, Login), SetupHandle>>,
}

impl SetupCache {
    /// Starts with an empty cache, since the roots and the node may have changed. Directories that
    /// are `in_use` stay.
    pub(super) fn new(
        dir: &Path,
        roots: String,
        store: Store,
        base: Base,
        in_use: &HashSet<PathBuf>,
    ) -> io::Result<Self> {
        let setups_dir = dir.join(DIR);
        for name in entries(&setups_dir).unwrap_or_default() {
            let stale = setups_dir.join(name);
            if !in_use.contains(&stale) {
                remove_tree(&stale)?;
            }
        }
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos();
        let prefix = format!("{}/{now}-", setups_dir.display());
        fs::create_dir_all(setups_dir)?;
        let (count, known) = Default::default();
        Ok(Self { prefix, count, roots: roots.into(), store, base, known })
    }

    /// The caller keeps the layers leased.
    pub(super) async fn get_or_create(
        &self,
        contents: &Contents,
        login: &Login,
    ) -> Result<SetupHandle, Error> {
        let handle =
            self.known.lock().entry((contents.clone(), login.clone())).or_default().clone();
        handle.0.get_or_try_init(|| self.make(contents.clone(), login.clone())).await?;
        Ok(handle)
    }

    pub(super) fn clear(&self) {
        self.known.lock().clear();
    }

    /// Returns an unused path. Whatever a crash leaves there is removed at the next start.
    pub(super) fn fresh_path(&self) -> PathBuf {
        format!("{}{}", self.prefix, self.count.fetch_add(1, Ordering::Relaxed)).into()
    }

    async fn make(&self, contents: Contents, login: Login) -> Result<RootfsSetup, Error> {
        let own = self.fresh_path();
        let scratch = self.fresh_path();
        // An empty directory stands in for our layer, because a lower directory must not change
        // while it is mounted.
        let mut layers = vec![scratch.join("empty")];
        layers.extend(contents.layers.iter().map(|layer| self.store.files(layer)));
        layers.extend(contents.on_host.then(|| self.base.layer()));
        let node_dirs = if contents.on_host { host_image::node_dirs() } else { Vec::new() };
        let roots = self.roots.clone();
        let unused = self.evict();

        let made = unblock(move || {
            unused.iter().try_for_each(|dir| remove_tree(dir))?;
            [&own, &layers[0]].into_iter().try_for_each(fs::create_dir_all)?;
            let made = OverlayStack::inspect(&scratch, &layers, &node_dirs, |image| {
                trust::install(&roots, image, &own)?;
                let patch = Patch { image, layer: &own };
                let layers = [std::slice::from_ref(&own), &layers[1..]].concat();
                RootfsSetup::new(&contents, &login, &patch, layers, node_dirs.clone())
            });
            let made = made.map(|(setup, namespace)| {
                tokio::task::spawn_blocking(|| drop(namespace));
                setup
            });
            remove_tree(&scratch)?;
            if made.is_err() {
                remove_tree(&own)?;
            }
            made
        });
        made.await.map_err(|cause| match cause.kind() {
            io::ErrorKind::InvalidData
            | io::ErrorKind::InvalidInput
            | io::ErrorKind::InvalidFilename => {
                Error::BadImage(format!("the image cannot be run: {cause}"))
            }
            _ => Error::during("prepare the image")(cause),
        })
    }

    /// Returns the directories to remove.
    fn evict(&self) -> Vec<PathBuf> {
        let mut known = self.known.lock();
        let is_full = known.len() > MAX_CACHED_SETUPS;
        let unused = known.extract_if(|_, handle| is_full && Arc::strong_count(&handle.0) == 1);
        unused.filter_map(|(_, handle)| Some(handle.0.get()?.layers[0].clone())).collect()
    }
}

impl RootfsSetup {
    fn new(
        contents: &Contents,
        login: &Login,
        patch: &Patch,
        layers: Vec<PathBuf>,
        node_dirs: Vec<&'static str>,
    ) -> io::Result<Self> {
        let passwd = table(patch, "/etc/passwd", &login.passwd)?;
        let group = table(patch, "/etc/group", &login.group)?;
        let user = login.user.as_ref().unwrap_or(&contents.user);
        let account =
            Account::resolve(user, &passwd, &group).map_err(|error| fault(error.to_string()))?;
        let owner = (account.uid, account.gid);

        let usual = if account.uid == 0 { "/root" } else { DEFAULT_HOME };
        let mut env =
            vec![("HOME".to_owned(), account.home.as_deref().unwrap_or(usual).to_owned())];
        let pairs = contents.env.iter().filter_map(|pair| pair.split_once('='));
        let pairs = pairs.filter(|(name, value)| {
            !name.is_empty() && ![name, value].iter().any(|it| it.contains('\0'))
        });
        env.extend(pairs.map(|(name, value)| (name.to_owned(), value.to_owned())));

        // If these were symlinks, the OCI runtime could mount the kernel's file systems in the
        // wrong place.
        ["dev", "proc", "sys"].iter().try_for_each(|name| patch.make_dirs(Path::new(name)))?;
        patch.write(execd::PATH, "")?;
        let home = env.iter().rfind(|(name, _)| name == "HOME").map(|(_, home)| &**home);
        ensure_standard(patch, owner, home)?;
        login.dirs.iter().try_for_each(|dir| ensure(patch, dir, owner, 0o755))?;
        for (name, text) in &login.home_files {
            home.map_or(Ok(()), |home| ensure_file(patch, home, name, owner, text))?;
        }
        login.symlinks.iter().try_for_each(|(path, target)| patch.symlink(path, target))?;
        let working_dir = login.working_dir.as_ref().unwrap_or(&contents.working_dir);
        let working_dir = format!("/{}", working_dir.trim_start_matches('/'));
        if patch.find(&working_dir).is_some_and(|found| !found.is_dir()) {
            return Err(fault(format!("its working directory {working_dir:?} is not a directory")));
        }
        ensure(patch, &working_dir, owner, 0o755)?;
        let mut high_ids = BTreeSet::new();
        for layer in layers.iter().skip(1).take(contents.layers.len()) {
            high_ids.extend(owners::of_layer(layer)?);
        }
        let etc = patch.make_dir("/etc")?;
        Ok(Self { layers, node_dirs, account, high_ids, env, working_dir, etc })
    }
}

impl Deref for SetupHandle {
    type Target = RootfsSetup;

    fn deref(&self) -> &RootfsSetup {
        self.0.get().expect("it is handed out only once it is made")
    }
}

/// Puts `first` before the lines of the image's passwd or group file, and returns them all.
fn table(patch: &Patch, path: &str, first: &str) -> io::Result<String> {
    let own = patch.read_as_root(path);
    // runc reads it too, and would hang on a FIFO or a symlink to a device.
    let is_unreadable = own.is_none() && patch.is_taken(path);
    let text = first.to_owned() + &String::from_utf8_lossy(&own.unwrap_or_default());
    if is_unreadable || !first.is_empty() {
        patch.write(path, &text)?;
    }
    Ok(text)
}

fn fault(cause: String) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause)
}
