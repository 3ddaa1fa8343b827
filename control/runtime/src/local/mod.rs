//! The local runtime: OCI bundles on overlayfs, run by runc. It needs no daemon.

mod account;
mod base;
mod bundle;
mod config;
mod disk_share;
mod handover;
mod host_image;
mod id_range;
mod maintenance;
mod mount_targets;
mod output;
mod overlay;
mod owned_mount;
mod owners;
mod prepare;
mod process;
mod quota_target;
mod rootfs_setup;
mod runc;
mod source;
mod stage;
mod storage;
mod stores;
mod user_namespace;
mod volumes;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fs::{self, DirBuilder, Permissions},
    io,
    os::unix::fs::{DirBuilderExt, PermissionsExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use async_trait::async_trait;
use base::Base;
use bundle::Bundle;
pub use host_image::is_in_host_image;
use parking_lot::Mutex;
use prepare::{Prepared, Template};
use process::Process;
use quota_target::LocalQuotaTarget;
use rootfs_setup::{SetupCache, SetupHandle};
use runc::Runc;
use rustix::process::{Signal, getpid, set_child_subreaper};
use sandgate_images::{Store, remove_tree};
use tokio::sync::OwnedMutexGuard;
use volumes::Volumes;

use crate::{
    disk::{LoopDisk, Quota},
    kernel::{
        cgroup::{self, Cgroup},
        unblock,
    },
    model::{
        Console, Error, Exit, Handover, Limits, Login, Mount, MountSource, Network,
        RecoveredSandbox, Runtime, SnapshotStore, Source, Spec, VolumeStore, blocking,
    },
    profile::Privileges,
    rootfs::{
        nested_mounts::{StartingSandboxes, WritableSources},
        pin::{self, PinnedSource},
    },
};

const BUNDLES: &str = "bundles";
const PINS: &str = "pins";

#[derive(Clone)]
pub struct LocalSettings {
    /// The OCI runtime, by name or path.
    pub program: PathBuf,
    /// Whether `program` has to be gVisor.
    pub needs_gvisor: bool,
    /// Snapshots are kept with the images, whose layers they share.
    pub images: sandgate_images::Settings,
    /// Where named volumes are kept. Unlike the runtime's own directory, it is data.
    pub data_dir: PathBuf,
    /// The bytes that each sandbox's own files may take up.
    pub disk_quota: Option<u64>,
    /// The bytes that each new named volume may take up.
    pub volume_quota: Option<u64>,
    pub privileges: Privileges,
    /// Whether each sandbox gets a user namespace, with ids of its own.
    pub user_namespace: bool,
    /// Whether a sandbox may make namespaces. Safe only with `user_namespace`.
    pub nested_namespaces: bool,
}

pub struct Local {
    dir: PathBuf,
    template: Arc<Template>,
    runc: Runc,
    store: Store,
    setups: SetupCache,
    volumes: Arc<Volumes>,
    /// For recovered sandboxes that have no disk of their own.
    quota: Arc<Quota>,
    starting: StartingSandboxes,
    sandboxes: Arc<Sandboxes>,
    /// Held for each round of dividing the node's disk, and throughout a handover.
    balancing: Arc<tokio::sync::Mutex<()>>,
    paused_balancing: Mutex<Option<OwnedMutexGuard<()>>>,
}

type Sandboxes = Mutex<HashMap<String, Sandbox>>;

#[derive(Default)]
struct Sandbox {
    unstarted: Option<Prepared>,
    process: Option<Arc<Process>>,
    disk: Option<Arc<LoopDisk>>,
    paused: bool,
    _setup: Option<SetupHandle>,
}

impl Sandbox {
    /// Its bundle and its process, once it has started. `dir` is the runtime's.
    fn started(&self, dir: &Path, id: &str) -> Option<(Bundle, Arc<Process>)> {
        let process = self.process.clone()?;
        Some((Bundle { dir: bundle_dir(dir, id), disk: self.disk.clone() }, process))
    }
}

impl Local {
    /// `dir` is an absolute path that this runtime owns. `cache` is one that it may share with others
    /// whose sandboxes end with them. `extra_roots` holds PEM certificates for sandboxes to trust.
    pub async fn new(
        dir: &Path,
        cache: &Path,
        extra_roots: &str,
        settings: LocalSettings,
    ) -> Result<Self, Error> {
        storage::check(dir).map_err(Error::during("run sandboxes"))?;
        // As a subreaper we inherit a sandbox's first process when runc exits, and so learn its
        // exit status.
        set_child_subreaper(Some(getpid())).map_err(Error::during("become a subreaper"))?;
        let store = source::with_store(move || Store::open(settings.images)).await?;
        let dir = dir.to_owned();
        let cache = cache.to_owned();
        let roots = extra_roots.to_owned();
        let local = unblock(move || {
            DirBuilder::new().recursive(true).mode(0o700).create(dir.join(BUNDLES))?;
            // A sandbox can make setuid files, and its bundle must be out of every other user's reach.
            fs::set_permissions(&dir, Permissions::from_mode(0o700))?;
            stage::prepare_node()?;
            let bundles = entries(&dir.join(BUNDLES))?.into_iter().map(|id| bundle_dir(&dir, &id));
            let in_use = bundles.flat_map(|bundle| bundle::lower_dirs(&bundle)).collect();
            let runc = Runc::choose(&dir, &settings.program)?;
            let is_gvisor = runc.is_gvisor();
            if settings.needs_gvisor && !is_gvisor {
                let program = settings.program.display();
                let cause = format!("[secure_runtime] asks for gVisor, and {program} is not runsc");
                return Err(io::Error::other(cause));
            }
            let base = Base::open(&cache, &in_use)?;
            let template = Template {
                execd: base.execd(),
                privileges: settings.privileges,
                user_namespace: settings.user_namespace,
                nested_namespaces: settings.nested_namespaces,
                is_gvisor,
                layer_dirs: [store.layers_dir(), dir.join(rootfs_setup::DIR), cache],
                disk_quota: settings.disk_quota,
            };
            Ok(Self {
                template: Arc::new(template),
                runc,
                setups: SetupCache::new(&dir, roots, store.clone(), base, &in_use)?,
                volumes: Arc::new(Volumes::new(&settings.data_dir, settings.volume_quota)),
                quota: Quota::start(),
                starting: StartingSandboxes::default(),
                sandboxes: Arc::default(),
                balancing: Arc::default(),
                paused_balancing: Mutex::default(),
                store,
                dir,
            })
        });
        let local = local.await.map_err(Error::during("prepare the local runtime"))?;
        let sandboxes = Arc::downgrade(&local.sandboxes);
        tokio::spawn(maintenance::run(local.dir.clone(), sandboxes.clone()));
        let (volumes, turn) = (local.volumes.clone(), local.balancing.clone());
        tokio::spawn(disk_share::run(local.dir.clone(), sandboxes, volumes, turn));
        Ok(local)
    }

    /// Does ahead of time the part of a create that depends only on the image and the login.
    pub async fn warm(&self, source: &Source, login: &Login) -> Result<(), Error> {
        let (image, _lease) = source::fetch(&self.store, source).await?;
        self.setups.get_or_create(&image.contents, login).await.map(drop)
    }

    /// Kills every sandbox of the runtime that owned `dir`, and removes `dir`.
    pub async fn dismantle(dir: &Path) -> Result<(), Error> {
        let runc = Runc::chosen(dir);
        for id in entries(&dir.join(BUNDLES)).unwrap_or_default() {
            runc.delete(&id).await.map_err(Error::during("remove a sandbox"))?;
        }
        let dir = dir.to_owned();
        let removed = unblock(move || {
            for id in entries(&dir.join(PINS)).unwrap_or_default() {
                pin::release(&dir.join(PINS).join(id))?;
            }
            remove_tree(&dir)
        });
        removed.await.map_err(Error::during("remove the sandboxes' files"))
    }

    /// Runs the command of a sandbox that was started with an [`Init::Command`](crate::Init).
    pub async fn release(&self, id: &str) -> Result<(), Error> {
        self.runc.release(id).await.map_err(Error::during("start the sandbox"))
    }

    /// Sends a signal to the entrypoint.
    pub fn signal(&self, id: &str, signal: i32) -> Result<(), Error> {
        let Some(process) = self.process(id) else { return Ok(()) };
        let signal =
            Signal::from_named_raw(signal).ok_or(io::Error::from(io::ErrorKind::InvalidInput));
        signal
            .and_then(|signal| process.signal(signal))
            .map_err(Error::during("signal the sandbox"))
    }

    fn process(&self, id: &str) -> Option<Arc<Process>> {
        self.sandboxes.lock().get(id)?.process.clone()
    }

    fn cgroup(&self, id: &str) -> Cgroup {
        self.process(id).map_or_else(|| Cgroup::of(id), |process| process.cgroup.clone())
    }

    fn is_paused(&self, id: &str) -> bool {
        self.sandboxes.lock().get(id).is_some_and(|sandbox| sandbox.paused)
    }

    fn track(&self, id: &str, pid: i32, cgroup: Cgroup, paused: bool) -> io::Result<Arc<Process>> {
        let process = Arc::new(Process::open(pid, cgroup)?);
        let mut sandboxes = self.sandboxes.lock();
        let sandbox = sandboxes.entry(id.to_owned()).or_default();
        (sandbox.process, sandbox.paused) = (Some(process.clone()), paused);
        Ok(process)
    }

    fn bundle(&self, id: &str) -> Bundle {
        let disk = self.sandboxes.lock().get(id).and_then(|sandbox| sandbox.disk.clone());
        Bundle { dir: bundle_dir(&self.dir, id), disk }
    }

    fn adopt(&self, id: &str, pid: i32, paused: bool) -> io::Result<()> {
        // The process that started it may have placed cgroups elsewhere.
        let cgroup = Cgroup::of_process(pid).unwrap_or_else(|| Cgroup::of(id));
        let process = self.track(id, pid, cgroup, paused)?;
        process.ignore_earlier_oom_kills();
        if let (Bundle { dir, disk: None }, Some(bytes)) =
            (self.bundle(id), self.template.disk_quota)
        {
            self.quota.watch_file_system(&self.dir);
            self.quota.watch_found(id, bytes, LocalQuotaTarget { bundle: dir, process });
        }
        Ok(())
    }

    /// Opens the disks of volumes, and of the sandboxes `ids`.
    async fn open_disks(&self, ids: Vec<String>) -> io::Result<()> {
        let (dir, volumes, sandboxes) =
            (self.dir.clone(), self.volumes.clone(), self.sandboxes.clone());
        unblock(move || {
            volumes.recover();
            for id in ids {
                let disk = Bundle::open(bundle_dir(&dir, &id)).disk;
                sandboxes.lock().entry(id).or_default().disk = disk;
            }
            Ok(())
        })
        .await
    }

    fn mount_sources(&self, spec: &Spec) -> Result<Vec<PinnedSource>, Error> {
        let pins = self.dir.join(PINS).join(&spec.id);
        let sources = spec.mounts.iter().enumerate().map(|(number, mount)| match &mount.origin {
            MountSource::Host(path) => pin::pin(&pins, number, path, mount),
            MountSource::Volume(name) => pin::pin(&pins, number, &self.volumes.path(name)?, mount),
        });
        sources.collect()
    }

    /// Returns the mounts with their resolved targets, once it is safe to mount them.
    async fn resolve_mounts(
        &self,
        spec: &Spec,
        setup: &SetupHandle,
        sources: &[PinnedSource],
    ) -> Result<Vec<Mount>, Error> {
        let setup = setup.clone();
        let mounts = spec.mounts.clone();
        let scratch = self.setups.fresh_path();
        let targets = unblock(move || mount_targets::of(&setup, &mounts, &scratch)).await;
        let targets = targets.map_err(Error::during("follow the mounts' targets"))?;
        let (mounts, nested) = targets.settle(&spec.mounts, sources)?;
        self.starting.enter(&spec.id, &mounts, sources, &nested).await;
        if !nested.is_empty() {
            let writable = self.writable_sources().await;
            let writable = writable.map_err(Error::during("list the other sandboxes' mounts"))?;
            nested.iter().try_for_each(|mount| mount.check(&writable))?;
        }
        Ok(mounts)
    }

    /// Read from the bundles, so that it covers the sandboxes of an earlier process too.
    async fn writable_sources(&self) -> io::Result<WritableSources> {
        let bundles: Vec<Bundle> = (self.sandboxes.lock().iter())
            .filter_map(|(id, sandbox)| sandbox.started(&self.dir, id))
            .map(|(bundle, _)| bundle)
            .collect();
        unblock(move || {
            let mut paths = Vec::new();
            for bundle in bundles {
                paths.extend(bundle.writable_sources()?);
            }
            WritableSources::at(&paths)
        })
        .await
    }
}

#[async_trait]
impl Runtime for Local {
    fn name(&self) -> &'static str {
        "local"
    }

    fn needs_veth_first(&self) -> bool {
        !self.runc.is_runc()
    }

    #[tracing::instrument(level = "debug", skip_all, fields(sandbox = spec.id))]
    async fn create(&self, spec: &Spec) -> Result<Network, Error> {
        let (image, lease) = source::fetch(&self.store, &spec.source).await?;
        tracing::debug!(image = image.name, "the image is in the store");
        let login = spec.init.command().map(|command| command.login.clone()).unwrap_or_default();
        let setup = self.setups.get_or_create(&image.contents, &login).await?;
        tokio::task::spawn_blocking(cgroup::prewarm_cgroup_move);
        let sources = self.mount_sources(spec)?;
        let mut spec = spec.clone();
        if !spec.mounts.is_empty() {
            spec.mounts = self.resolve_mounts(&spec, &setup, &sources).await?;
        }
        let id = spec.id.clone();
        let dir = bundle_dir(&self.dir, &id);
        let template = self.template.clone();
        let created = blocking(move || {
            let (bundle, prepared) = template.prepare(dir, &spec, &image, &setup, &sources)?;
            let leased = lease.map_or(Ok(()), |lease| lease.hand_over(&spec.id, &bundle.dir));
            let network = leased.and_then(|()| prepared.stage.network.try_clone());
            let sandbox = Sandbox {
                unstarted: Some(prepared),
                disk: bundle.disk,
                _setup: Some(setup),
                ..Sandbox::default()
            };
            Ok((network.map_err(Error::during("prepare the sandbox"))?, sandbox))
        });
        let (network, sandbox) = created.await?;
        tracing::debug!("wrote the bundle");
        self.sandboxes.lock().insert(id, sandbox);
        Ok(network.into())
    }

    #[tracing::instrument(level = "debug", skip_all, fields(sandbox = spec.id))]
    async fn start(&self, spec: &Spec) -> Result<Console, Error> {
        let unstarted = self.sandboxes.lock().get_mut(&spec.id).and_then(|it| it.unstarted.take());
        let started = async {
            let prepared = unstarted.ok_or(io::ErrorKind::NotFound)?;
            let bundle = self.bundle(&spec.id);
            let (pid, console) = self.runc.run(&spec.id, &bundle, prepared, &spec.init).await?;
            let process = self.track(&spec.id, pid, Cgroup::of(&spec.id), false)?;
            self.starting.leave(&spec.id);
            tracing::debug!(pid, "execd is running");
            process.reap_helpers();
            io::Result::Ok(console)
        };
        started.await.map_err(Error::during("start the sandbox"))
    }

    async fn source_bytes(&self, source: &Source) -> Result<u64, Error> {
        Ok(source::fetch(&self.store, source).await?.0.bytes)
    }

    async fn wait(&self, id: &str) -> Exit {
        match self.process(id) {
            Some(process) => self.quota.explain(id, process.wait().await),
            None => Exit::default(),
        }
    }

    #[tracing::instrument(level = "debug", skip_all, fields(sandbox = id, paused = paused))]
    async fn set_paused(&self, id: &str, paused: bool) -> Result<(), Error> {
        if self.is_paused(id) == paused {
            return Ok(());
        }
        // Thaw through the cgroup if possible. It is faster than runc, and a request may be
        // waiting.
        if paused || !self.cgroup(id).thaw() {
            let changed = self.runc.set_paused(id, paused).await;
            changed.map_err(Error::during("pause or resume the sandbox"))?;
        }
        if let Some(sandbox) = self.sandboxes.lock().get_mut(id) {
            sandbox.paused = paused;
        }
        Ok(())
    }

    #[tracing::instrument(level = "debug", skip_all, fields(sandbox = id))]
    async fn set_limits(&self, id: &str, limits: Limits) -> Result<(), Error> {
        let cgroup = self.cgroup(id);
        unblock(move || cgroup.limit(limits)).await.map_err(Error::during("change the limits"))
    }

    async fn output(&self, id: &str, max_bytes: u64) -> Vec<u8> {
        let bundle = self.bundle(id);
        unblock(move || output::tail(&bundle.files(), max_bytes)).await.unwrap_or_default()
    }

    async fn identifiers(&self, id: &str) -> BTreeMap<String, String> {
        let mut identifiers = BTreeMap::from([
            ("bundle".to_owned(), bundle_dir(&self.dir, id).display().to_string()),
            ("cgroup".to_owned(), self.cgroup(id).path()),
            ("runtimeRoot".to_owned(), self.runc.root.display().to_string()),
        ]);
        identifiers.extend(self.process(id).map(|it| ("pid".to_owned(), it.pid.to_string())));
        identifiers
    }

    #[tracing::instrument(level = "debug", skip_all, fields(sandbox = id))]
    async fn destroy(&self, id: &str) -> Result<(), Error> {
        self.starting.leave(id);
        // runc would kill the sandbox too, but then polls for its exit only every 100 ms.
        self.signal(id, Signal::KILL.as_raw())?;
        // Under cgroup v1 a frozen process cannot die. runc thaws it, and waits, as it deletes.
        if !self.is_paused(id) {
            self.wait(id).await;
        }
        self.runc.delete(id).await.map_err(Error::during("remove the sandbox"))?;
        self.wait(id).await;
        let bundle = self.bundle(id);
        let sandbox = self.sandboxes.lock().remove(id);
        self.quota.forget(id);
        let pins = self.dir.join(PINS).join(id);
        let store = self.store.clone();
        let id = id.to_owned();
        let removed = unblock(move || {
            // A sandbox that never started still holds mounts, and releasing those blocks.
            drop(sandbox);
            let image = bundle.image().ok();
            pin::release(&pins)?;
            bundle.remove()?;
            source::tidy(store.release(&id, image.as_ref()));
            Ok(())
        });
        removed.await.map_err(Error::during("remove the sandbox's files"))
    }

    #[tracing::instrument(level = "debug", skip_all)]
    async fn recover(&self) -> Result<Vec<RecoveredSandbox>, Error> {
        let listing = || Error::during::<io::Error>("list the sandboxes");
        let bundles = entries(&self.dir.join(BUNDLES)).map_err(listing())?;
        self.open_disks(bundles.clone()).await.map_err(listing())?;
        let running: HashSet<String> = (self.runc.list().await.map_err(listing())?.into_iter())
            .filter(|container| {
                let paused = container.status == "paused";
                (paused || container.status == "running")
                    && self.adopt(&container.id, container.pid, paused).is_ok()
            })
            .map(|container| container.id)
            .collect();
        let mut ids = HashSet::<String>::from_iter(bundles);
        ids.extend(entries(&self.dir.join(PINS)).unwrap_or_default());
        let store = self.store.clone();
        tokio::task::spawn_blocking(move || {
            source::tidy(store.collect().and_then(|()| store.evict(None)))
        });
        Ok(ids
            .into_iter()
            .map(|id| RecoveredSandbox { running: running.contains(&id), id })
            .collect())
    }

    async fn note_handover(&self, stage: Handover) {
        self.follow_handover(stage).await;
    }

    fn snapshots(&self) -> Result<&dyn SnapshotStore, Error> {
        Ok(self)
    }

    fn volumes(&self) -> Result<&dyn VolumeStore, Error> {
        Ok(self)
    }
}

fn bundle_dir(dir: &Path, id: &str) -> PathBuf {
    dir.join(BUNDLES).join(id)
}

/// Explains why a disk could not be made. `key` is the setting of `[storage]` that asks for it.
fn no_disk(cause: &io::Error, key: &str) -> io::Error {
    let message = match cause.kind() {
        io::ErrorKind::StorageFull => "the node's disk is full".to_owned(),
        _ => format!(
            "cannot make a disk: {cause}. A quota needs loop devices and ext4; to do without one, \
             set [storage] {key} = \"0\""
        ),
    };
    io::Error::new(cause.kind(), message)
}

fn entries(dir: &Path) -> io::Result<Vec<String>> {
    fs::read_dir(dir)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
}
