//! The server's long-lived keys: the certificate authority's, and the vault key that seals it.

pub(crate) mod authority;
pub(crate) mod reseal;
