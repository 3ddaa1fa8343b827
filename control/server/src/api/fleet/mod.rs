//! The same API in front of many nodes. A replica creates, reads and deletes by itself. Any other
//! request about a sandbox goes to its node, whose answer means stored and in force.

pub(super) mod approvals;
pub(super) mod flows;
mod gather;

use std::{collections::HashMap, sync::Arc};

use axum::{
    Extension, Json,
    extract::{FromRequestParts, Request, State},
    response::{IntoResponse, Response},
    routing::any,
};
use bytes::Bytes;
use http::{Method, StatusCode, header, request::Parts};
use prometheus_client::registry::Registry;
use sandgate_gateway::{Gateway, PolicyApi, Tls};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;

use super::{
    ApiError, Reply,
    auth::{ApiKeys, Caller, PresentedKey, TENANT_HEADER},
    extract::{Path, Query, SecretBody},
    handlers::{
        create::{CreateRequest, accepted},
        endpoints, list,
        list::Page,
        proxy,
        sandboxes::Sandbox,
        status::Overview,
    },
    listener,
    listener::Peer,
    router::with_common_routes,
    routes, trace_context,
};
use crate::{
    audit::Actor,
    error::Error,
    fleet::{Fleet, ScheduledSandbox},
    model::create_spec::SandboxSource,
    operator::OperatorConfig,
};

const RUNTIME: &str = "kubernetes";
const SNAPSHOTS: &str = "snapshots on Kubernetes";

pub struct FleetApi {
    pub fleet: Arc<dyn Fleet>,
    pub operator_config: Arc<OperatorConfig>,
    /// Holds the fleet's routes for the endpoint and proxy handlers. It has no listener.
    pub gateway: Arc<Gateway>,
    pub policy: Arc<dyn PolicyApi>,
}

type ReplicaState = State<Arc<FleetApi>>;

/// The sandbox in the path, if the caller may know of it.
pub(super) struct TargetSandbox(ScheduledSandbox);

impl FleetApi {
    /// `key` is the operator's API key.
    pub async fn serve(
        self,
        (listener, tls): (TcpListener, Option<Tls>),
        key: String,
        metrics: Registry,
        shutdown: CancellationToken,
    ) {
        let keys = ApiKeys::new(key, &self.operator_config.settings, &self.gateway);
        let proxy = proxy::mount(any(proxy_to_sandbox));
        let router = with_common_routes(
            routes::for_replica(),
            proxy,
            keys,
            Arc::new(metrics),
            shutdown.clone(),
        );
        listener::serve(listener, tls, router.with_state(Arc::new(self)), shutdown.into()).await;
    }
}

pub(super) async fn create(
    State(api): ReplicaState,
    caller: Caller,
    SecretBody(request): SecretBody<CreateRequest>,
) -> Result<Response, ApiError> {
    request.refuse_unimplemented(true)?;
    let mut spec = request.into_spec(&api.operator_config.settings, &caller)?;
    if let SandboxSource::Snapshot { .. } = spec.basis {
        return Err(ApiError::unimplemented(&format!("snapshotId, or any {SNAPSHOTS}")));
    }
    spec.record.runtime = Some(RUNTIME.into());
    api.operator_config.resolve_policy(&mut spec.record, None)?;
    // Refuse an invalid policy here, before a pod is created for it.
    if let Some(own) = &spec.record.network_policy {
        own.compile().map_err(Error::Policy)?;
    }
    spec.mounts = api.operator_config.settings.mounts_with(spec.mounts);
    Ok(accepted(&api.fleet.clone().create(spec).await?))
}

pub(super) async fn list(
    State(api): ReplicaState,
    caller: Caller,
    query: Query,
) -> Reply<Page<Sandbox>> {
    list::select(api.fleet.list(caller.tenant()).await?, &caller, query)
}

pub(super) async fn get_sandbox(TargetSandbox(placed): TargetSandbox) -> Json<Sandbox> {
    Json(Sandbox::of(&placed.record))
}

