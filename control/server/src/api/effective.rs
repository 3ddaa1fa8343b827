//! All that governs a sandbox, and allowing one flow that it denied.

use std::{net::IpAddr, num::NonZeroU16, sync::Arc};

use axum::{Json, extract::State};
use sandgate_egress::Kind;
use sandgate_policies::{
    Action, Flow, Host, NetworkPolicy, NetworkRule, Policy, Protocol, Request, Source, Verdict,
};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::{
    Reply, Routes,
    caller::Caller,
    error::ApiError,
    extract::{Body, Query},
    policy::{PolicyShape, RuleShape},
    subject::Subject,
};
use crate::{Lifecycle, catalog::Role, vault::Vault};

/// A flow must pass every file, and the sandbox's own rules.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct EffectivePolicy {
    files: Vec<PolicyFile>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<PolicyShape>)]
    network_policy: Option<NetworkPolicy>,
    /// The names of the credentials in the sandbox's vault.
    vault: Vec<String>,
}

#[derive(Serialize, ToSchema)]
struct PolicyFile {
    /// `guardrail`, `tenant guardrail` or `policy`.
    role: &'static str,
    name: String,
    /// A file that has gone denies everything.
    missing: bool,
    secrets: Vec<String>,
    /// The file and its includes, for the operator's key only.
    texts: Vec<PolicyText>,
}

#[derive(Serialize, ToSchema)]
struct PolicyText {
    path: String,
    text: String,
}

/// These fields of an entry of the flow log.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Denial {
    #[schema(value_type = String, pattern = "^(dns|tcp|tls|http)$")]
    kind: Kind,
    host: Option<String>,
    #[schema(value_type = Option<String>)]
    address: Option<IpAddr>,
    #[schema(value_type = Option<u16>)]
    port: Option<NonZeroU16>,
    method: Option<String>,
    path: Option<String>,
}

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(get_effective_policy)).routes(routes!(allow_flow))
}

/// The files and rules that govern a sandbox, and the names of its secrets
#[utoipa::path(get, path = "/sandboxes/{id}/effective-policy",
    responses((status = 200, body = EffectivePolicy)))]
async fn get_effective_policy(
    State(lifecycle): State<Arc<Lifecycle>>,
    caller: Caller,
    Subject(id): Subject,
) -> Reply<EffectivePolicy> {
    let record = lifecycle.get(&id)?;
    let files = lifecycle.files(&record).into_iter().map(|(role, loaded)| {
        let (role, name) = match role {
            Role::Guardrail => ("guardrail", String::new()),
            Role::TenantGuardrail(tenant) => ("tenant guardrail", tenant),
            Role::Named(name) => ("policy", name),
        };
        let texts = loaded.iter().filter(|_| caller.0.is_none()).flat_map(|loaded| &loaded.texts);
        let texts = texts.map(|(path, bytes)| PolicyText {
            path: path.display().to_string(),
            text: Source::new(path, bytes).text().to_owned(),
        });
        let secrets = loaded.iter().flat_map(|loaded| loaded.secret_names.clone()).collect();
        PolicyFile { role, name, missing: loaded.is_none(), secrets, texts: texts.collect() }
    });
    Ok(Json(EffectivePolicy {
        files: files.collect(),
        network_policy: record.network_policy.clone(),
        vault: lifecycle.vault_of(&record)?.iter().flat_map(Vault::credential_names).collect(),
    }))
}

/// Add the narrowest rule that allows a denied flow. 409 if the operator's files still deny it
#[utoipa::path(post, path = "/sandboxes/{id}/allow", request_body = Denial,
    params(("dryRun" = Option<bool>, Query, description = "Only say which rule it would be")),
    responses((status = 200, body = RuleShape)))]
async fn allow_flow(
    State(lifecycle): State<Arc<Lifecycle>>,
    Subject(id): Subject,
    mut query: Query,
    Body(denial): Body<Denial>,
) -> Reply<NetworkRule> {
    let is_dry_run = query.flag("dryRun")?;
    query.finish()?;
    // A name from a sandbox is only ever a name, and never a wildcard.
    let host = denial.host.as_deref().map(str::parse::<Host>).transpose();
    let host = host.map_err(|cause| ApiError::invalid(format!("host: {cause}")))?;
    let rule = denial.rule(host.as_ref()).map_err(ApiError::invalid)?;
    lifecycle
        .allow(&id, rule.clone(), move |policy| denial.judge(host, policy), is_dry_run)
        .await?;
    Ok(Json(rule))
}

impl Denial {
    fn rule(&self, host: Option<&Host>) -> Result<NetworkRule, String> {
        let ports = match (self.kind, self.port) {
            (Kind::Dns, _) if host.is_some() => {
                [80, 443].into_iter().filter_map(NonZeroU16::new).collect()
            }
            (Kind::Tcp | Kind::Tls | Kind::Http, Some(port)) => vec![port],
            (Kind::Udp, _) => return Err("only a policy file can allow one UDP port".into()),
            (Kind::Packet | Kind::Ingress, _) => {
                return Err("no egress rule covers this kind".into());
            }
            _ => return Err("a DNS flow needs a host, and any other a port".into()),
        };
        let target = host.map(Host::to_string).or(self.address.map(|address| address.to_string()));
        let target = target.ok_or("the flow needs a host or an address")?;
        let target = target.parse().map_err(|cause| format!("{cause}"))?;
        Ok(NetworkRule { action: Action::Allow, target: Some(target), ports: Some(ports) })
    }

    fn judge(self, host: Option<Host>, policy: &Policy) -> Verdict<'_> {
        let protocol = match (self.kind, &host) {
            (Kind::Dns, Some(host)) => return policy.resolve(host),
            (Kind::Tls, _) => Protocol::Tls,
            (Kind::Http, _) => Protocol::Http,
            _ => Protocol::Tcp,
        };
        let request = self.method.as_deref().zip(self.path.as_deref());
        policy.decide(&Flow {
            host: host.as_ref(),
            address: self.address,
            port: self.port.map_or(0, NonZeroU16::get),
            protocol,
            request: request.map(|(method, path)| Request { method, path }),
        })
    }
}
