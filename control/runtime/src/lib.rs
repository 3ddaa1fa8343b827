//! Starts and stops sandboxes. A runtime knows nothing of policy: it hands over a network
//! namespace in which nothing runs yet, and starts the entrypoint when it is told to.

mod local;
mod spec;
mod trust;

use std::{error::Error as StdError, io, os::fd::OwnedFd};

use async_trait::async_trait;
pub use local::{HOST_IMAGE, Local};
pub use spec::{Execd, Limits, Mount, Spec, Stdio};
use tokio::process::{ChildStderr, ChildStdin, ChildStdout};

#[async_trait]
pub trait Runtime: Send + Sync + 'static {
    /// Prepares the sandbox and returns its network namespace, which has no link. Call
    /// [`Self::destroy`] whether or not this succeeds.
    async fn create(&self, spec: &Spec) -> Result<OwnedFd, Error>;

    /// Runs the entrypoint.
    async fn start(&self, spec: &Spec) -> Result<Console, Error>;

    /// Resolves when the sandbox is not running.
    async fn wait(&self, id: &str) -> Exit;

    /// Sends a signal to the entrypoint.
    async fn signal(&self, id: &str, signal: i32) -> Result<(), Error>;

    /// Freezes or thaws every process. Succeeds if they are that way already.
    async fn set_paused(&self, id: &str, paused: bool) -> Result<(), Error>;

    /// The end of what the entrypoint has printed, if its output is logged.
    async fn last_output(&self, id: &str) -> String;

    /// Kills the sandbox and removes all of it. Succeeds if it is already gone.
    async fn destroy(&self, id: &str) -> Result<(), Error>;

    /// Finds the sandboxes that an earlier process left, and takes over those that still run.
    async fn recover(&self) -> Result<Vec<Found>, Error>;
}

/// Our end of the entrypoint's standard streams.
#[derive(Debug)]
pub enum Console {
    None,
    Pipes(ChildStdin, ChildStdout, ChildStderr),
    /// The master side of the sandbox's terminal.
    Terminal(OwnedFd),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Exit {
    /// As a shell reports it. Unknown for a sandbox that an earlier process started.
    pub code: Option<u8>,
}

#[derive(Debug)]
pub struct Found {
    pub id: String,
    /// Paused counts as running.
    pub running: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no image {0:?}: this version has only the built-in image \"host\"")]
    UnknownImage(String),
    #[error("cannot {doing}")]
    System { doing: &'static str, source: Box<dyn StdError + Send + Sync> },
}

impl Error {
    /// `doing` completes "cannot ...".
    fn during<E: Into<io::Error>>(doing: &'static str) -> impl FnOnce(E) -> Self {
        move |source| Self::System { doing, source: Box::new(source.into()) }
    }
}
