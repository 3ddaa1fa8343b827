//! What is added to an image to make a sandbox's root file system: trust stores, directories and
//! mounts. The image is untrusted throughout.

pub(crate) mod directories;
pub(crate) mod files;
pub(crate) mod mount_targets;
pub(crate) mod nested_mounts;
pub(crate) mod patch;
pub(crate) mod pin;
pub(crate) mod trust;
