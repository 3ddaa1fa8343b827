//! A request's volumes, as those of a pod. A named volume is a PersistentVolumeClaim. One that is
//! to go with its last sandbox is owned by each of them, so Kubernetes collects it.

use k8s_openapi::api::core::v1::{
    HostPathVolumeSource, PersistentVolumeClaim, PersistentVolumeClaimVolumeSource, Pod, Volume,
    VolumeMount,
};
use kube::{Resource, ResourceExt, api::Patch};
use sandgate_runtime::{Mount, Origin};
use sandgate_server::{Claim, Error};
use serde_json::json;

use super::Replica;
use crate::{
    error::{Answer, from_kubernetes, gone_is_fine, unavailable},
    keys::unless_it_exists,
    resources::Sandbox,
};

const DEFAULT_SIZE: &str = "1Gi";

/// What lies beneath an origin is a `subPath`, which the kubelet resolves without leaving it.
pub(super) fn mount(pod: &mut Pod, mounts: &[Mount]) {
    let spec = pod.spec.get_or_insert_default();
    let volumes = spec.volumes.get_or_insert_default();
    for Mount { origin, beneath, target, read_only } in mounts {
        let mut volume = Volume::default();
        match origin {
            Origin::Host(path) => {
                let path = path.to_string_lossy().into_owned();
                volume.host_path = Some(HostPathVolumeSource { path, type_: None });
            }
            Origin::Volume(name) => {
                let source = PersistentVolumeClaimVolumeSource {
                    claim_name: claim_name(name).into(),
                    read_only: None,
                };
                volume.persistent_volume_claim = Some(source);
            }
        }
        // The kubelet waits for ever for a claim that two of a pod's volumes name.
        let same = volumes
            .iter()
            .find(|other| Volume { name: String::new(), ..Volume::clone(other) } == volume);
        let name = same.map(|same| same.name.clone()).unwrap_or_else(|| {
            let name = format!("requested-{}", volumes.len());
            volumes.push(Volume { name: name.clone(), ..volume });
            name
        });
        spec.containers[0].volume_mounts.get_or_insert_default().push(VolumeMount {
            name,
            mount_path: target.to_string_lossy().into_owned(),
            sub_path: Some(beneath.to_string_lossy().into_owned()).filter(|path| !path.is_empty()),
            read_only: Some(*read_only),
            ..VolumeMount::default()
        });
    }
}

impl Replica {
    /// `fresh` gets the names of those that had to be made.
    pub(super) async fn join_volumes(
        &self,
        sandbox: &Sandbox,
        claims: &[Claim],
        fresh: &mut Vec<String>,
    ) -> Answer<()> {
        let api =
            self.directory.api::<PersistentVolumeClaim>(&sandbox.namespace().unwrap_or_default());
        let owner = sandbox.owner_ref(&());
        for claim in claims {
            let name = claim_name(&claim.name);
            if claim.may_create {
                let mut new = describe(claim)?;
                new.owner_references_mut().extend(owner.clone().filter(|_| claim.is_temporary));
                if unless_it_exists(api.create(&<_>::default(), &new).await)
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

    /// One that another pod has begun to use stays, since it may hold that caller's data.
    pub(super) async fn remove_volumes(&self, namespace: &str, names: &[String]) {
        let api = self.directory.api::<PersistentVolumeClaim>(namespace);
        for name in names {
            let users = self.pods.all().into_iter().filter(|pod| {
                let volumes = pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
                let mut claims =
                    volumes.filter_map(|volume| volume.persistent_volume_claim.as_ref());
                pod.metadata.namespace.as_deref() == Some(namespace)
                    && claims.any(|claim| claim.claim_name == *name)
            });
            // The failed sandbox's own pod may be one.
            if users.count() <= 1
                && let Err(error) = gone_is_fine(api.delete(name, &<_>::default()).await)
            {
                tracing::warn!(namespace, "the volume {name} stays: {error}");
            }
        }
    }
}

fn describe(claim: &Claim) -> Answer<PersistentVolumeClaim> {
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

/// A namespace keeps tenants apart, so the name needs no prefix of theirs.
fn claim_name(name: &str) -> &str {
    name.rsplit('.').next().unwrap_or(name)
}
