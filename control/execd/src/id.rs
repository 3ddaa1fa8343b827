//! Names for commands, sessions and contexts.

use std::io;

use crate::api::{ApiError, Context};

pub(crate) fn random() -> Result<String, ApiError> {
    let mut id = [0; 16];
    let filled = getrandom::fill(&mut id).map_err(|cause| io::Error::other(cause.to_string()));
    filled.cannot("make an id")?;
    Ok(format!("{:032x}", u128::from_ne_bytes(id)))
}
