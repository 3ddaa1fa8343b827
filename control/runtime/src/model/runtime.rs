//! The traits that a runtime implements, and what they return.

use std::{collections::BTreeMap, net::IpAddr, os::fd::OwnedFd};

use async_trait::async_trait;
use tokio::process::{ChildStderr, ChildStdin, ChildStdout};

use super::{Error, Limits, Source, Spec};

#[async_trait]
pub trait Runtime: Send + Sync + 'static {
    /// The runtime's name, as `[runtime] type` spells it.
    fn name(&self) -> &'static str;

    /// Waits until a scheduler has made the sandbox, or never will. It changes nothing on the node.
    async fn await_scheduled(&self, _id: &str) {}

    /// Prepares the sandbox, pulling its image if need be, and returns its network namespace, which
    /// has no interface yet. Call [`Self::destroy`] whether or not this succeeds.
    async fn create(&self, spec: &Spec) -> Result<Network, Error>;

    /// Whether the veth must exist before [`Self::start`]. gVisor and Kata read the namespace's
    /// interfaces only as they start.
    fn needs_veth_first(&self) -> bool {
        true
    }

    /// Whether something else divides the node's memory and tasks among sandboxes, as a kubelet does.
    fn divides_the_node(&self) -> bool {
        false
    }

    /// Runs execd, unless [`Self::create`] had to run it to get the namespace.
    async fn start(&self, spec: &Spec) -> Result<Console, Error>;

    /// The size of an image, which is pulled if need be, or of a snapshot with its image. Zero on a
    /// runtime that does not know.
    async fn source_bytes(&self, _source: &Source) -> Result<u64, Error> {
        Ok(0)
    }

    /// Resolves when the sandbox is not running. Cancel safe, and may be called again.
    async fn wait(&self, id: &str) -> Exit;

    /// Freezes or thaws every process. Succeeds if they are that way already.
    async fn set_paused(&self, id: &str, paused: bool) -> Result<(), Error>;

    /// Resolves when someone else may have frozen or thawed the sandbox. Cancel safe. Only a runtime
    /// with a daemon that others can ask has such events.
    async fn freezer_event(&self, _id: &str) {
        std::future::pending().await
    }

    /// Whether the sandbox is frozen, after a [`Self::freezer_event`]. `None` if it does not run.
    async fn is_frozen(&self, _id: &str) -> Result<Option<bool>, Error> {
        Ok(None)
    }

    /// Changes the limits of a sandbox that runs.
    async fn set_limits(&self, id: &str, limits: Limits) -> Result<(), Error>;

    /// The last `max_bytes` bytes that the entrypoint has printed, if its output is logged.
    async fn output(&self, id: &str, max_bytes: u64) -> Vec<u8>;

    /// What an operator needs to find the sandbox with the runtime's own tools.
    async fn identifiers(&self, id: &str) -> BTreeMap<String, String>;

    /// Kills the sandbox and removes all of it. Succeeds if it is already gone.
    async fn destroy(&self, id: &str) -> Result<(), Error>;

    /// Finds the sandboxes that an earlier process left, and takes over those that still run.
    async fn recover(&self) -> Result<Vec<RecoveredSandbox>, Error>;

    /// Hears how far a handover to another process has got. No other call is under way.
    async fn note_handover(&self, _stage: Handover) {}

    /// Fails on a runtime that keeps no snapshots.
    fn snapshots(&self) -> Result<&dyn SnapshotStore, Error> {
        Err(Error::Unavailable(format!("the {} runtime keeps no snapshots", self.name())))
    }

    /// Fails on a runtime that keeps no named volumes.
    fn volumes(&self) -> Result<&dyn VolumeStore, Error> {
        Err(Error::Unavailable(format!("the {} runtime keeps no volumes", self.name())))
    }
}

/// The snapshots of a runtime that keeps them on the node.
#[async_trait]
pub trait SnapshotStore: Send + Sync {
    /// Keeps the files of a paused sandbox, without its mounts, as `snapshot`. It is on disk when
    /// this returns, and outlives the sandbox and its image.
    async fn snapshot(&self, id: &str, snapshot: &str) -> Result<(), Error>;

    /// Returns those of `snapshots` whose files are missing.
    async fn missing_snapshots(&self, snapshots: Vec<String>) -> Result<Vec<String>, Error>;

    /// Also succeeds if the snapshot is missing or incomplete. Sandboxes that were made from it
    /// keep working.
    async fn remove_snapshot(&self, snapshot: &str) -> Result<(), Error>;
}

/// The named volumes of a runtime that keeps them on the node.
#[async_trait]
pub trait VolumeStore: Send + Sync {
    async fn has_volume(&self, name: &str) -> Result<bool, Error>;

    /// Those whose names start with `prefix`, sorted by name.
    async fn list_volumes(&self, prefix: &str) -> Result<Vec<Volume>, Error>;

    /// Its quota is the runtime's usual one, or `max_bytes` if that is less. Also succeeds if the
    /// volume already exists.
    async fn create_volume(&self, name: &str, max_bytes: Option<u64>) -> Result<(), Error>;

    /// Also succeeds if the volume is already gone.
    async fn remove_volume(&self, name: &str) -> Result<(), Error>;
}

#[derive(Debug)]
pub struct Volume {
    pub name: String,
    pub used_bytes: u64,
    /// `None` if the volume was made with no quota.
    pub quota_bytes: Option<u64>,
}

#[derive(Debug)]
pub struct Network {
    pub namespace: OwnedFd,
    /// The addresses of a pod with a network stack of its own, as under gVisor or in a virtual
    /// machine. The namespace need not have them.
    pub own_stack: Option<Vec<IpAddr>>,
}

impl From<OwnedFd> for Network {
    fn from(namespace: OwnedFd) -> Self {
        Self { namespace, own_stack: None }
    }
}

/// Our end of the entrypoint's standard streams.
#[derive(Debug)]
pub enum Console {
    None,
    Pipes(ChildStdin, ChildStdout, ChildStderr),
    /// The master side of the sandbox's terminal.
    Terminal(OwnedFd),
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Exit {
    /// The exit code, as a shell reports it. It may be unknown for a sandbox that an earlier
    /// process started.
    pub code: Option<u8>,
    pub cause: Cause,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Cause {
    #[default]
    Ended,
    /// The kernel killed the entrypoint, or execd, at the memory limit.
    OutOfMemory,
    /// The sandbox was killed, because its files had outgrown the quota.
    DiskQuota,
    /// Someone else removed the container.
    Removed,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Handover {
    /// The other process is about to recover the sandboxes.
    Begun,
    /// It has gone, and may have removed whatever no sandbox was using.
    Failed,
    /// The sandboxes are its own.
    Done,
}

#[derive(Debug)]
pub struct RecoveredSandbox {
    pub id: String,
    /// Paused counts as running.
    pub running: bool,
}
