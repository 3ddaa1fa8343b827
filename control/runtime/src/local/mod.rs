//! The local runtime: OCI bundles on overlayfs, run by runc. It needs no daemon.

mod bundle;
mod host_image;
mod process;
mod runc;

mod storage;
mod tree;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fs::{self, File, Permissions},
    io::{self, Read, Seek, SeekFrom},
    os::{
        fd::{AsRawFd, OwnedFd},
        unix::fs::PermissionsExt,
    },
    path::{Path, PathBuf},
    sync::Arc,
    time::{SystemTime, UNIX_EPOCH},
};

use async_trait::async_trait;
use bundle::Shared;
use nix::sched::{CloneFlags, unshare};
use parking_lot::Mutex;
use process::Process;
use runc::Runc;
use rustix::process::{Signal, getpid, set_child_subreaper};
use tree::remove_tree;

use crate::{
    Console, Error, Exit, Found, Limits, Origin, Runtime, Source, Spec, execd, pin, trust, unblock,
};

pub const HOST_IMAGE: &str = "host";

const BUNDLES: &str = "bundles";
const ETC_COPIES: &str = "etc";
const PINS: &str = "pins";

#[derive(Clone)]
pub struct LocalSettings {
    /// The OCI runtime, by name or path.
    pub program: PathBuf,
    pub images: sandgate_images::Settings,
    /// Where named volumes and snapshots are kept. Unlike the runtime's own directory, it is data.
    pub data_dir: PathBuf,
}

pub struct Local {
    pins: PathBuf,
    bundles: PathBuf,
    shared: Arc<Shared>,
    runc: Runc,
    sandboxes: Mutex<HashMap<String, Stage>>,
    paused: Mutex<HashSet<String>>,
}

enum Stage {
    /// Our descriptor keeps the network namespace alive until the sandbox is in it.
    Created {
        _network: OwnedFd,
    },
    Started(Arc<Process>),
}

impl Local {
    /// `dir` is an absolute path that this runtime owns. `extra_roots` holds PEM certificates for
    /// sandboxes to trust.
    pub async fn new(
        dir: &Path,
        extra_roots: &str,
        _settings: LocalSettings,
    ) -> Result<Self, Error> {
        storage::check(dir).map_err(Error::during("run sandboxes"))?;
        // A sandbox's first process then becomes our child when runc exits, and we learn its status.
        set_child_subreaper(Some(getpid())).map_err(Error::during("become a subreaper"))?;
        let (owned_dir, extra_roots) = (dir.to_owned(), extra_roots.to_owned());
        let shared = unblock(move || prepare(&owned_dir, &extra_roots))
            .await
            .map_err(Error::during("prepare the host image"))?;
        Ok(Self {
            pins: dir.join(PINS),
            bundles: dir.join(BUNDLES),
            shared: Arc::new(shared),
            runc: runc_in(dir),
            sandboxes: Mutex::default(),
            paused: Mutex::default(),
        })
    }

    /// Kills every sandbox of the runtime that owned `dir`, and removes `dir`.
    pub async fn dismantle(dir: &Path) -> Result<(), Error> {
        let runc = runc_in(dir);
        for id in entries(&runc.root).unwrap_or_default() {
            runc.delete(&id).await.map_err(Error::during("remove a sandbox"))?;
        }
        let dir = dir.to_owned();
        unblock(move || remove_tree(&dir))
            .await
            .map_err(Error::during("remove the sandboxes' files"))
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
        match self.sandboxes.lock().get(id)? {
            Stage::Created { .. } => None,
            Stage::Started(process) => Some(process.clone()),
        }
    }

    fn track(&self, id: &str, pid: i32) -> io::Result<()> {
        self.sandboxes.lock().insert(id.to_owned(), Stage::Started(Arc::new(Process::open(pid)?)));
        Ok(())
    }
}

