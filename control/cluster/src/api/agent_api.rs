//! What agents ask of an API replica. RBAC cannot tie a right to a node, so agents may write nothing
//! and read no Secret. They come here, and each is heard only about its own node.

use std::sync::Arc;

use axum::{
    Json, Router,
    extract::{DefaultBodyLimit, FromRequestParts, State},
    routing::post,
};
use futures_util::{StreamExt, TryStreamExt, stream};
use http::{StatusCode, header, request::Parts};
use k8s_openapi::{
    ByteString,
    api::core::v1::{Pod, Secret},
    apimachinery::pkg::apis::meta::v1::{Condition, Time},
    jiff::Timestamp,
};
use kube::{
    Resource, ResourceExt,
    api::{ListParams, Patch},
};
use sandgate_server::{ApiError, Error};
use serde_json::json;

use super::{Replica, service_range, token_review::Reviewer, vault_name};
use crate::{
    apiserver::{Namespaced, from_kubernetes, gone_is_fine, unless_it_exists},
    crds::{BatchSandbox, Sandbox, SandboxSpec},
    error::{Answer, refusal, unavailable},
    labels, pod, records,
    rpc::{
        protocol::{Enrolment, Finding, Name, Report, Save, Vaults, hub},
        transport::MAX_MESSAGE,
    },
};

const VAULT_FIELD: &str = "sealed";
const READS_AT_ONCE: usize = 16;
const ATTEMPTS: usize = 8;

pub(crate) struct Hub {
    replica: Arc<Replica>,
    reviewer: Reviewer,
}

/// The one that calls.
struct Node(String);

type Shared = State<Arc<Hub>>;
type Reply<T = ()> = Result<Json<T>, ApiError>;

impl Hub {
    pub(crate) fn routes(replica: Arc<Replica>, service_account: &str) -> Router {
        let reviewer = Reviewer::new(&replica.directory.client, service_account);
        Router::new()
            .route(hub::ENROL, post(enrol))
            .route(hub::VAULTS, post(vaults))
            .route(hub::SAVE, post(save))
            .route(hub::REMOVE, post(remove))
            .route(hub::APPLIED, post(applied))
            .route(hub::ENFORCED, post(enforced))
            .route(hub::REPORT, post(report))
            .layer(DefaultBodyLimit::max(MAX_MESSAGE))
            .with_state(Arc::new(Self { replica, reviewer }))
    }

    /// Whether the node has a sandbox's pod of that name.
    async fn hosts(&self, Node(node): &Node, Name { namespace, name }: &Name) -> Answer<bool> {
        let is_there = |pod: &Pod| {
            pod::node(pod) == Some(node)
                && pod.labels().get(labels::ROLE).is_some_and(|role| role == labels::SANDBOX)
        };
        if self.replica.pods.get(namespace, name).is_some_and(|pod| is_there(&pod)) {
            return Ok(true);
        }
        let pod = self.api::<Pod>(namespace, name)?.get_opt(name).await.map_err(from_kubernetes)?;
        Ok(pod.is_some_and(|pod| is_there(&pod)))
    }

    /// `None` if there is no such resource. One that is not placed yet belongs to its pod's node.
    async fn sandbox(&self, node: &Node, of: &Name) -> Answer<Option<Sandbox>> {
        let found = self.api::<Sandbox>(&of.namespace, &of.name)?.get_opt(&of.name).await;
        let Some(sandbox) = found.map_err(from_kubernetes)? else { return Ok(None) };
        match &sandbox.spec.node {
            Some(placed) if *placed == node.0 => Ok(Some(sandbox)),
            None if self.hosts(node, of).await? => Ok(Some(sandbox)),
            _ => Err(not_yours()),
        }
    }

    fn api<K: Namespaced>(&self, namespace: &str, name: &str) -> Answer<kube::Api<K>> {
        let is_plain = name.split('.').all(|label| sandgate_server::is_label(label, 253));
        let directory = &self.replica.directory;
        let is_ours = directory.settings.namespaces().iter().any(|ours| ours == namespace);
        (is_plain && is_ours).then(|| directory.api(namespace)).ok_or_else(not_yours)
    }

    /// `None` if someone else wrote in between.
    async fn try_save(&self, node: &Node, of: &Name, save: &Save) -> Answer<Option<Sandbox>> {
        let api = self.api(&of.namespace, &of.name)?;
        let Some(mut sandbox) = self.sandbox(node, of).await? else {
            let made = api.create(&<_>::default(), &self.member(node, of, save)?).await;
            return unless_it_exists(made).map_err(from_kubernetes);
        };
        if sandbox.labels().get(labels::BATCH).is_some() != save.batch.is_some() {
            return Err(unavailable("another claim of the pod is being withdrawn"));
        }
        if !advance(&mut sandbox, save.sequence)? {
            return Ok(Some(sandbox));
        }
        sandbox.spec = merge(&sandbox.spec, &save.before, &save.after.spec).map_err(unavailable)?;
        sandbox.spec.node = Some(node.0.clone());
        let conditions = sandbox.status.take().unwrap_or_default().conditions;
        sandbox.status.clone_from(&save.after.status);
        sandbox.status.get_or_insert_default().conditions = conditions;
        unless_in_conflict(api.replace(&of.name, &<_>::default(), &sandbox).await)
    }

