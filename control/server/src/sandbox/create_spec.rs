//! A create request that has been validated, and the record that follows from it.

use std::collections::BTreeMap;

use jiff::Timestamp;
use sandgate_gateway::Tokens;
use sandgate_policies::NetworkPolicy;
use sandgate_runtime::{Credentials, Mount};

use super::{Claim, Start};
use crate::{
    error::Error,
    fleet::Placement,
    model::{
        hook::Hook,
        random::{new_id, new_token},
        record,
        record::{Extras, Record, SnapshotSource, Status},
        settings::Settings,
    },
    policy_files::Catalog,
};

const MAX_METADATA: usize = 1024;

pub(crate) struct Order {
    pub basis: Basis,
    pub entrypoint: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub pre_start: Option<Hook>,
    pub metadata: BTreeMap<String, String>,
    pub mounts: Vec<Mount>,
    pub claims: Vec<Claim>,
    pub expires_at: Option<Timestamp>,
    pub network_policy: Option<NetworkPolicy>,
    pub policy_file: Option<String>,
    pub secure_access: bool,
    /// Whether the request had `resourceLimits`, even an empty one.
    pub has_limits: bool,
    /// That of its snapshot, once the snapshot has been looked up.
    pub source: Option<SnapshotSource>,
    pub extras: Extras,
}

pub enum Basis {
    Image(String, Option<Credentials>),
    Snapshot(String),
    Pool { name: String, image: Option<String> },
}

impl Order {
    pub(crate) fn into_placement(
        self,
        settings: &Settings,
        catalog: &Catalog,
        runtime: &str,
    ) -> Result<Placement, Error> {
        check_metadata_size(&self.metadata, 0)?;
        let mut record = Record {
            id: new_id(),
            image: match &self.basis {
                Basis::Image(reference, _) => reference.clone(),
                _ => String::new(),
            },
            entrypoint: self.entrypoint.clone(),
            metadata: self.metadata,
            created_at: record::now(),
            expires_at: self.expires_at,
            status: Status::starting(),
            network_policy: self.network_policy,
            policy_file: self.policy_file,
            sealed_vault: None,
            secure_access: self.secure_access,
            tokens: Tokens::new(new_token(), new_token(), new_token()),
            extras: Extras { runtime: Some(runtime.into()), ..self.extras },
            last_output: String::new(),
        };
        let tenant = record.extras.tenant.as_deref().and_then(|name| settings.tenant(name));
        // A tenant gets the default file only by giving no policy at all.
        if let Some(name) = &record.policy_file
            && !(catalog.has(name) && tenant.is_none_or(|tenant| tenant.policies.contains(name)))
        {
            return Err(Error::UnknownPolicy(name.clone()));
        }
        if let Some(source) = &self.source {
            source.pass_on(&mut record, settings, catalog)?;
        }
        if record.network_policy.is_none() && record.policy_file.is_none() {
            record.policy_file = catalog.default_name().map(str::to_owned);
        }
        let (tenant, file) = (record.policy_tenant(), record.policy_file.as_deref());
        if let Some(cause) = catalog.closure(tenant, file) {
            return Err(Error::UnusablePolicy(cause));
        }
        let env = settings.env.clone().into_iter().chain(self.env).collect();
        let start = Start { entrypoint: self.entrypoint, env, pre_start: self.pre_start };
        Ok(Placement { record, basis: self.basis, start, mounts: self.mounts, claims: self.claims })
    }
}

impl Catalog {
    /// For a record that did not come from an order: whether its owner may use the file it names.
    pub(super) fn permit(&self, settings: &Settings, record: &Record) -> Result<(), Error> {
        let Some(name) = &record.policy_file else { return Ok(()) };
        let is_usable = self.has(name) && self.may_use(settings, record);
        if is_usable { Ok(()) } else { Err(Error::UnknownPolicy(name.clone())) }
    }

    /// Whether its tenant may pick its policy file, which need not exist.
    pub fn may_use(&self, settings: &Settings, record: &Record) -> bool {
        let tenant = record.policy_tenant().and_then(|name| settings.tenant(name));
        record.policy_file.as_ref().is_none_or(|name| {
            self.default_name() == Some(name)
                || tenant.is_none_or(|tenant| tenant.policies.contains(name))
        })
    }
}

/// `present` is the number of keys before the change. A sandbox that an earlier version let past
/// the limit can still be edited, but cannot grow.
pub(super) fn check_metadata_size(
    metadata: &BTreeMap<String, String>,
    present: usize,
) -> Result<(), Error> {
    if metadata.len() > MAX_METADATA.max(present) {
        return Err(Error::TooMuchMetadata(MAX_METADATA));
    }
    Ok(())
}
