//! The Docker runtime. A container starts with no network, and with execd holding in the place of
//! the image's own command. Docker's bridge, DNS and published ports play no part.

mod access;
mod container;
mod daemon;
mod image;
mod launch;
mod marks;
mod mount_targets;
mod pull;
mod quota_target;
mod rootfs_setup;
mod snapshot;
mod user;
mod volume;
mod watch;

use std::{
    collections::BTreeMap,
    fs::{self, File, Permissions},
    io::{self, Read},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

pub use access::SharedImage;
use async_trait::async_trait;
use bollard::query_parameters::LogsOptions;
use container::Template;
use daemon::Daemon;
use data_encoding::HEXLOWER;
use futures_util::StreamExt;
use image::Images;
use mount_targets::ResolvedPaths;
use rootfs_setup::SetupCache;
use snapshot::Snapshots;
use tokio_util::task::AbortOnDropHandle;
use watch::Watch;

use crate::{
    disk::Quota,
    execd,
    model::{
        Console, Error, Exit, Handover, Limits, Network, RecoveredSandbox, Runtime, SnapshotStore,
        Source, Spec, Volume, VolumeStore,
    },
    profile::Privileges,
    rootfs::nested_mounts::StartingSandboxes,
};

/// The label on our containers and volumes. Its value is the state directory's identity.
const OWNER_LABEL: &str = "sandgate.owner";

pub struct Docker {
    daemon: Arc<Daemon>,
    dir: PathBuf,
    owner: String,
    template: Template,
    setups: Arc<SetupCache>,
    resolved_paths: ResolvedPaths,
    images: Images,
    snapshots: Snapshots,
    quota: Arc<Quota>,
    disk_quota: Option<u64>,
    volume_quota: Option<u64>,
    starting: StartingSandboxes,
    watch: Arc<Watch>,
    _events: AbortOnDropHandle<()>,
}

/// OpenSandbox's `[docker]` hardening keys, and its `[secure_runtime]`.
#[derive(Debug, Clone)]
pub struct DockerSettings {
    pub privileges: Privileges,
    pub apparmor_profile: Option<String>,
    /// The profile's JSON, or `unconfined`. Absent: the one that the local runtime uses.
    pub seccomp_profile: Option<String>,
    /// A runtime that the daemon knows, such as `runsc`.
    pub runtime: Option<String>,
    /// Its `dir` is not used: the daemon keeps the images.
    pub images: sandgate_images::Settings,
    pub shared_images: Vec<SharedImage>,
    pub api_timeout: Option<Duration>,
    /// The bytes that each container's writable layer may take up.
    pub disk_quota: Option<u64>,
    /// The bytes that each new named volume may take up.
    pub volume_quota: Option<u64>,
}

impl Docker {
    /// `dir` is an absolute path that this runtime owns. `extra_roots` holds PEM certificates for
    /// sandboxes to trust.
    pub async fn connect(
        dir: &Path,
        extra_roots: &str,
        settings: DockerSettings,
    ) -> Result<Arc<dyn Runtime>, Error> {
        let (owner, execd) = prepare(dir).map_err(Error::during("prepare the state directory"))?;
        let daemon = Arc::new(Daemon::connect(settings.api_timeout, &execd).await?);
        let watch = Arc::new(Watch::new(daemon.clone()));
        let quota = Quota::start();
        // If we run in a container, this is the part of Docker's directory that is mounted there.
        let volumes =
            Path::new(daemon.info.docker_root_dir.as_deref().unwrap_or("/var/lib/docker"))
                .join("volumes");
        if !quota.watch_file_system(&volumes) && settings.disk_quota.is_some() {
            tracing::warn!(
                "disk quotas may go unmeasured, since {} cannot be seen",
                volumes.display()
            );
        }
        Ok(Arc::new(Self {
            quota,
            disk_quota: settings.disk_quota,
            volume_quota: settings.volume_quota,
            images: Images::new(
                daemon.clone(),
                dir,
                settings.images.clone(),
                settings.shared_images.clone(),
            ),
            template: Template::new(&daemon, &owner, execd, settings)?,
            setups: Arc::new(SetupCache::new(dir, extra_roots)),
            resolved_paths: ResolvedPaths::default(),
            snapshots: Snapshots::new(daemon.clone(), &owner),
            _events: AbortOnDropHandle::new(tokio::spawn(watch.clone().follow(owner.clone()))),
            starting: StartingSandboxes::default(),
            dir: dir.to_owned(),
            daemon,
            owner,
            watch,
        }))
    }

    fn container(&self, id: &str, doing: &'static str) -> Result<String, Error> {
        let gone = || Error::during(doing)(io::Error::other("its container is gone"));
        self.watch.container(id).ok_or_else(gone)
    }
}

#[async_trait]
impl Runtime for Docker {
    fn name(&self) -> &'static str {
        "docker"
    }

    #[tracing::instrument(level = "debug", skip_all, fields(sandbox = spec.id))]
    async fn create(&self, spec: &Spec) -> Result<Network, Error> {
        self.launch(spec).await.map(Network::from)
    }

    #[tracing::instrument(level = "debug", skip_all, fields(sandbox = spec.id))]
    async fn start(&self, spec: &Spec) -> Result<Console, Error> {
        let container = self.container(&spec.id, "start the sandbox")?;
        if self.template.needs_holder() {
            self.run(&container).await?;
        }
        self.starting.leave(&spec.id);
        self.watch_disk(&spec.id, &container, true).await?;
        Ok(Console::None)
    }

    async fn note_handover(&self, stage: Handover) {
        if stage == Handover::Done {
            self.quota.forget_all();
        }
    }

    async fn source_bytes(&self, source: &Source) -> Result<u64, Error> {
        Ok(self.image(source).await?.bytes)
    }

    async fn wait(&self, id: &str) -> Exit {
        self.quota.explain(id, self.watch.wait(id).await)
    }

    #[tracing::instrument(level = "debug", skip_all, fields(sandbox = id, paused = paused))]
    async fn set_paused(&self, id: &str, paused: bool) -> Result<(), Error> {
        const DOING: &str = "pause or resume the sandbox";
        let api = &self.daemon.api;
        let container = self.container(id, DOING)?;
        let changed = match paused {
            true => api.pause_container(&container).await,
            false => api.unpause_container(&container).await,
        };
        let Err(error) = changed else { return Ok(()) };
        // Engines differ in the status with which they say that there was nothing to do.
        match self.daemon.state(&container).await? {
            Some(state) if state.paused.unwrap_or_default() == paused => Ok(()),
            _ => Err(self.daemon.failed(DOING)(error)),
        }
    }

    async fn freezer_event(&self, id: &str) {
        self.watch.freezer_event(id).await;
    }

    async fn is_frozen(&self, id: &str) -> Result<Option<bool>, Error> {
        let Some(container) = self.watch.container(id) else { return Ok(None) };
        let state = self.daemon.state(&container).await?;
        Ok(state.filter(|state| state.running == Some(true)).and_then(|state| state.paused))
    }

    #[tracing::instrument(level = "debug", skip_all, fields(sandbox = id))]
    async fn set_limits(&self, id: &str, limits: Limits) -> Result<(), Error> {
        const DOING: &str = "change the sandbox's limits";
        let container = self.container(id, DOING)?;
        let updated = self.daemon.api.update_container(&container, container::update(limits)).await;
        updated.map_err(self.daemon.failed(DOING))
    }

    async fn output(&self, id: &str, max_bytes: u64) -> Vec<u8> {
        let Some(container) = self.watch.container(id) else { return Vec::new() };
        // Docker counts lines, and each has a byte at least.
        let tail = max_bytes.min(i32::MAX as u64).to_string();
        let options = LogsOptions { stdout: true, stderr: true, tail, ..Default::default() };
        let mut lines = self.daemon.api.logs(&container, Some(options));
        let mut output = Vec::new();
        while let Some(Ok(line)) = lines.next().await {
            output.extend_from_slice(line.as_ref());
        }
        output.split_off(
            output.len().saturating_sub(usize::try_from(max_bytes).unwrap_or(usize::MAX)),
        )
    }

    async fn identifiers(&self, id: &str) -> BTreeMap<String, String> {
        let mut identifiers = BTreeMap::new();
        let Some(container) = self.watch.container(id) else { return identifiers };
        let state = self.daemon.state(&container).await.ok().flatten();
        let pid = state.and_then(|state| state.pid).filter(|&pid| pid > 0);
        identifiers.extend(pid.map(|pid| ("pid".to_owned(), pid.to_string())));
        identifiers.insert("container".into(), container);
        identifiers
    }

    #[tracing::instrument(level = "debug", skip_all, fields(sandbox = id))]
    async fn destroy(&self, id: &str) -> Result<(), Error> {
        self.starting.leave(id);
        self.remove(id).await.map(|()| self.quota.forget(id))
    }

    #[tracing::instrument(level = "debug", skip_all)]
    async fn recover(&self) -> Result<Vec<RecoveredSandbox>, Error> {
        let found = self.take_over().await?;
        for RecoveredSandbox { id, .. } in found.iter().filter(|found| found.running) {
            if let Some(container) = self.watch.container(id) {
                self.watch_disk(id, &container, false).await?;
            }
        }
        Ok(found)
    }

    fn snapshots(&self) -> Result<&dyn SnapshotStore, Error> {
        Ok(self)
    }

    fn volumes(&self) -> Result<&dyn VolumeStore, Error> {
        Ok(self)
    }
}

