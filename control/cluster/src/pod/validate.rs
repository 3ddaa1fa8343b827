//! Refuses a template that could run code before the pod is filtered, send traffic around the pod's
//! one filtered interface, or gain power over the node, the cluster or a vault.

use std::path::{Component, Path};

use k8s_openapi::api::core::v1::PodTemplateSpec;
use sandgate_runtime::pod::EXECD_DIR;
use serde_json::{Value, json};

use super::{EXECD_VOLUME, VAULT_PREFIX};
use crate::{error::FieldError, labels};

const EARLY: &str = "it could run before the policy is in force";
const PROBE: &str =
    "an exec probe could run before the policy is in force, and no other can get in";
const AROUND: &str = "it could carry traffic around the policy";
const POWER: &str = "a sandbox gets no more power over its node than the default";
const IDENTITY: &str = "a sandbox gets no identity in the cluster";
const ONCE: &str = "a sandbox is never restarted";
const OURS: &str = "Sandgate keeps this for itself";

/// A path, in which `*` is each item of a list; the values that are harmless, besides false and
/// what is empty; and why no other is accepted.
type Rule = (&'static str, &'static [&'static str], &'static str);

const POD: &[Rule] = &[
    ("initContainers", &[], EARLY),
    ("ephemeralContainers", &[], EARLY),
    ("hostNetwork", &[], "a pod on the node's network cannot be filtered"),
    ("hostPID", &[], POWER),
    ("hostIPC", &[], POWER),
    ("shareProcessNamespace", &[], "execd must be the sandbox's first process"),
    ("resourceClaims", &[], AROUND),
    ("restartPolicy", &["Never"], ONCE),
    ("automountServiceAccountToken", &[], IDENTITY),
    ("serviceAccountName", &["default"], IDENTITY),
    ("serviceAccount", &["default"], IDENTITY),
    ("volumes.*.projected.sources.*.serviceAccountToken.path", &[], IDENTITY),
    ("enableServiceLinks", &[], "a sandbox is not told of the cluster's services"),
    ("securityContext.sysctls", &[], POWER),
];
const CONTAINER: &[Rule] = &[
    ("lifecycle", &[], EARLY),
    ("startupProbe", &[], PROBE),
    ("readinessProbe", &[], PROBE),
    ("livenessProbe", &[], PROBE),
    ("restartPolicy", &[], ONCE),
    ("ports.*.hostPort", &[], "a sandbox accepts connections only from the gateway"),
    ("volumeDevices", &[], POWER),
    ("volumeMounts.*.mountPropagation", &["None"], POWER),
    ("terminationMessagePath", &["/dev/termination-log"], "it is a mount, and could hide execd"),
    ("securityContext.privileged", &[], POWER),
    ("securityContext.allowPrivilegeEscalation", &[], POWER),
    ("securityContext.capabilities.add", &[], POWER),
    ("securityContext.procMount", &["Default"], POWER),
];
/// Both the pod and its container have these.
const CONFINEMENT: &[Rule] = &[
    ("securityContext.seccompProfile.type", &["RuntimeDefault"], POWER),
    ("securityContext.appArmorProfile.type", &["RuntimeDefault"], POWER),
    ("securityContext.seLinuxOptions.type", &["container_t"], POWER),
    ("securityContext.seLinuxOptions.user", &[], POWER),
    ("securityContext.seLinuxOptions.role", &[], POWER),
    ("securityContext.windowsOptions", &[], "sandboxes run on Linux"),
];

/// The allowed volume types. The others reach into the node, or make it connect to an address of
/// the template's choosing.
const VOLUME_KINDS: [&str; 8] = [
    "configMap",
    "downwardAPI",
    "emptyDir",
    "ephemeral",
    "image",
    "persistentVolumeClaim",
    "projected",
    "secret",
];
const SECRET_NAMES: [&str; 5] = [
    "imagePullSecrets.*.name",
    "volumes.*.secret.secretName",
    "volumes.*.projected.sources.*.secret.name",
    "containers.*.env.*.valueFrom.secretKeyRef.name",
    "containers.*.envFrom.*.secretRef.name",
];

/// Prefixes of the labels and annotations that make other software change the pod.
const KEYS: [(&str, &str); 11] = [
    ("sandgate.internal/", OURS),
    ("k8s.v1.cni.cncf.io/", AROUND),
    ("v1.multus-cni.io/", AROUND),
    ("cni.projectcalico.org/", AROUND),
    ("container.apparmor.security.beta.kubernetes.io/", POWER),
    ("io.katacontainers.", POWER),
    ("io.kubernetes.cri", POWER),
    ("dev.gvisor.", POWER),
    ("sidecar.istio.io/inject", EARLY),
    ("linkerd.io/inject", EARLY),
    ("vault.hashicorp.com/agent-inject", EARLY),
];

/// If this succeeds, there is exactly one container.
pub(super) fn template(template: &PodTemplateSpec) -> Result<(), FieldError> {
    let template = json!(template);
    let whole = Field { path: String::new(), value: &template };
    let (spec, container) = (whole.get("spec"), whole.get("spec").get("containers").item(0));
    metadata(&whole.get("metadata"))?;
    if spec.find("containers.*").len() > 1 {
        return spec.get("containers").item(1).refuse(&format!("a second container: {EARLY}"));
    }
    if container.get("image").is_unset() {
        return container.get("image").refuse("a template needs one container with an image");
    }
    if container.get("command").is_unset() && !container.get("args").is_unset() {
        return container.get("args").refuse("give a command too: the image's own is not run");
    }
    POD.iter().chain(CONFINEMENT).try_for_each(|rule| spec.check(rule))?;
    CONTAINER.iter().chain(CONFINEMENT).try_for_each(|rule| container.check(rule))?;
    volumes(&spec)?;

    let mut secrets = SECRET_NAMES.iter().flat_map(|path| spec.find(path));
    if let Some(vault) = secrets.find(|name| name.text().starts_with(VAULT_PREFIX)) {
        return vault.refuse("a vault's Secret never enters a sandbox");
    }
    let gates = spec.find("readinessGates.*.conditionType");
    gates.iter().find(|gate| gate.text() == labels::ENFORCED).map_or(Ok(()), |own| own.refuse(OURS))
}

fn metadata(metadata: &Field) -> Result<(), FieldError> {
    for (name, field) in metadata.entries() {
        if !matches!(name, "labels" | "annotations") && !field.is_unset() {
            return field.refuse("a template's metadata may have only labels and annotations");
        }
        for (key, entry) in field.entries() {
            let opts_out = key.ends_with("inject") && matches!(entry.text(), "false" | "disabled");
            if let Some((_, why)) = KEYS.iter().find(|(start, _)| key.starts_with(start))
                && !opts_out
            {
                return entry.refuse(why);
            }
        }
    }
    Ok(())
}

fn volumes(spec: &Field) -> Result<(), FieldError> {
    for (key, field) in spec.find("volumes.*").iter().flat_map(Field::entries) {
        if key != "name" && !VOLUME_KINDS.contains(&key) {
            return field.refuse(&format!("a volume must be one of {}", VOLUME_KINDS.join(", ")));
        }
    }
    let names = ["volumes.*.name", "containers.*.volumeMounts.*.name"].map(|path| spec.find(path));
    if let Some(name) = names.iter().flatten().find(|name| name.text() == EXECD_VOLUME) {
        return name.refuse(OURS);
    }
    for target in spec.find("containers.*.volumeMounts.*.mountPath") {
        let path = Path::new(target.text());
        if !path.is_absolute() || path.components().any(|part| part == Component::ParentDir) {
            return target.refuse("it must be an absolute path with no '..'");
        }
        if is_reserved(path) {
            return target.refuse(&format!("it would cover {EXECD_DIR}, /proc, /sys or /dev"));
        }
    }
    Ok(())
}

fn is_reserved(path: &Path) -> bool {
    let overlaps = |dir: &&str| path.starts_with(dir) || Path::new(dir).starts_with(path);
    [EXECD_DIR, "/proc", "/sys", "/dev"].iter().any(overlaps) && !path.starts_with("/dev/shm")
}

/// A value in the template, with its path. An absent value is null.
#[derive(Clone)]
struct Field<'a> {
    path: String,
    value: &'a Value,
}

