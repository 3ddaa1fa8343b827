//! A sandbox's egress rules and secrets, gathered from the policy files and from its record.

use std::sync::Arc;

use sandgate_egress::{Grants, HeaderResolver};
use sandgate_policies::{Layer, NetworkPolicy, ResolverEndpoint};

use super::OperatorConfig;
use crate::{
    error::Error,
    model::record::Record,
    policy_files::{LoadedFile, Role, combine},
    vault::{Vault, VaultKey},
};

impl OperatorConfig {
    /// `key` unseals the record's vault.
    pub(crate) fn grants(&self, record: &Record, key: &VaultKey) -> Result<Grants, Error> {
        if self.has_lost_tenant(record) {
            return Ok(Grants::closed("the tenant is no longer configured"));
        }
        let resolver_at = |it: &_| self.settings.resolver(it, record.policy_tenant());
        grants_under(self.files(record), record, key, resolver_at)
    }

    pub(crate) fn has_lost_tenant(&self, record: &Record) -> bool {
        record.policy_tenant().is_some_and(|name| self.settings.tenant(name).is_none())
    }

    /// The variables and placeholders that a new sandbox would get from the record's files.
    pub(crate) fn placeholders(&self, record: &Record) -> Vec<(String, String)> {
        let files = self.files(record).into_iter().filter_map(|(_, loaded)| loaded);
        files.flat_map(|loaded| loaded.grants.placeholders()).collect()
    }

    /// The policy files that apply to the sandbox. A file that is not listed for its tenant, such
    /// as the default file, applies without its secrets.
    pub(crate) fn files(&self, record: &Record) -> Vec<(Role, Option<Arc<LoadedFile>>)> {
        let mut files = self.catalog().files_of(record);
        let Some(name) = record.policy_tenant() else { return files };
        let listed = self.settings.tenant(name).map_or(&[][..], |tenant| &tenant.policies);
        for (role, loaded) in &mut files {
            if matches!(role, Role::Named(file) if !listed.contains(file)) {
                *loaded = loaded.as_deref().map(LoadedFile::without_secrets).map(Arc::new);
            }
        }
        files
    }
}

/// The record's own rules, approvals and vault, together with `files`.
pub(crate) fn grants_under(
    files: Vec<(Role, Option<Arc<LoadedFile>>)>,
    record: &Record,
    key: &VaultKey,
    resolver_at: impl Fn(&ResolverEndpoint) -> Option<Arc<HeaderResolver>>,
) -> Result<Grants, Error> {
    let mut own = record.network_policy.as_ref().map(NetworkPolicy::compile).transpose()?;
    if record.policy_tenant().is_some() {
        own = own.map(Layer::into_tenant_rules);
    }
    let mut grants = combine(files, own.map(Grants::from));
    for binding in &mut grants.bindings {
        *binding = binding.clone().for_placeholders(&record.placeholders);
    }
    grants.approvals.clone_from(&record.approvals);
    grants.membership = record.membership()?;
    if let Some(vault) = Vault::of(record, key)? {
        grants.bindings.extend(vault.compile(resolver_at)?);
    }
    Ok(grants)
}
