//! The lifecycle's part in an upgrade: it holds still while another process takes the node over,
//! and in that process it tells the draining ones of each change.

use std::{sync::Arc, time::Duration};

use data_encoding::HEXLOWER;
use ring::digest::{SHA256, digest};
use sandgate_gateway::{Backend, Route};
use sandgate_runtime::Handover;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::{Lifecycle, registry::Entry};
use crate::{error::Error, gate::Pass, handover::Terms, policy_files::FileCopy};

const POLL_INTERVAL: Duration = Duration::from_secs(1);
/// After this, what still awaits an approval is denied by the upgrade.
const APPROVAL_PATIENCE: Duration = Duration::from_secs(60);

impl Lifecycle {
    /// Keeps an upgrade waiting for as long as the pass is held. Once one has begun, this waits
    /// until it has failed.
    pub(crate) async fn enter(&self) -> Pass {
        self.gate.enter().await
    }

    /// As [`Self::enter`], for a caller who is told if the upgrade succeeds.
    pub async fn try_enter(&self) -> Result<Pass, Error> {
        tokio::select! {
            biased;
            pass = self.enter() => Ok(pass),
            () = self.stopping.cancelled() => Err(Error::Superseded),
        }
    }

    /// Of `api_keys`, the tenants' keys and the gateway's signing keys.
    pub(crate) fn key_digests(&self, api_keys: &[&str]) -> Vec<String> {
        let tenants = self.config.settings.tenants.iter();
        let theirs = tenants.flat_map(|it| it.keys.iter().map(|key| format!("{} {key}", it.name)));
        let keys = api_keys.iter().map(|key| (*key).to_owned()).chain(theirs);
        (keys.map(|key| key.into_bytes()).chain(self.gateway.key_fingerprints()))
            .map(|key| HEXLOWER.encode(digest(&SHA256, &key).as_ref()))
            .collect()
    }

    /// Does what can be done for a handover while the API is still open.
    pub(crate) async fn wind_down(&self) {
        self.pools.empty().await;
        let questions = self.questions();
        let (_, mut changes) = questions.follow();
        let all_answered = async {
            while !questions.follow().0.is_empty() {
                let _ = changes.recv().await;
            }
        };
        let _still_held = timeout(APPROVAL_PATIENCE, all_answered).await;
    }

    /// Call it once the gate is shut. Nothing of this process changes the node afterwards.
    pub(crate) async fn hold_still(&self) {
        self.detach_prepared().await;
        self.node.egress.pause_upkeep().await;
        self.node.runtime.note_handover(Handover::Begun).await;
    }

    /// Undoes [`Self::hold_still`], once the other process has gone.
    pub(crate) async fn take_back(&self) -> Result<(), Error> {
        self.node.runtime.note_handover(Handover::Failed).await;
        Ok(self.node.egress.resume().await?)
    }

    pub(super) async fn complete_takeover(self: &Arc<Self>) {
        self.predecessors.begin_drain(self.node.egress.address_settings()).await;
        // The configuration or a policy file may have changed since they read it.
        for id in self.predecessors.poll(&self.gateway).await.unwrap_or_default() {
            self.tell_predecessors(&id).await;
        }
        let this = self.clone();
        self.tasks.spawn(async move {
            let next_turn = async || {
                sleep(POLL_INTERVAL).await;
                this.enter().await
            };
            while let Some(_pass) = this.stopping.run_until_cancelled(next_turn()).await
                && this.predecessors.poll(&this.gateway).await.is_some()
            {}
        });
    }

    /// Call it after any change to the sandbox, and before the answer.
    pub(super) async fn tell_predecessors(&self, id: &str) {
        let terms = || self.sandboxes.get(id).map_or(Value::Null, |it| json!(self.terms(&it)));
        self.predecessors.tell(id, terms).await;
    }

    fn terms(&self, entry: &Entry) -> Option<Terms> {
        let record = Arc::unwrap_or_clone(entry.record());
        let (tenant, file) = (record.policy_tenant(), record.policy_file.as_deref());
        let is_closed = self.config.has_lost_tenant(&record)
            || self.config.catalog().deny_all_reason(tenant, file).is_some()
            || entry.reload_error.lock().is_some();
        let copies = (self.config.files(&record).into_iter())
            .map(|(role, loaded)| Some(FileCopy::of(role, &*loaded?)));
        let settings = &self.config.settings;
        let endpoints = settings.resolvers.iter().map(|listed| listed.resolver.endpoint());
        let usable = endpoints.filter(|endpoint| settings.resolver(endpoint, tenant).is_some());
        let Route { access, ports, .. } = self.config.route(&record, Backend::Stopped);
        let terms = Terms {
            files: copies.collect::<Option<_>>().filter(|_| !is_closed),
            resolvers: usable.map(ToString::to_string).collect(),
            record,
            access,
            ports,
        };
        terms.record.status.state.is_alive().then_some(terms)
    }
}
