//! Changing a running sandbox's policy or vault: compile, store, enforce, and only then publish.

use std::sync::Arc;

use sandgate_egress::Rules;
use sandgate_policies::{Effective, NetworkPolicy, Policy};
use serde_json::Value;
use tokio::task::spawn_blocking;

use super::{Held, Lifecycle, own_policy};
use crate::{
    error::Error,
    model::{record::Record, rule_edit::RuleEdit},
    vault::{Vault, VaultError},
};

impl Lifecycle {
    /// What the sandbox's own rules and the operator's files open together.
    pub(crate) async fn effective_policy(&self, id: &str) -> Result<Effective, Error> {
        let entry = self.entry(id)?;
        let (record, link) = (entry.record(), entry.reachable.lock().upgrade());
        let policy = match link {
            Some(link) => link.policy(),
            None => Arc::new(self.rules(&record).await?.policy().clone()),
        };
        summarise(policy, own_policy(&record)).await
    }

    /// Edits the sandbox's own rules, and returns the outcome once it is on disk and in force.
    pub(crate) async fn edit_policy(
        self: &Arc<Self>,
        id: &str,
        edit: RuleEdit,
    ) -> Result<Effective, Error> {
        let change = self.change(id, async move |this, held| {
            let link = held.link.clone().ok_or(Error::NotRunning)?;
            let old = held.entry.record();
            let own = edit.applied_to(&own_policy(&old))?;
            let new = Record { network_policy: Some(own.clone()), ..Record::clone(&old) };
            let rules = this.rules(&new).await?;
            let check = move || {
                let file = old.policy_file.as_deref();
                edit.check(&own_policy(&old), rules.policy(), file).map(|()| rules)
            };
            let rules = spawn_blocking(check).await.map_err(|_| Error::Interrupted)??;
            this.enforce(&held, new, rules).await.map(|()| (link.policy(), own))
        });
        let (policy, own) = change.await?;
        summarise(policy, own).await
    }

    /// As [`Self::edit_policy`]. Returns what a caller may see of the new vault, if there is one.
    pub(crate) async fn edit_vault(
        self: &Arc<Self>,
        id: &str,
        edit: impl FnOnce(Option<Vault>) -> Result<Option<Vault>, VaultError> + Send + 'static,
    ) -> Result<Option<Value>, Error> {
        self.change(id, async move |this, held| {
            let old = held.entry.record();
            let vault = edit(this.vault_of(&old)?)?;
            let sealed_vault =
                vault.as_ref().map(|vault| vault.seal(&this.key, &old.id)).transpose()?;
            let new = Record { sealed_vault, ..Record::clone(&old) };
            let rules = this.rules(&new).await?;
            vault.iter().try_for_each(|vault| vault.check_hosts(rules.policy()))?;
            this.enforce(&held, new, rules).await.map(|()| vault.as_ref().map(Vault::describe))
        })
        .await
    }

    pub(super) async fn rules(&self, record: &Record) -> Result<Rules, Error> {
        Ok(self.egress.compile(self.grants(record)?).await?)
    }

    pub(super) async fn enforce(
        &self,
        held: &Held,
        new: Record,
        rules: Rules,
    ) -> Result<(), Error> {
        let link = held.link.as_ref().ok_or(Error::NotRunning)?;
        self.ledger.put(&new).await?;
        if let Err(error) = self.egress.apply(link, rules).await {
            self.ledger.put(&held.entry.record()).await?;
            return Err(error.into());
        }
        held.entry.record.send_replace(Arc::new(new));
        *held.entry.stale.lock() = None;
        Ok(())
    }
}

/// Off the async threads, since the files may list 100,000 targets.
async fn summarise(policy: Arc<Policy>, own: NetworkPolicy) -> Result<Effective, Error> {
    spawn_blocking(move || policy.effective(&own)).await.map_err(|_| Error::Interrupted)
}
