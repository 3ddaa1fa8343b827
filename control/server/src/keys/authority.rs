//! The server's certificate authority. Running sandboxes trust it, so it has to outlive the process.

use std::sync::Arc;

use sandgate_egress::{CertificateAuthority, Secret};

use crate::{
    error::Error,
    store::Store,
    vault::{SealError, VaultKey},
};

pub(crate) const LABEL: &str = "authority";

/// Opens the stored certificate authority, or generates the first. This fails under a wrong vault
/// key, so it also checks that key.
pub async fn open_authority(
    store: &Store,
    key: &VaultKey,
) -> Result<Arc<CertificateAuthority>, Error> {
    let (certificate, private_key) = match store.authority().await? {
        Some((certificate, sealed)) => (certificate, unseal(key, &sealed)?),
        None => generate(store, key).await?,
    };
    Ok(CertificateAuthority::new(certificate, &private_key)?)
}

/// Gives the authority a new certificate for the same key, and returns it.
pub async fn renew_authority(store: &Store, key: &VaultKey) -> Result<String, Error> {
    let Some((_, sealed)) = store.authority().await? else {
        return replace_authority(store, key).await;
    };
    let certificate = CertificateAuthority::renew(&unseal(key, &sealed)?)?;
    store.put_authority(certificate.clone(), sealed).await?;
    Ok(certificate)
}

/// Makes a new authority, which no running sandbox trusts, and returns its certificate.
pub async fn replace_authority(store: &Store, key: &VaultKey) -> Result<String, Error> {
    if let Some((_, sealed)) = store.authority().await? {
        // Check the key first, or the new CA would be sealed under another key than the vaults.
        unseal(key, &sealed)?;
    }
    Ok(generate(store, key).await?.0)
}

async fn generate(store: &Store, key: &VaultKey) -> Result<(String, Secret), Error> {
    let (certificate, private_key) = CertificateAuthority::generate()?;
    let sealed = key.seal(LABEL, private_key.expose().as_bytes())?;
    store.put_authority(certificate.clone(), sealed).await?;
    Ok((certificate, private_key))
}

fn unseal(key: &VaultKey, sealed: &str) -> Result<Secret, SealError> {
    Ok(String::from_utf8_lossy(&key.unseal(LABEL, sealed)?).into_owned().into())
}
