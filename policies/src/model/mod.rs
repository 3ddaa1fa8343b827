//! The values that policies are made of. Each is valid once it has been parsed.

pub(crate) mod address;
pub(crate) mod flow;
pub(crate) mod host;
pub(crate) mod path;
pub(crate) mod ports;
pub(crate) mod rule;
pub(crate) mod target;
