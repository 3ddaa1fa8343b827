//! `[kubernetes]`.

use std::{collections::BTreeMap, num::NonZeroU32, path::Path, time::Duration};

use anyhow::anyhow;
use sandgate_cluster::Settings;
use sandgate_policies::SourceError;
use sandgate_server::is_label;
use serde::Deserialize;
use toml::Spanned;

use super::{File, check::Checker, runtime::RuntimeKind};

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Table {
    namespace: Option<Spanned<String>>,
    image_pull_policy: Option<Spanned<String>>,
    runtime_class: Option<Spanned<String>>,
    sandbox_create_timeout_seconds: Option<NonZeroU32>,
    agent_service_account: Option<String>,
    pod_template: Option<Spanned<serde_json::Value>>,
    egress_source: EgressSource,
}

#[derive(Default, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum EgressSource {
    #[default]
    Pod,
    Node,
}

pub(crate) struct Kubernetes {
    pub settings: Settings,
    pub agent_service_account: String,
}

/// `None` if the runtime is another.
pub(super) fn settings(
    check: &Checker,
    file: &File,
    state_dir: &Path,
) -> Result<Option<Kubernetes>, SourceError> {
    if file.runtime.kind(check)? != RuntimeKind::Kubernetes {
        return Ok(None);
    }
    let table = &file.kubernetes;
    let label = |name: &String| match is_label(name, 63) {
        true => Ok(name.clone()),
        false => Err(anyhow!(
            "the namespace {name:?} must be up to 63 lower-case letters, digits and '-'"
        )),
    };
    let namespace = check.one(&table.namespace, label)?.unwrap_or("sandboxes".into());
    let mut tenants = BTreeMap::new();
    for tenant in &file.tenant {
        let usual = format!("{namespace}-{}", tenant.name.get_ref());
        let chosen = tenant.namespace.clone().unwrap_or(Spanned::new(tenant.name.span(), usual));
        let own = check.one(&Some(chosen), |name| {
            match *name == namespace || tenants.values().any(|other| other == name) {
                true => Err(anyhow!(
                    "the namespace {name:?} has another owner; each tenant needs its own"
                )),
                false => label(name),
            }
        })?;
        tenants.extend(own.map(|own| (tenant.name.get_ref().clone(), own)));
    }
    let seconds = table.sandbox_create_timeout_seconds.map_or(120, NonZeroU32::get);
    let theirs = file.secure_runtime.runtime_class(check)?;
    let ours = check.one(&table.runtime_class, |ours| match &theirs {
        Some(theirs) if theirs != ours => {
            Err(anyhow!("runtime_class and [secure_runtime] k8s_runtime_class differ; keep one"))
        }
        _ => Ok(ours.clone()),
    })?;
    let settings = Settings {
        namespace,
        tenants,
        share: state_dir.join("share"),
        runtime_class: ours.or(theirs),
        image_pull_policy: check.one(&table.image_pull_policy, |policy| match policy.as_str() {
            "Always" | "IfNotPresent" | "Never" => Ok(policy.clone()),
            _ => Err(anyhow!("image_pull_policy is \"Always\", \"IfNotPresent\" or \"Never\"")),
        })?,
        leaves_as_pod: table.egress_source == EgressSource::Pod,
        template: <_>::default(),
        mounts: Vec::new(),
        default_memory: file.runtime.default_memory(check)?,
        start_timeout: Duration::from_secs(seconds.into()),
    };
    let with_template = check.one(&table.pod_template, |template| {
        settings.clone().with_template(template).map_err(|cause| anyhow!("pod_template: {cause}"))
    })?;
    Ok(Some(Kubernetes {
        settings: with_template.unwrap_or(settings),
        agent_service_account: table
            .agent_service_account
            .clone()
            .unwrap_or("sandgate-agent".into()),
    }))
}
