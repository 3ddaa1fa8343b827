//! What the gateway does for people at a browser, beyond passing bytes on.

pub(crate) mod bridge;
pub(crate) mod devtools;
pub(crate) mod page;
pub(crate) mod vnc;
