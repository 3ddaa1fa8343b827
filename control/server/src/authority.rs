//! The server's certificate authority. Running sandboxes trust it, so it has to outlive the process.

use std::sync::Arc;

use sandgate_egress::Authority;

use crate::{Store, VaultKey, lifecycle::Error};

const LABEL: &str = "authority";

/// Opens the stored authority, or makes the first. This is also what proves the vault key right.
pub async fn open_authority(store: &Store, key: &VaultKey) -> Result<Arc<Authority>, Error> {
    let (certificate, private_key) = match store.authority().await? {
        Some((certificate, sealed)) => {
            (certificate, String::from_utf8_lossy(&key.unseal(LABEL, &sealed)?).into_owned().into())
        }
        None => {
            let (certificate, private_key) = Authority::generate()?;
            store
                .put_authority(
                    certificate.clone(),
                    key.seal(LABEL, private_key.expose().as_bytes())?,
                )
                .await?;
            (certificate, private_key)
        }
    };
    Ok(Authority::new(certificate, &private_key)?)
}