#[async_trait]
impl SnapshotStore for Docker {
    #[tracing::instrument(level = "debug", skip_all, fields(sandbox = id, snapshot = snapshot))]
    async fn snapshot(&self, id: &str, snapshot: &str) -> Result<(), Error> {
        let container = self.container(id, "take the snapshot")?;
        if self.template.needs_holder() {
            self.snapshots.check_changes_show(&container).await?;
        }
        self.snapshots.take(&container, snapshot).await
    }

    async fn missing_snapshots(&self, snapshots: Vec<String>) -> Result<Vec<String>, Error> {
        self.snapshots.missing(snapshots).await
    }

    async fn remove_snapshot(&self, snapshot: &str) -> Result<(), Error> {
        self.snapshots.remove(snapshot).await
    }
}

#[async_trait]
impl VolumeStore for Docker {
    async fn has_volume(&self, name: &str) -> Result<bool, Error> {
        Ok(self.usable_volume(name).await?.is_some())
    }

    async fn list_volumes(&self, prefix: &str) -> Result<Vec<Volume>, Error> {
        self.own_volumes(prefix).await
    }

    async fn create_volume(&self, name: &str, max_bytes: Option<u64>) -> Result<(), Error> {
        self.make_volume(name, self.volume_quota.into_iter().chain(max_bytes).min()).await
    }

    async fn remove_volume(&self, name: &str) -> Result<(), Error> {
        self.remove_own_volume(name).await
    }
}

/// Returns the directory's identity, which moves with it, and the path of execd.
fn prepare(dir: &Path) -> io::Result<(String, PathBuf)> {
    fs::create_dir_all(dir)?;
    fs::set_permissions(dir, Permissions::from_mode(0o700))?;
    let path = dir.join("identity");
    if !path.try_exists()? {
        let (temp_path, mut random) = (dir.join("identity.new"), [0; 8]);
        File::open("/dev/urandom")?.read_exact(&mut random)?;
        fs::write(&temp_path, HEXLOWER.encode(&random))?;
        File::open(&temp_path)?.sync_all()?;
        fs::rename(temp_path, &path)?;
        File::open(dir)?.sync_all()?;
    }
    let identity = fs::read_to_string(&path)?.trim().to_owned();
    if identity.is_empty() || !identity.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return Err(io::Error::other(format!("{} is damaged", path.display())));
    }
    Ok((identity, execd::install(dir)?))
}
