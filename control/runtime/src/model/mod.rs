//! The types that the runtimes share with their callers.

mod error;
mod login;
mod runtime;
mod spec;

pub use error::Error;
pub(crate) use error::blocking;
pub use login::{Login, Owner};
pub use runtime::{
    Cause, Console, Exit, Handover, Network, RecoveredSandbox, Runtime, SnapshotStore, Volume,
    VolumeStore,
};
pub use spec::{
    Command, Credentials, HOST_IMAGE, Init, Limits, Mount, MountSource, Source, Spec, Stdio,
};
