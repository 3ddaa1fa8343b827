//! Every sandbox of the cluster, as a replica sees it: from its own resource, or else its batch.

use std::{collections::HashMap, sync::Arc};

use futures_util::future::try_join_all;
use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::apis::meta::v1::Time};
use kube::{Api, Client, Resource, ResourceExt, api::ListParams, core::DeserializeGuard};
use sandgate_server::{Placed, is_label};

use crate::{
    apiserver::{Namespaced, from_kubernetes},
    cache::Watched,
    crds::{BatchSandbox, Sandbox},
    error::Answer,
    records,
    rpc::keys::Keys,
    settings::Settings,
};

const PAGE: u32 = 500;

pub(crate) struct Directory {
    pub client: Client,
    pub settings: Arc<Settings>,
    pub keys: Arc<Keys>,
    pub sandboxes: Watched<Sandbox>,
    pub batches: Watched<BatchSandbox>,
    default_policy: Option<String>,
}

#[derive(Clone)]
pub(crate) enum Listing {
    Own(Arc<Sandbox>),
    /// With its place among the members.
    Member(Arc<BatchSandbox>, usize),
}

impl Directory {
    pub(crate) async fn start(
        client: Client,
        settings: Arc<Settings>,
        keys: Arc<Keys>,
        default_policy: Option<String>,
    ) -> Arc<Self> {
        let namespaces = settings.namespaces();
        let (sandboxes, batches) = tokio::join!(
            Watched::start(&client, &namespaces, <_>::default()),
            Watched::start(&client, &namespaces, <_>::default()),
        );
        Arc::new(Self { client, settings, keys, sandboxes, batches, default_policy })
    }

    pub(crate) fn api<K: Namespaced>(&self, namespace: &str) -> Api<K> {
        Api::namespaced(self.client.clone(), namespace)
    }

    /// As the watches have it, by id.
    pub(crate) fn cached(&self) -> HashMap<String, Listing> {
        combine(self.sandboxes.all(), self.batches.all())
    }

    /// As Kubernetes has it now.
    pub(crate) async fn find(&self, id: &str) -> Answer<Option<Listing>> {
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

    /// As Kubernetes has them now. `None` is the operator, who sees every namespace.
    pub(crate) async fn list(&self, tenant: Option<&str>) -> Answer<HashMap<String, Listing>> {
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
    pub(crate) fn read(&self, listing: &Listing, pod: Option<&Pod>) -> Placed {
        let (mut record, node) = match listing {
            Listing::Own(own) => (records::read(own, &self.settings).record, &own.spec.node),
            Listing::Member(batch, at) => {
                let (member, rules) =
                    (&batch.members()[*at], (&*self.settings, self.default_policy.as_deref()));
                (records::read_member(batch, member, pod, rules).record, &member.node)
            }
        };
        // With the namespace, since whoever may write resources in one can choose any name there.
        let subject = format!("{}/{}", listing.namespace(), record.id);
        record.tokens = self.keys.tokens(&subject, record.tokens.link_generation);
        Placed { record: Arc::new(record), node: node.clone() }
    }

    async fn fetch<K: Namespaced>(&self, namespace: &str, name: &str) -> Answer<Option<Arc<K>>> {
        Ok(self.api(namespace).get_opt(name).await.map_err(from_kubernetes)?.map(Arc::new))
    }

    async fn fetch_all<K: Namespaced>(&self, namespaces: &[String]) -> Answer<Vec<Arc<K>>> {
        let one = async |namespace: &String| {
            let api = Api::<DeserializeGuard<K>>::namespaced(self.client.clone(), namespace);
            let mut all = Vec::new();
            let mut params = ListParams::default().limit(PAGE);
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

impl Listing {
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

    /// Which counts, of two that have one id. Across namespaces the later is an imitation. Within
    /// one, a resource that is not placed may be a claim that is about to lose.
    fn outranks(&self, other: &Self) -> bool {
        let ((kind, created), (its_kind, its_created)) = (self.rank(), other.rank());
        match self.namespace() == other.namespace() && kind != its_kind {
            true => kind > its_kind,
            false => (created, self.version()) < (its_created, other.version()),
        }
    }

    fn rank(&self) -> (u8, Option<Time>) {
        match self {
            Self::Own(own) if records::is_unplaced(own) => (0, own.creation_timestamp()),
            Self::Own(own) => (2, own.creation_timestamp()),
            Self::Member(batch, _) => (1, batch.creation_timestamp()),
        }
    }
}

fn combine(own: Vec<Arc<Sandbox>>, batches: Vec<Arc<BatchSandbox>>) -> HashMap<String, Listing> {
    let members = batches.iter().flat_map(|batch| {
        let kept = batch.members().iter().enumerate().filter(|(_, member)| {
            let report = member.node.as_ref().and_then(|node| batch.report(node));
            report.is_none_or(|report| !report.refused.contains(&member.name))
        });
        kept.map(|(at, member)| (member.name.clone(), Listing::Member(batch.clone(), at)))
    });
    let mut all = HashMap::<String, Listing>::new();
    for (id, listing) in
        own.into_iter().map(|own| (own.name_any(), Listing::Own(own))).chain(members)
    {
        if all.get(&id).is_none_or(|other| listing.outranks(other)) {
            all.insert(id, listing);
        }
    }
    all
}