pub(super) async fn delete_sandbox(
    State(api): ReplicaState,
    TargetSandbox(placed): TargetSandbox,
) -> Result<StatusCode, ApiError> {
    api.fleet.clone().delete(placed).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub(super) async fn get_endpoint(
    State(api): ReplicaState,
    Extension(peer): Extension<Peer>,
    Extension(PresentedKey(key)): Extension<PresentedKey>,
    target: TargetSandbox,
    Path((id, port)): Path<(String, String)>,
    query: Query,
    mut head: Parts,
) -> Result<Response, ApiError> {
    let report = format!("{}/{id}", endpoints::REPORT_LINK);
    let endpoint =
        endpoints::describe(&api.gateway, (peer, key), (id, &port), query, &head.headers)?;
    // A signed link is handed out only once the sandbox's node has it in the audit trail.
    if let Some(link) = endpoint.link {
        head.method = Method::POST;
        head.uri = report.parse().map_err(ApiError::internal)?;
        let body = serde_json::to_vec(&link).map_err(ApiError::internal)?;
        let reply = forward_to_node(State(api), target, head, body.into()).await?;
        if !reply.status().is_success() {
            return Ok(reply);
        }
    }
    Ok(endpoint.into_response())
}

async fn proxy_to_sandbox(
    State(api): ReplicaState,
    Extension(peer): Extension<Peer>,
    caller: Caller,
    Path(mut path): Path<HashMap<String, String>>,
    request: Request,
) -> Result<Response, ApiError> {
    let id = path.remove("id").unwrap_or_default();
    visible(&caller, api.fleet.recall(&id).await?)?;
    proxy::forward(&api.gateway, api.policy.clone(), peer, &id, request).await
}

pub(super) async fn forward_to_node(
    State(api): ReplicaState,
    TargetSandbox(placed): TargetSandbox,
    head: Parts,
    body: Bytes,
) -> Result<Response, ApiError> {
    let node = placed.node.ok_or(Error::NotRunning)?;
    tracing::debug!(node, "forwarding to the sandbox's node");
    Ok(api.fleet.ask(&node, request_for_node(&head, body)?).await?)
}

/// For a change to who may reach the sandbox. Its node stores that, but only the gateways can
/// enforce it.
pub(super) async fn forward_and_sync(
    State(api): ReplicaState,
    target: TargetSandbox,
    head: Parts,
    body: Bytes,
) -> Result<Response, ApiError> {
    let record = target.0.record.clone();
    let reply = forward_to_node(State(api.clone()), target, head, body).await?;
    if reply.status().is_success() {
        api.fleet.sync_gateways(&record.id).await?;
    }
    Ok(reply)
}

pub(super) async fn no_volumes() -> ApiError {
    ApiError::unimplemented(
        "the volume routes on Kubernetes, where a volume is a PersistentVolumeClaim",
    )
}

pub(super) async fn no_snapshots() -> ApiError {
    ApiError::unimplemented(SNAPSHOTS)
}

pub(super) async fn overview(State(api): ReplicaState, caller: Caller) -> Json<Overview> {
    let catalog = api.operator_config.catalog();
    // The console polls this route, so it must make no request to the apiserver.
    let problems = catalog.problems_for(api.fleet.cached()).into_iter().filter(|(record, _)| {
        caller.sees(record.as_ref().and_then(|record| record.tenant.as_deref()))
    });
    let problems = problems.map(|(_, problem)| problem);
    let pools = api.fleet.pools(caller.tenant());
    Json(Overview::new(&caller, RUNTIME, &catalog, pools, problems.collect()))
}

/// Copies the request for a node, with the caller's name in place of the API key.
fn request_for_node(head: &Parts, body: Bytes) -> Result<http::Request<Bytes>, ApiError> {
    let path = head.uri.path_and_query().map_or("/", |path| path.as_str());
    let mut request = http::Request::builder().method(&head.method).uri(path);
    for name in [header::CONTENT_TYPE.as_str(), "last-event-id"] {
        if let Some(value) = head.headers.get(name) {
            request = request.header(name, value);
        }
    }
    let caller = head.extensions.get::<Caller>().ok_or(Error::Interrupted)?;
    if let Some(tenant) = caller.tenant() {
        request = request.header(TENANT_HEADER, tenant);
    }
    let mut request = request.body(body).map_err(ApiError::internal)?;
    Actor::pass_on(&head.extensions, request.headers_mut());
    trace_context::pass_on(request.headers_mut());
    Ok(request)
}

fn visible(caller: &Caller, placed: ScheduledSandbox) -> Result<ScheduledSandbox, Error> {
    match caller.sees(placed.record.tenant.as_deref()) {
        true => Ok(placed),
        false => Err(Error::NotFound(placed.record.id.clone())),
    }
}

impl FromRequestParts<Arc<FleetApi>> for TargetSandbox {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, api: &Arc<FleetApi>) -> Result<Self, ApiError> {
        let caller = Caller::from_request_parts(parts, api).await?;
        let Path(mut path) =
            Path::<HashMap<String, String>>::from_request_parts(parts, api).await?;
        let id = path.remove("id").unwrap_or_default();
        Ok(Self(visible(&caller, api.fleet.get(&id).await?)?))
    }
}