#[async_trait]
impl Runtime for Local {
    fn name(&self) -> &'static str {
        "local"
    }

    async fn create(&self, spec: &Spec) -> Result<OwnedFd, Error> {
        if !matches!(&spec.source, Source::Image { reference, .. } if reference == HOST_IMAGE) {
            return Err(Error::UnknownImage("this version has only the image \"host\"".into()));
        }
        let sources = spec.mounts.iter().enumerate().map(|(number, mount)| match &mount.origin {
            Origin::Host(path) => pin::pin(&self.pins.join(&spec.id), number, path, mount),
            Origin::Volume(_) => Err(lacking("mount a named volume")),
        });
        let sources = sources.collect::<Result<Vec<_>, _>>()?;
        let (dir, owned_spec, shared) =
            (self.bundles.join(&spec.id), spec.clone(), self.shared.clone());
        let created = unblock(move || {
            let network = new_network_namespace()?;
            let path = format!("/proc/{}/fd/{}", std::process::id(), network.as_raw_fd());
            bundle::write(&dir, &owned_spec, &shared, &path, &sources)?;
            Ok((network.try_clone()?, network))
        });
        let (theirs, ours) = created.await.map_err(Error::during("prepare the sandbox"))?;
        self.sandboxes.lock().insert(spec.id.clone(), Stage::Created { _network: ours });
        Ok(theirs)
    }

    async fn start(&self, spec: &Spec) -> Result<Console, Error> {
        let run = self.runc.run(&spec.id, &self.bundles.join(&spec.id), &spec.init).await;
        run.and_then(|(pid, console)| self.track(&spec.id, pid).map(|()| console))
            .map_err(Error::during("start the sandbox"))
    }

    async fn wait(&self, id: &str) -> Exit {
        match self.process(id) {
            Some(process) => process.wait().await,
            None => Exit::default(),
        }
    }

    async fn set_paused(&self, id: &str, paused: bool) -> Result<(), Error> {
        if self.paused.lock().contains(id) == paused {
            return Ok(());
        }
        self.runc
            .set_paused(id, paused)
            .await
            .map_err(Error::during("pause or resume the sandbox"))?;
        let mut all = self.paused.lock();
        if paused {
            all.insert(id.to_owned())
        } else {
            all.remove(id)
        };
        Ok(())
    }

    async fn set_limits(&self, _: &str, _: Limits) -> Result<(), Error> {
        Err(lacking("change limits"))
    }

    async fn output(&self, id: &str, most: u64) -> Vec<u8> {
        let path = self.bundles.join(id).join(runc::OUTPUT_FILE);
        let tail = unblock(move || {
            let (mut file, mut tail) = (File::open(path)?, Vec::new());
            file.seek(SeekFrom::Start(file.metadata()?.len().saturating_sub(most)))?;
            file.take(most).read_to_end(&mut tail).map(|_| tail)
        });
        tail.await.unwrap_or_default()
    }

    async fn identifiers(&self, id: &str) -> BTreeMap<String, String> {
        [("bundle".into(), self.bundles.join(id).display().to_string())].into()
    }

    async fn snapshot(&self, _: &str, _: &str) -> Result<(), Error> {
        Err(lacking("take a snapshot"))
    }

    async fn remove_snapshot(&self, _: &str) -> Result<(), Error> {
        Ok(())
    }

    async fn has_volume(&self, _: &str) -> Result<bool, Error> {
        Ok(false)
    }

    async fn create_volume(&self, _: &str) -> Result<(), Error> {
        Err(lacking("create a volume"))
    }

    async fn remove_volume(&self, _: &str) -> Result<(), Error> {
        Ok(())
    }

    async fn destroy(&self, id: &str) -> Result<(), Error> {
        // runc would kill it too, but then polls for its end every 100 ms.
        self.signal(id, Signal::KILL.as_raw())?;
        // Under cgroup v1 a frozen process cannot die. runc thaws it, and waits, as it deletes.
        if !self.paused.lock().contains(id) {
            self.wait(id).await;
        }
        self.runc.delete(id).await.map_err(Error::during("remove the sandbox"))?;
        self.wait(id).await;
        self.paused.lock().remove(id);
        self.sandboxes.lock().remove(id);
        let (dir, pins) = (self.bundles.join(id), self.pins.join(id));
        unblock(move || pin::release(&pins).and_then(|()| remove_tree(&dir)))
            .await
            .map_err(Error::during("remove the sandbox's files"))
    }

    async fn recover(&self) -> Result<Vec<Found>, Error> {
        let containers = self.runc.list().await.map_err(Error::during("list the sandboxes"))?;
        let paused = containers.iter().filter(|container| container.status == "paused");
        self.paused.lock().extend(paused.map(|container| container.id.clone()));
        let running: HashSet<String> = (containers.into_iter())
            .filter(|container| {
                matches!(container.status.as_str(), "running" | "paused")
                    && self.track(&container.id, container.pid).is_ok()
            })
            .map(|container| container.id)
            .collect();
        let ids = entries(&self.bundles).map_err(Error::during("list the sandboxes"))?;
        Ok(ids.into_iter().map(|id| Found { running: running.contains(&id), id }).collect())
    }
}

/// Installs execd and a fresh copy of `/etc`. Running sandboxes keep the ones that they have.
fn prepare(dir: &Path, extra_roots: &str) -> io::Result<Shared> {
    let (bundles, copies) = (dir.join(BUNDLES), dir.join(ETC_COPIES));
    fs::create_dir_all(&bundles)?;
    fs::create_dir_all(&copies)?;
    // A sandbox can make setuid files, and its bundle must be out of every other user's reach.
    fs::set_permissions(dir, Permissions::from_mode(0o700))?;

    let execd = execd::install(dir)?;

    let links = entries(&bundles)?
        .into_iter()
        .map(|id| fs::read_link(bundles.join(id).join(bundle::ETC_LINK)));
    let in_use: HashSet<PathBuf> = links.flatten().collect();
    let all = entries(&copies)?.into_iter().map(|name| copies.join(name));
    all.filter(|copy| !in_use.contains(copy)).try_for_each(fs::remove_dir_all)?;
    let etc = copies.join(
        SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_nanos().to_string(),
    );
    host_image::prepare_etc(&etc)?;
    trust::install(extra_roots, Path::new("/etc"), &etc)?;
    Ok(Shared { etc, execd })
}

/// The thread that enters the namespace ends with it, so no other code ever runs there.
fn new_network_namespace() -> io::Result<OwnedFd> {
    let enter = || {
        unshare(CloneFlags::CLONE_NEWNET)?;
        Ok(File::open("/proc/thread-self/ns/net")?.into())
    };
    std::thread::Builder::new()
        .spawn(enter)?
        .join()
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

fn runc_in(dir: &Path) -> Runc {
    Runc { root: dir.join("runc") }
}

fn entries(dir: &Path) -> io::Result<Vec<String>> {
    fs::read_dir(dir)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
}

fn lacking(doing: &'static str) -> Error {
    Error::during(doing)(io::ErrorKind::Unsupported)
}