    /// The first resource of a batch's member.
    fn member(&self, Node(node): &Node, of: &Name, save: &Save) -> Answer<Sandbox> {
        let batch = save
            .batch
            .as_ref()
            .and_then(|name| self.replica.directory.batches.get(&of.namespace, name));
        let lists_it = |batch: &Arc<BatchSandbox>| {
            batch
                .members()
                .iter()
                .any(|member| member.name == of.name && member.node.as_ref() == Some(node))
        };
        let batch = batch.filter(lists_it).ok_or_else(|| Error::NotFound(of.name.clone()))?;
        let mut sandbox = Sandbox::new(
            &of.name,
            SandboxSpec { node: Some(node.clone()), ..save.after.spec.clone() },
        );
        sandbox.status.clone_from(&save.after.status);
        sandbox.labels_mut().insert(labels::BATCH.into(), batch.name_any());
        sandbox.owner_references_mut().extend(batch.controller_owner_ref(&()));
        advance(&mut sandbox, save.sequence)?;
        Ok(sandbox)
    }

    /// As [`Self::try_save`]. A vault that is deleted leaves an empty Secret, for its sequence.
    async fn try_save_vault(
        &self,
        sandbox: &Sandbox,
        of: &Name,
        sealed: &str,
        sequence: i64,
    ) -> Answer<Option<Secret>> {
        let (api, name) = (self.api::<Secret>(&of.namespace, &of.name)?, vault_name(&of.name));
        let mut secret = api.get_opt(&name).await.map_err(from_kubernetes)?.unwrap_or_default();
        if !advance(&mut secret, sequence)? {
            return Ok(Some(secret));
        }
        secret.metadata.name = Some(name.clone());
        secret.metadata.owner_references = Some(Vec::from_iter(sandbox.controller_owner_ref(&())));
        secret.data = (!sealed.is_empty())
            .then(|| [(VAULT_FIELD.to_owned(), ByteString(sealed.into()))].into());
        match secret.metadata.resource_version {
            Some(_) => unless_in_conflict(api.replace(&name, &<_>::default(), &secret).await),
            None => unless_it_exists(api.create(&<_>::default(), &secret).await)
                .map_err(from_kubernetes),
        }
    }
}

async fn enrol(State(hub): Shared, Node(node): Node) -> Reply<Enrolment> {
    let directory = &hub.replica.directory;
    let service_ranges = service_range::probe_services(&directory.client).await?;
    Ok(Json(Enrolment { service_ranges, ..directory.keys.enrol(&node).map_err(unavailable)? }))
}

async fn vaults(State(hub): Shared, Node(node): Node) -> Reply<Vaults> {
    let (directory, mut vaults) = (hub.replica.directory.clone(), Vaults::new());
    let placed_there = ListParams::default().fields(&format!("spec.node={node}"));
    for namespace in directory.settings.namespaces() {
        let theirs = directory.api::<Sandbox>(&namespace).list_metadata(&placed_there).await;
        let ids: Vec<_> =
            theirs.map_err(from_kubernetes)?.iter().map(ResourceExt::name_any).collect();
        let secrets = directory.api::<Secret>(&namespace);
        let fetches = stream::iter(ids).map(move |id| {
            let secrets = secrets.clone();
            async move { secrets.get_opt(&vault_name(&id)).await.map(|secret| (id, secret)) }
        });
        let found: Vec<_> =
            fetches.buffer_unordered(READS_AT_ONCE).try_collect().await.map_err(from_kubernetes)?;
        vaults.extend(found.into_iter().filter_map(|(id, secret)| {
            Some((id, String::from_utf8_lossy(&secret?.data?.remove(VAULT_FIELD)?.0).into_owned()))
        }));
    }
    Ok(Json(vaults))
}

/// Answers with the version of the resource.
async fn save(State(hub): Shared, node: Node, Json(save): Json<Save>) -> Reply<u64> {
    let of =
        Name { namespace: save.after.namespace().unwrap_or_default(), name: save.after.name_any() };
    for _ in 0..ATTEMPTS {
        let Some(sandbox) = hub.try_save(&node, &of, &save).await? else { continue };
        if let Some(sealed) = &save.vault
            && hub.try_save_vault(&sandbox, &of, sealed, save.sequence).await?.is_none()
        {
            continue;
        }
        return Ok(Json(records::version(&sandbox)));
    }
    Err(unavailable("something else keeps changing the sandbox's resource").into())
}

async fn remove(State(hub): Shared, node: Node, Json(of): Json<Name>) -> Reply {
    if hub.sandbox(&node, &of).await?.is_some() || hub.hosts(&node, &of).await? {
        hub.replica.remove(&of.namespace, &of.name).await?;
    }
    Ok(Json(()))
}

