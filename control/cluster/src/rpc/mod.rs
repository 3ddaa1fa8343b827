//! How replicas and agents call each other: the messages, the TLS transport, its keys, and tunnels.

pub(crate) mod keys;
pub(crate) mod protocol;
pub(crate) mod transport;
pub(crate) mod tunnel;
