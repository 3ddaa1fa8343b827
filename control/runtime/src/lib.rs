//! Starts and stops sandboxes. A runtime knows nothing of policy: it hands over a network
//! namespace in which no code of the image has run, and execd holds the entrypoint back.
//!
//! Each module imports only from those listed below it.
//!
//! | Module | Job |
//! |---|---|
//! | `local` | The local runtime: OCI bundles on overlayfs, run by runc |
//! | `docker` | The Docker runtime |
//! | `pod` | Finds, sets up and freezes containers that a kubelet runs |
//! | `profile` | Capabilities, seccomp filter and environment, the same on every runtime |
//! | `rootfs` | What is added to an image: trust stores, directories and mounts |
//! | `disk` | Disks of a fixed size, their share of the node, and measured quotas |
//! | `kernel` | Cgroups, namespaces, mounts, loop devices, pidfds and `/proc` |
//! | `execd` | The static execd binary that this crate embeds |
//! | `model` | The traits, the spec of a sandbox, and the error |

mod disk;
mod docker;
mod execd;
mod kernel;
mod local;
mod model;
pub mod pod;
mod profile;
mod rootfs;

pub use docker::{Docker, DockerSettings, SharedImage};
pub use kernel::usage::{Controller, Usage};
pub use local::{Local, LocalSettings, is_in_host_image};
pub use model::{
    Cause, Command, Console, Credentials, Error, Exit, HOST_IMAGE, Handover, Init, Limits, Login,
    Mount, MountSource, Network, Owner, RecoveredSandbox, Runtime, SnapshotStore, Source, Spec,
    Stdio, Volume, VolumeStore,
};
pub use profile::{DEFAULT_PATH, Privileges};
pub use sandgate_images::Caller;
