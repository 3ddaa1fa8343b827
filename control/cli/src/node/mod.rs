//! Preparing this machine and this process to run sandboxes.

pub(crate) mod disk_reserve;
pub(crate) mod keys;
pub(crate) mod listener;
pub(crate) mod memory;
pub(crate) mod preflight;
pub(crate) mod privileges;
pub(crate) mod state_lock;
pub(crate) mod workers;
