//! A replica's view of every sandbox. Each comes from its own `Sandbox` resource, or else from the
//! `BatchSandbox` that lists it.

use std::{collections::HashMap, sync::Arc};

use futures_util::future::try_join_all;
use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::Time};
use kube::{Api, Client, Resource, ResourceExt, api::ListParams, core::DeserializeGuard};
use sandgate_server::{ScheduledSandbox, is_label};

use crate::{
    apiserver::{Namespaced, from_kubernetes},
    cache::WatchCache,
    crds::{BatchSandbox, Sandbox},
    error::ApiResult,
    records,
    rpc::keys::Keys,
    settings::Settings,
};

const PAGE_SIZE: u32 = 500;

pub(crate) struct SandboxCache {
    pub client: Client,
    pub settings: Arc<Settings>,
    pub keys: Arc<Keys>,
    pub sandboxes: WatchCache<Sandbox>,
    pub batches: WatchCache<BatchSandbox>,
    default_policy: Option<String>,
}

#[derive(Clone)]
pub(crate) enum SandboxEntry {
    Own(Arc<Sandbox>),
    /// The batch, and the sandbox's index among its members.
    Member(Arc<BatchSandbox>, usize),
}

impl SandboxCache {
    pub(crate) async fn start(
        client: Client,
        settings: Arc<Settings>,
        keys: Arc<Keys>,
        default_policy: Option<String>,
    ) -> Arc<Self> {
        let namespaces = settings.namespaces();
        let (sandboxes, batches) = tokio::join!(
            WatchCache::start(&client, &namespaces, <_>::default()),
            WatchCache::start(&client, &namespaces, <_>::default()),
        );
        Arc::new(Self { client, settings, keys, sandboxes, batches, default_policy })
    }

    pub(crate) fn api<K: Namespaced>(&self, namespace: &str) -> Api<K> {
        Api::namespaced(self.client.clone(), namespace)
    }

    /// Every sandbox by id, from the caches.
    pub(crate) fn cached(&self) -> HashMap<String, SandboxEntry> {
        combine(self.sandboxes.all(), self.batches.all())
    }

    /// Reads one sandbox from the apiserver, bypassing the caches.
    pub(crate) async fn find(&self, id: &str) -> ApiResult<Option<SandboxEntry>> {
        if !is_label(id, 63) {
            return Ok(None);
        }
        let mut namespaces = self.settings.namespaces();
        let holds = |namespace: &&String| self.sandboxes.get(namespace, id).is_some();
        let known: Vec<_> = namespaces.iter().filter(holds).cloned().collect();
        if !known.is_empty() {
            namespaces = known;
        }
        let own =
            try_join_all(namespaces.iter().map(|namespace| self.fetch(namespace, id))).await?;
        let mut batches = Vec::new();
        for batch in self.batches_with(id) {
            batches.extend(
                self.fetch(&batch.namespace().unwrap_or_default(), &batch.name_any()).await?,
            );
        }
        Ok(combine(own.into_iter().flatten().collect(), batches).remove(id))
    }

    /// Lists a tenant's sandboxes from the apiserver. `None` is the operator, who sees every
    /// namespace.
    pub(crate) async fn list(
        &self,
        tenant: Option<&str>,
    ) -> ApiResult<HashMap<String, SandboxEntry>> {
        let namespaces = match tenant {
            Some(_) => vec![self.settings.namespace_of(tenant).to_owned()],
            None => self.settings.namespaces(),
        };
        let (own, batches) =
            tokio::try_join!(self.fetch_all(&namespaces), self.fetch_all(&namespaces))?;
        Ok(combine(own, batches))
    }

    pub(crate) fn batches_with(&self, id: &str) -> Vec<Arc<BatchSandbox>> {
        let mut batches = self.batches.all();
        batches.retain(|batch| batch.members().iter().any(|member| member.name == id));
        batches
    }

