//! All that the operator's files and a sandbox's record let it do.

use std::sync::Arc;

use sandgate_egress::Grants;
use sandgate_policies::{Action, Layer, NetworkPolicy};

use super::Lifecycle;
use crate::{
    error::Error,
    model::{record::Record, settings::Settings},
    policy_files::{Catalog, Loaded, Role, combine},
    vault::{Vault, VaultKey},
};

impl Lifecycle {
    pub(super) fn grants(&self, record: &Record) -> Result<Grants, Error> {
        grants(&self.settings, &self.catalog(), &self.key, record)
    }

    pub(crate) fn files(&self, record: &Record) -> Vec<(Role, Option<Arc<Loaded>>)> {
        files_for(&self.settings, &self.catalog(), record)
    }

    pub(crate) fn vault_of(&self, record: &Record) -> Result<Option<Vault>, Error> {
        unseal(&self.key, record)
    }
}

/// The sandbox's `networkPolicy`. One that was created without it has no rules of its own.
pub(crate) fn own_policy(record: &Record) -> NetworkPolicy {
    let unrestricted = || NetworkPolicy { default_action: Action::Allow, egress: Vec::new() };
    record.network_policy.clone().unwrap_or_else(unrestricted)
}

pub(super) fn files(catalog: &Catalog, record: &Record) -> Vec<(Role, Option<Arc<Loaded>>)> {
    catalog.applying(record.policy_tenant(), record.policy_file.as_deref())
}

pub(super) fn grants(
    settings: &Settings,
    catalog: &Catalog,
    key: &VaultKey,
    record: &Record,
) -> Result<Grants, Error> {
    let mut own = record.network_policy.as_ref().map(NetworkPolicy::compile).transpose()?;
    if let Some(name) = record.policy_tenant() {
        if settings.tenant(name).is_none() {
            return Ok(Grants::closed("the tenant is no longer configured"));
        }
        own = own.map(Layer::into_guardrail).transpose()?;
    }
    let mut grants = combine(files_for(settings, catalog, record), own.map(Grants::from));
    let vault = unseal(key, record)?.map(|vault| vault.compile()).transpose()?;
    grants.bindings.extend(vault.into_iter().flatten());
    Ok(grants)
}

/// A file that is not listed for a tenant, such as the default one, lends it no secret.
fn files_for(
    settings: &Settings,
    catalog: &Catalog,
    record: &Record,
) -> Vec<(Role, Option<Arc<Loaded>>)> {
    let mut files = files(catalog, record);
    let Some(name) = record.policy_tenant() else { return files };
    let listed = settings.tenant(name).map_or(&[][..], |tenant| &tenant.policies);
    for (role, loaded) in &mut files {
        if matches!(role, Role::Named(file) if !listed.contains(file)) {
            *loaded = loaded.as_deref().map(Loaded::without_secrets).map(Arc::new);
        }
    }
    files
}

fn unseal(key: &VaultKey, record: &Record) -> Result<Option<Vault>, Error> {
    record.sealed_vault.as_ref().map(|sealed| Vault::unseal(key, &record.id, sealed)).transpose()
}
