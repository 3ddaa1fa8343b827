//! Rotating the vault key. No server may be using the store meanwhile.

use super::authority;
use crate::{
    error::Error,
    store::Store,
    vault::{Vault, VaultKey},
};

/// Whether `key` opens what the store holds. Also true if nothing is sealed yet.
pub async fn is_sealed_with(store: &Store, key: &VaultKey) -> Result<bool, Error> {
    let stored = store.authority().await?;
    Ok(stored.is_none_or(|(_, sealed)| key.unseal(authority::LABEL, &sealed).is_ok()))
}

/// Seals everything under `new` in one transaction, so exactly one of the keys opens everything at
/// any moment.
pub async fn reseal(store: &Store, old: &VaultKey, new: &VaultKey) -> Result<(), Error> {
    let Some((_, sealed)) = store.authority().await? else { return Ok(()) };
    let sealed_key = new.seal(authority::LABEL, &old.unseal(authority::LABEL, &sealed)?)?;
    let mut records = Vec::new();
    for mut record in store.all().await? {
        let Some(sealed) = &record.sealed_vault else { continue };
        let vault = Vault::unseal(old, &record.id, sealed).inspect_err(|_| {
            tracing::error!(sandbox = record.id, "its vault cannot be read; delete it first");
        })?;
        record.sealed_vault = Some(vault.seal(new, &record.id)?);
        records.push(record);
    }
    Ok(store.replace_sealed(sealed_key, records).await?)
}
