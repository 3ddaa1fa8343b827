//! Sandgate on Kubernetes, which schedules and stores.

#![forbid(unsafe_code)]

mod names;
mod pod;
mod reconciler;
mod resources;
mod settings;
mod watch;

pub use resources::definitions;
pub use settings::Settings;