    /// A member's image and entrypoint are known only from its pod.
    pub(crate) fn read(&self, entry: &SandboxEntry, pod: Option<&Pod>) -> ScheduledSandbox {
        let (mut record, node) = match entry {
            SandboxEntry::Own(own) => (records::read(own, &self.settings).record, &own.spec.node),
            SandboxEntry::Member(batch, at) => {
                let member = &batch.members()[*at];
                let default_policy = self.default_policy.as_deref();
                (
                    records::read_member(batch, member, pod, &self.settings, default_policy).record,
                    &member.node,
                )
            }
        };
        // Tokens derive from the namespace too, since whoever may write resources in one namespace
        // can choose any name there.
        let subject = format!("{}/{}", entry.namespace(), record.id);
        record.tokens = self.keys.tokens(&subject, record.tokens.link_generation);
        ScheduledSandbox { record: Arc::new(record), node: node.clone() }
    }

    async fn fetch<K: Namespaced>(&self, namespace: &str, name: &str) -> ApiResult<Option<Arc<K>>> {
        Ok(self.api(namespace).get_opt(name).await.map_err(from_kubernetes)?.map(Arc::new))
    }

    async fn fetch_all<K: Namespaced>(&self, namespaces: &[String]) -> ApiResult<Vec<Arc<K>>> {
        let one = async |namespace: &String| {
            let api = Api::<DeserializeGuard<K>>::namespaced(self.client.clone(), namespace);
            let mut all = Vec::new();
            let mut params = ListParams::default().limit(PAGE_SIZE);
            loop {
                let page = api.list(&params).await?;
                all.extend(page.items.into_iter().filter_map(|item| item.0.ok()).map(Arc::new));
                match page.metadata.continue_.filter(|token| !token.is_empty()) {
                    Some(token) => params = params.continue_token(&token),
                    None => return Ok(all),
                }
            }
        };
        let each: Vec<_> = namespaces.iter().map(one).collect();
        Ok(try_join_all(each).await.map_err(from_kubernetes)?.concat())
    }
}

impl SandboxEntry {
    pub(crate) fn namespace(&self) -> &str {
        let meta = match self {
            Self::Own(own) => own.meta(),
            Self::Member(batch, _) => batch.meta(),
        };
        meta.namespace.as_deref().unwrap_or_default()
    }

    pub(crate) fn version(&self) -> u64 {
        match self {
            Self::Own(own) => records::version(&**own),
            Self::Member(batch, _) => records::version(&**batch),
        }
    }

    /// Decides between two entries with one id. Across namespaces the older wins, since the newer
    /// may be an impersonation. Within one, an unscheduled `Sandbox` loses to a batch, since it may
    /// be a claim that is about to fail.
    fn outranks(&self, other: &Self) -> bool {
        let ((kind, created), (its_kind, its_created)) = (self.rank(), other.rank());
        match self.namespace() == other.namespace() && kind != its_kind {
            true => kind > its_kind,
            false => (created, self.version()) < (its_created, other.version()),
        }
    }

    fn rank(&self) -> (u8, Option<Time>) {
        match self {
            Self::Own(own) if records::is_unscheduled(own) => (0, own.creation_timestamp()),
            Self::Own(own) => (2, own.creation_timestamp()),
            Self::Member(batch, _) => (1, batch.creation_timestamp()),
        }
    }
}

fn combine(
    own: Vec<Arc<Sandbox>>,
    batches: Vec<Arc<BatchSandbox>>,
) -> HashMap<String, SandboxEntry> {
    let members = batches.iter().flat_map(|batch| {
        let kept = batch.members().iter().enumerate().filter(|(_, member)| {
            let report = member.node.as_ref().and_then(|node| batch.report(node));
            report.is_none_or(|report| !report.refused.contains(&member.name))
        });
        kept.map(|(at, member)| (member.name.clone(), SandboxEntry::Member(batch.clone(), at)))
    });
    let mut all = HashMap::<String, SandboxEntry>::new();
    for (id, entry) in
        own.into_iter().map(|own| (own.name_any(), SandboxEntry::Own(own))).chain(members)
    {
        if all.get(&id).is_none_or(|other| entry.outranks(other)) {
            all.insert(id, entry);
        }
    }
    all
}
