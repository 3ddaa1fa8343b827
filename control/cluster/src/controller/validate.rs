//! Validates the spec of a batch or a pool, and builds the pod that it asks for.

use std::sync::Arc;

use data_encoding::HEXLOWER;
use k8s_openapi::{api::core::v1::Pod, apimachinery::pkg::util::intstr::IntOrString};
use kube::{Resource, ResourceExt};
use ring::digest::{SHA256, digest};
use sandgate_policies::NetworkPolicy;
use serde_json::{Value, json};

use super::sizing::MaxUnavailable;
use crate::{
    crds::{BatchSandbox, Pool, RateLimit, check_known},
    error::FieldError,
    labels,
    pod::{self, DefaultMemory},
    settings::Settings,
};

/// On a pool's pod: the revision of the pool that it was made from.
pub(super) const REVISION: &str = "sandgate.internal/revision";
/// The status lists every member twice, and etcd takes 1.5 MiB in one object.
const MAX_REPLICAS: u32 = 5000;
/// The name becomes the value of a label.
const MAX_NAME: usize = 63;

/// Where a batch's new members come from.
pub(super) enum Source {
    Pool(String),
    Template(Arc<Pod>),
}

pub(super) struct ValidPool {
    pub model: Arc<Pod>,
    pub revision: String,
    pub starting: MaxUnavailable,
    pub updating: MaxUnavailable,
}

pub(super) fn batch(
    batch: &BatchSandbox,
    settings: &Settings,
    memory: DefaultMemory,
) -> Result<Source, FieldError> {
    let spec = &batch.spec;
    check_name(batch)?;
    check_known(&spec.unknown)?;
    if spec.replicas > MAX_REPLICAS {
        return Err(FieldError::new("spec.replicas", format!("the most is {MAX_REPLICAS}")));
    }
    if let Some(Err(error)) = spec.expire_time.as_deref().map(str::parse::<jiff::Timestamp>) {
        return Err(FieldError::new("spec.expireTime", error));
    }
    if let Some(policy) = &spec.network_policy {
        check_policy(policy)?;
    }
    match (spec.pool_ref.as_deref().filter(|name| !name.is_empty()), &spec.template) {
        (Some("*"), _) => {
            Err(FieldError::new("spec.poolRef", "name a pool: none is chosen for you"))
        }
        (Some(name), None) => Ok(Source::Pool(name.to_owned())),
        (None, Some(template)) => {
            let mut model = model(batch, template, settings, memory)?;
            model.labels_mut().insert(labels::BATCH.into(), batch.name_any());
            model.owner_references_mut().extend(batch.controller_owner_ref(&()));
            Ok(Source::Template(Arc::new(model)))
        }
        _ => Err(FieldError::new("spec.poolRef", "give either this or spec.template")),
    }
}

pub(super) fn pool(
    pool: &Pool,
    settings: &Settings,
    memory: DefaultMemory,
) -> Result<ValidPool, FieldError> {
    let spec = &pool.spec;
    let capacity = pool.spec.capacity_spec;
    check_name(pool)?;
    check_known(&spec.unknown)?;
    if capacity.buffer_min > capacity.buffer_max {
        return Err(FieldError::new("spec.capacitySpec.bufferMin", "it is more than bufferMax"));
    }
    if capacity.pool_min > capacity.pool_max {
        return Err(FieldError::new("spec.capacitySpec.poolMin", "it is more than poolMax"));
    }
    let recycling = spec.recycle_strategy.as_ref().and_then(|strategy| strategy.kind.as_deref());
    if recycling.is_some_and(|kind| kind != "Delete") {
        let why = "only Delete is implemented: a pod that was used never serves again";
        return Err(FieldError::new("spec.recycleStrategy.type", why));
    }
    let missing = || FieldError::new("spec.template", "a pool needs one");
    // The pool does not own its pods, or deleting it would end the sandboxes that came from it.
    let mut model = model(pool, spec.template.as_ref().ok_or_else(missing)?, settings, memory)?;
    let revision = digest(&SHA256, json!(model).to_string().as_bytes());
    let revision = HEXLOWER.encode(&revision.as_ref()[..8]);
    model.labels_mut().insert(labels::POOL.into(), pool.name_any());
    model.labels_mut().insert(REVISION.into(), revision.clone());
    Ok(ValidPool {
        model: Arc::new(model),
        revision,
        starting: share(spec.scale_strategy.as_ref(), "scaleStrategy")?,
        updating: share(spec.update_strategy.as_ref(), "updateStrategy")?,
    })
}

/// The pod that a template gives, without a name.
fn model(
    owner: &impl Resource,
    template: &Value,
    settings: &Settings,
    memory: DefaultMemory,
) -> Result<Pod, FieldError> {
    let namespace = owner.namespace().unwrap_or_default();
    let mut model = pod::read(template)
        .and_then(|template| pod::build(&template, "", &namespace, settings))
        .map_err(|error| error.within("spec.template"))?;
    memory.apply(&mut model);
    pod::mount(&mut model, &settings.mounts);
    Ok(model)
}

fn check_name(object: &impl Resource) -> Result<(), FieldError> {
    if object.name_any().len() > MAX_NAME {
        return Err(FieldError::new("metadata.name", format!("it is over {MAX_NAME} characters")));
    }
    Ok(())
}

/// The agents would refuse an invalid policy too, but only after it had used up a pool's pods.
fn check_policy(given: &Value) -> Result<(), FieldError> {
    let field = "spec.networkPolicy";
    let policy: NetworkPolicy = serde_path_to_error::deserialize(given)
        .map_err(|error| FieldError::new(error.path(), error.inner()).within(field))?;
    policy.compile().map(drop).map_err(|error| FieldError::new(field, error))
}

fn share(pace: Option<&RateLimit>, strategy: &str) -> Result<MaxUnavailable, FieldError> {
    let share = match pace.and_then(|pace| pace.max_unavailable.as_ref()) {
        None => Some(MaxUnavailable::Percent(25)),
        Some(IntOrString::Int(pods)) => usize::try_from(*pods).ok().map(MaxUnavailable::Pods),
        Some(IntOrString::String(text)) => text
            .strip_suffix('%')
            .and_then(|number| number.parse().ok())
            .map(MaxUnavailable::Percent),
    };
    share
        .filter(|share| {
            matches!(share, MaxUnavailable::Pods(1..) | MaxUnavailable::Percent(1..=100))
        })
        .ok_or_else(|| {
            let why = "give a number of pods above 0, or a percentage from \"1%\" to \"100%\"";
            FieldError::new(format!("spec.{strategy}.maxUnavailable"), why)
        })
}
