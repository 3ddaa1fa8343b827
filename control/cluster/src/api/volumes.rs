//! Named volumes, as PersistentVolumeClaims. One that is to be deleted with its last sandbox is
//! owned by each of them, so that Kubernetes's garbage collector deletes it.

use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::{Resource, ResourceExt, api::Patch};
use sandgate_server::{Error, VolumeClaim};
use serde_json::json;

use super::Replica;
use crate::{
    apiserver::{from_kubernetes, ignore_already_exists, ignore_not_found},
    crds::Sandbox,
    error::{ApiResult, unavailable},
    pod::claim_name,
};

const DEFAULT_SIZE: &str = "1Gi";

impl Replica {
    /// Finds or creates each claim, and adds the names of those that it created to `fresh`.
    pub(super) async fn attach_volumes(
        &self,
        sandbox: &Sandbox,
        claims: &[VolumeClaim],
        fresh: &mut Vec<String>,
    ) -> ApiResult<()> {
        let api = self.cache.api::<PersistentVolumeClaim>(&sandbox.namespace().unwrap_or_default());
        let owner = sandbox.owner_ref(&());
        for claim in claims {
            let name = claim_name(&claim.name);
            if claim.may_create {
                let mut new = describe(claim)?;
                new.owner_references_mut().extend(owner.clone().filter(|_| claim.is_temporary));
                if ignore_already_exists(api.create(&<_>::default(), &new).await)
                    .map_err(from_kubernetes)?
                    .is_some()
                {
                    fresh.push(name.to_owned());
                    continue;
                }
            }
            let found = api.get_opt(name).await.map_err(from_kubernetes)?;
            let found = found.ok_or_else(|| Error::UnknownVolume(name.into()))?;
            if found.metadata.deletion_timestamp.is_some() {
                return Err(unavailable(format!("the volume {name:?} is being deleted")));
            }
            if found.owner_references().iter().any(|other| other.kind == Sandbox::kind(&())) {
                let patch = Patch::Strategic(json!({"metadata": {"ownerReferences": [owner]}}));
                api.patch(name, &<_>::default(), &patch).await.map_err(from_kubernetes)?;
            }
        }
        Ok(())
    }

    /// Deletes the claims that a failed create made. One that another pod has begun to use stays,
    /// since it may hold that caller's data.
    pub(super) async fn remove_volumes(&self, namespace: &str, failed: &str, names: &[String]) {
        let api = self.cache.api::<PersistentVolumeClaim>(namespace);
        for name in names {
            let is_used = self.pods.all().into_iter().any(|pod| {
                let volumes = pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
                let mut claims =
                    volumes.filter_map(|volume| volume.persistent_volume_claim.as_ref());
                pod.metadata.namespace.as_deref() == Some(namespace)
                    && pod.name_any() != failed
                    && claims.any(|claim| claim.claim_name == *name)
            });
            if !is_used
                && let Err(error) = ignore_not_found(api.delete(name, &<_>::default()).await)
            {
                tracing::warn!(namespace, "the volume {name} stays: {error}");
            }
        }
    }
}

fn describe(claim: &VolumeClaim) -> ApiResult<PersistentVolumeClaim> {
    let modes = claim.access_modes.clone().unwrap_or_else(|| vec!["ReadWriteOnce".into()]);
    let described = serde_json::from_value(json!({
        "metadata": {"name": claim_name(&claim.name)},
        "spec": {
            "accessModes": modes,
            "storageClassName": claim.storage_class,
            "resources": {"requests": {"storage": claim.storage.as_deref().unwrap_or(DEFAULT_SIZE)}},
        },
    }));
    described.map_err(unavailable)
}
