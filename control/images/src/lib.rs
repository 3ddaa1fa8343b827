//! The local runtime's store of OCI images.