impl<'a> Field<'a> {
    fn get(&self, name: &str) -> Self {
        Self { path: format!("{}.{name}", self.path), value: &self.value[name] }
    }

    fn item(&self, index: usize) -> Self {
        Self { path: format!("{}[{index}]", self.path), value: &self.value[index] }
    }

    fn entries(&self) -> Vec<(&'a str, Self)> {
        let names = self.value.as_object().into_iter().flat_map(|fields| fields.keys());
        names.map(|name| (name.as_str(), self.get(name))).collect()
    }

    fn find(&self, path: &str) -> Vec<Self> {
        path.split('.').fold(vec![self.clone()], |found, step| {
            let next = |field: &Self| match step {
                "*" => (0..field.value.as_array().map_or(0, Vec::len))
                    .map(|index| field.item(index))
                    .collect(),
                name => vec![field.get(name)],
            };
            found.iter().flat_map(next).collect()
        })
    }

    fn text(&self) -> &'a str {
        self.value.as_str().unwrap_or_default()
    }

    fn is_unset(&self) -> bool {
        [Value::Null, json!(false), json!(0), json!(""), json!([]), json!({})].contains(self.value)
    }

    fn check(&self, (path, harmless, why): &Rule) -> Result<(), FieldError> {
        let offends = |field: &&Self| !field.is_unset() && !harmless.contains(&field.text());
        self.find(path).iter().find(offends).map_or(Ok(()), |field| field.refuse(why))
    }

    fn refuse(&self, why: &str) -> Result<(), FieldError> {
        Err(FieldError::new(&self.path[1..], why))
    }
}
