//! The connections that stay with a process after it has handed the node over. It changes nothing
//! on the node, and only closes what the new process's terms no longer allow.

use std::{
    collections::{BTreeMap, HashMap},
    io,
    sync::Arc,
};

use futures_util::future::join_all;
use sandgate_egress::{Grants, Rules};
use sandgate_gateway::{Backend, Route};
use sandgate_runtime::Handover;
use serde_json::Value;

use super::Lifecycle;
use crate::{
    error::chain,
    handover::{Open, Terms},
    model::record::State,
    node::Attachment,
    operator::grants_under,
    policy_files::{FileCopy, LoadedFile, Role},
};

pub(crate) struct Leftovers {
    lifecycle: Arc<Lifecycle>,
    sandboxes: HashMap<String, Attachment>,
    /// The copy that was last sent of each file, and what it loaded as.
    files: BTreeMap<Role, (FileCopy, Arc<LoadedFile>)>,
}

impl Leftovers {
    /// Ends the lifecycle's work for good. Its gate must be shut.
    pub(crate) async fn of(lifecycle: Arc<Lifecycle>) -> Self {
        lifecycle.stopping.cancel();
        lifecycle.predecessors.close().await;
        lifecycle.node.runtime.note_handover(Handover::Done).await;
        lifecycle.node.egress.begin_drain();
        let entries = lifecycle.sandboxes.entries().into_iter();
        let sandboxes = entries
            .filter_map(|entry| {
                Some((entry.record().id.clone(), entry.published.lock().upgrade()?))
            })
            .collect();
        Self { lifecycle, sandboxes, files: BTreeMap::new() }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.sandboxes.is_empty()
    }

    /// Forgets the sandboxes that have no connection here, and lists the others.
    pub(crate) async fn survey(&mut self) -> Open {
        let mut open = Open { sandboxes: Vec::new(), in_use: Vec::new() };
        for (id, attachment) in self.sandboxes.clone() {
            let is_in_use = self.lifecycle.gateway.activity(&id).is_some_and(|it| it.open() > 0);
            if is_in_use {
                open.in_use.push(id.clone());
            }
            if is_in_use || attachment.is_connected() {
                open.sandboxes.push(id);
            } else {
                self.forget(&id).await;
            }
        }
        open
    }

    pub(crate) async fn apply(&mut self, id: &str, terms: Value) {
        if let Err(error) = self.try_apply(id, terms).await {
            let cause = chain(&error);
            tracing::warn!(
                sandbox = id,
                "closing its connections from before the upgrade: {cause}"
            );
            self.forget(id).await;
        }
    }

    /// Resets every connection from a sandbox.
    pub(crate) async fn disconnect(&self) {
        let egress = &self.lifecycle.node.egress;
        join_all(self.sandboxes.values().map(|attachment| egress.disconnect(attachment))).await;
    }

    /// Stores the refresh tokens and the flows that only this process has.
    pub(crate) async fn finish(self) {
        if let Err(error) = self.lifecycle.node.egress.stop().await {
            tracing::error!("{}", chain(&error));
        }
        self.lifecycle.flows.flush().await;
    }

    async fn try_apply(&mut self, id: &str, terms: Value) -> io::Result<()> {
        let Some(attachment) = self.sandboxes.get(id).cloned() else { return Ok(()) };
        let Some(terms) = serde_json::from_value::<Option<Terms>>(terms)? else {
            self.forget(id).await;
            return Ok(());
        };
        let rules = self.rules(&terms).await?;
        let Lifecycle { node, gateway, config, .. } = &*self.lifecycle;
        node.egress.apply(&attachment, rules).await.map_err(io::Error::other)?;
        let backend = match terms.record.status.state {
            State::Running => Backend::Ready(node.dialer(attachment)),
            _ => Backend::Paused,
        };
        let route = config.route(&terms.record, backend);
        gateway.publish(id, Route { access: terms.access, ports: terms.ports, ..route });
        Ok(())
    }

    async fn rules(&mut self, Terms { record, files, resolvers, .. }: &Terms) -> io::Result<Rules> {
        let mut grants = Grants::closed("the new server denies it everything");
        if let Some(copies) = files {
            let files = copies.iter().map(|copy| Ok((copy.role.clone(), Some(self.load(copy)?))));
            let files = files.collect::<io::Result<_>>()?;
            let Lifecycle { config, vault_key, .. } = &*self.lifecycle;
            let resolver_at = |endpoint: &_| {
                let known = config.settings.resolver(endpoint, None);
                known.filter(|_| resolvers.contains(&endpoint.to_string()))
            };
            grants =
                grants_under(files, record, vault_key, resolver_at).map_err(io::Error::other)?;
        }
        self.lifecycle.node.egress.compile(grants).await.map_err(io::Error::other)
    }

    fn load(&mut self, copy: &FileCopy) -> io::Result<Arc<LoadedFile>> {
        if let Some((_, loaded)) = self.files.get(&copy.role).filter(|(known, _)| known == copy) {
            return Ok(loaded.clone());
        }
        let loaded = Arc::new(copy.load()?);
        self.files.insert(copy.role.clone(), (copy.clone(), loaded.clone()));
        Ok(loaded)
    }

    async fn forget(&mut self, id: &str) {
        self.lifecycle.gateway.withdraw(id);
        if let Some(attachment) = self.sandboxes.remove(id) {
            self.lifecycle.node.egress.disconnect(&attachment).await;
        }
    }
}