async fn applied(
    State(hub): Shared,
    node: Node,
    Json(Finding { of, problem }): Json<Finding>,
) -> Reply {
    if hub.sandbox(&node, &of).await?.is_none() {
        return Ok(Json(()));
    }
    let patch = Patch::Merge(
        json!({"status": {"conditions": [condition("Applied", "NotInForce", problem)]}}),
    );
    let api = hub.api::<Sandbox>(&of.namespace, &of.name)?;
    Ok(Json(gone_is_fine(api.patch(&of.name, &<_>::default(), &patch).await)?))
}

async fn enforced(
    State(hub): Shared,
    node: Node,
    Json(Finding { of, problem }): Json<Finding>,
) -> Reply {
    if !hub.hosts(&node, &of).await? {
        return Ok(Json(()));
    }
    let patch = Patch::Strategic(
        json!({"status": {"conditions": [condition(labels::ENFORCED, "Unenforceable", problem)]}}),
    );
    let api = hub.api::<Pod>(&of.namespace, &of.name)?;
    Ok(Json(gone_is_fine(api.patch_status(&of.name, &<_>::default(), &patch).await)?))
}

async fn report(
    State(hub): Shared,
    Node(node): Node,
    Json(Report { batch, report }): Json<Report>,
) -> Reply {
    // A merge would keep the ended members that the report no longer has, so they are named.
    let (mut entry, cached) =
        (json!(report), hub.replica.directory.batches.get(&batch.namespace, &batch.name));
    let before =
        cached.iter().filter_map(|batch| batch.report(&node)).flat_map(|old| old.ended.keys());
    before
        .filter(|name| !report.ended.contains_key(*name))
        .for_each(|name| entry["ended"][name] = json!(null));
    let patch = Patch::Merge(json!({"status": {"nodes": {node: entry}}}));
    let api = hub.api::<BatchSandbox>(&batch.namespace, &batch.name)?;
    Ok(Json(gone_is_fine(api.patch_status(&batch.name, &<_>::default(), &patch).await)?))
}

impl FromRequestParts<Arc<Hub>> for Node {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, hub: &Arc<Hub>) -> Result<Self, ApiError> {
        let token = parts.headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
        let node = match token
            .and_then(|value| value.strip_prefix("Bearer "))
            .filter(|token| !token.is_empty())
        {
            Some(token) => hub.reviewer.node_of(token).await?,
            None => None,
        };
        let message =
            "this needs the token of an agent's pod; see [kubernetes] agent_service_account";
        Ok(Self(node.ok_or_else(|| refusal(StatusCode::UNAUTHORIZED, "NOT_AN_AGENT", message))?))
    }
}

/// Notes `sequence` on the object. False if it has that write already.
fn advance(object: &mut impl ResourceExt, sequence: i64) -> Answer<bool> {
    let last = object.annotations().get(labels::SEQUENCE).and_then(|text| text.parse::<i64>().ok());
    if last > Some(sequence) {
        let message = "a later write is stored; if this lasts, the node's clock was set back";
        return Err(refusal(StatusCode::CONFLICT, "SUPERSEDED", message));
    }
    object.annotations_mut().insert(labels::SEQUENCE.into(), sequence.to_string());
    Ok(last != Some(sequence))
}

fn unless_in_conflict<T>(written: kube::Result<T>) -> Answer<Option<T>> {
    match written {
        Err(kube::Error::Api(status)) if status.is_conflict() => Ok(None),
        written => written.map(Some).map_err(from_kubernetes),
    }
}

/// `current`, with the fields that differ between `before` and `after`.
fn merge(
    current: &SandboxSpec,
    before: &SandboxSpec,
    after: &SandboxSpec,
) -> serde_json::Result<SandboxSpec> {
    let (mut merged, before, after) = (json!(current), json!(before), json!(after));
    for (field, value) in after.as_object().into_iter().flatten() {
        if before[field] != *value {
            merged[field] = value.clone();
        }
    }
    serde_json::from_value(merged)
}

fn condition(kind: &str, reason_if_false: &str, problem: Option<String>) -> Condition {
    Condition {
        type_: kind.into(),
        status: if problem.is_some() { "False" } else { "True" }.into(),
        reason: if problem.is_some() { reason_if_false } else { "InForce" }.into(),
        message: problem.unwrap_or_default(),
        last_transition_time: Time(Timestamp::now()),
        observed_generation: None,
    }
}

fn not_yours() -> Error {
    refusal(StatusCode::FORBIDDEN, "FORBIDDEN", "that is not on the caller's node")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_that_comes_twice_or_late_changes_nothing() {
        let mut secret = Secret::default();
        let outcomes = [7, 7, 6, 8].map(|sequence| advance(&mut secret, sequence).ok());
        assert_eq!(outcomes, [Some(true), Some(false), None, Some(true)]);
    }

    #[test]
    fn a_write_keeps_an_edit_that_its_agent_has_not_seen() {
        let before = SandboxSpec { expires_at: Some("old".into()), ..<_>::default() };
        let edited = SandboxSpec { network_policy: Some(json!({})), ..before.clone() };
        let after = SandboxSpec { expires_at: None, paused: true, ..before.clone() };
        let merged = merge(&edited, &before, &after).unwrap();
        assert_eq!(
            (merged.network_policy, merged.expires_at, merged.paused),
            (Some(json!({})), None, true)
        );
    }
}
