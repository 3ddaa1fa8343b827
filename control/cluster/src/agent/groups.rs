//! Tells this node's sandboxes who is in their groups, on whichever node.

use std::{cmp::Reverse, collections::HashSet, sync::Arc, time::Duration};

use k8s_openapi::api::core::v1::Pod;
use kube::{Client, ResourceExt, runtime::watcher};
use sandgate_egress::Egress;
use sandgate_policies::Member;
use sandgate_server::chain;
use tokio::time::{sleep, timeout};

use super::Agent;
use crate::{
    cache::WatchCache,
    error::{ApiResult, unavailable},
    labels, pod,
    rpc::protocol::GroupChange,
    settings::Settings,
};

/// Several confirmations may fail before the lease ends.
const CONFIRM_PERIOD: Duration = Duration::from_secs(Egress::MEMBERS_LEASE.as_secs() / 6);
/// How long a replica's request waits for the watch to show its change.
const WATCH_TIMEOUT: Duration = Duration::from_secs(10);

/// The cluster's pods that are in a group.
pub(super) struct GroupPods {
    pods: WatchCache<Pod>,
    settings: Arc<Settings>,
    /// Held from reading the members to enforcing them, so that older ones cannot replace newer.
    turn: tokio::sync::Mutex<()>,
}

impl GroupPods {
    pub(super) async fn start(client: &Client, settings: Arc<Settings>) -> Self {
        let selector = format!("{},{}", labels::having_role(labels::SANDBOX), labels::GROUP);
        let config = watcher::Config::default().labels(&selector);
        let pods = WatchCache::start(client, &settings.namespaces(), config).await;
        Self { pods, settings, turn: <_>::default() }
    }

    /// Of two pods with one address, the older has lost it, and its status is only late.
    pub(super) fn members(&self) -> Vec<Member> {
        let mut pods = self.pods.all();
        pods.sort_by_cached_key(|pod| Reverse((pod.creation_timestamp(), pod.name_any())));
        let mut seen = HashSet::new();
        let members = pods.iter().filter_map(|pod| pod::group::member(pod, &self.settings));
        members.filter(|member| seen.insert(member.address)).collect()
    }

    fn shows(&self, GroupChange { of, has_joined }: &GroupChange) -> bool {
        let pod = self.pods.get(&of.namespace, &of.name);
        let Some(member) = pod.and_then(|pod| pod::group::member(&pod, &self.settings)) else {
            return !has_joined;
        };
        *has_joined && !self.members().iter().any(|it| pod::group::are_namesakes(it, &member))
    }
}

impl Agent {
    pub(super) async fn follow_groups(self: Arc<Self>) {
        let mut changes = self.groups.pods.changes();
        loop {
            if let Err(error) = self.enforce_members().await {
                tracing::error!("some members of a group stay closed: {}", chain(&error));
            }
            let _ = changes.changed().await;
        }
    }

    /// A watch is silent both when nothing changes and when the node is cut off. So the members count
    /// as current only while the apiserver answers, and does not refuse the watch.
    pub(super) async fn confirm_groups(self: Arc<Self>) {
        loop {
            sleep(CONFIRM_PERIOD).await;
            if self.lifecycle.list().iter().all(|record| record.group().is_none()) {
                continue;
            }
            let confirmed = match timeout(CONFIRM_PERIOD, self.client.apiserver_version()).await {
                Ok(Ok(_)) if self.groups.pods.is_failing() => {
                    Err(unavailable("the watch of their pods is failing"))
                }
                Ok(Ok(_)) => self.lifecycle.confirm_members().await,
                _ => Err(unavailable("the apiserver does not answer")),
            };
            if let Err(error) = confirmed {
                tracing::warn!("groups will soon take no new flows: {}", chain(&error));
            }
        }
    }

    /// Returns once `change` is in force on this node.
    pub(super) async fn await_group_change(&self, change: &GroupChange) -> ApiResult<()> {
        let mut changes = self.groups.pods.changes();
        let shown = timeout(WATCH_TIMEOUT, async {
            while !self.groups.shows(change) {
                let _ = changes.changed().await;
            }
        });
        let node = &self.view.node;
        let late = |_| unavailable(format!("the node {node} has not heard of the group's change"));
        shown.await.map_err(late)?;
        self.enforce_members().await?;
        // Only a pod that has joined proves that the watch is current.
        if change.has_joined { self.lifecycle.confirm_members().await } else { Ok(()) }
    }

    async fn enforce_members(&self) -> ApiResult<()> {
        let _turn = self.groups.turn.lock().await;
        self.lifecycle.set_members(self.groups.members()).await
    }
}
