//! Local copies of Kubernetes objects, which watches keep up to date.

mod sandboxes;
mod watch;

pub(crate) use sandboxes::{Directory, Listing};
pub(crate) use watch::{Backoff, Watched, watch_role};
