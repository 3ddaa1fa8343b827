//! Local copies of Kubernetes objects, which watches keep up to date.

mod sandboxes;
mod watch;

pub(crate) use sandboxes::{SandboxCache, SandboxEntry};
pub(crate) use watch::{Backoff, WatchCache, watch_role};
