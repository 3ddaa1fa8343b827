//! Sandgate on Kubernetes, which schedules and stores.

#![forbid(unsafe_code)]

mod names;
mod resources;
mod settings;
mod watch;

pub use settings::Settings;
