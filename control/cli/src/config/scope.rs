//! Which runtime each key acts on. A key that would have no effect is refused by name.

use std::ops::Range;

use sandgate_policies::{Source, SourceError};
use toml::de::{DeTable, DeValue};

use super::runtime::{
    GVISOR,
    RuntimeKind::{self, Docker, Kubernetes, Local},
};

/// A key that only some runtimes honour.
struct Key {
    /// `table.key`. The table may be an array of tables.
    path: &'static str,
    acts_on: &'static [RuntimeKind],
    role: Role,
    /// A value that every runtime honours.
    harmless: Option<&'static str>,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// It concerns the server alone, and not the sandbox of `sandgate run`.
    Server,
    /// It limits what a sandbox's processes may do.
    Confinement,
    /// It picks the OCI runtime, for which each of our runtimes has a key of its own.
    Isolation,
    /// `sandgate run` and `sandgate image` use it whatever the server's runtime is.
    Commands,
}

const ONE_MACHINE: &[RuntimeKind] = &[Local, Docker];
const KEYS: &[Key] = &[
    Key::new("docker.api_timeout", &[Docker], Role::Server),
    Key::new("docker.apparmor_profile", &[Docker], Role::Confinement),
    Key::new("docker.seccomp_profile", &[Docker], Role::Confinement),
    Key::new("docker.drop_capabilities", ONE_MACHINE, Role::Confinement),
    Key::new("docker.no_new_privileges", ONE_MACHINE, Role::Confinement).unless("true"),
    Key::new("docker.shared_images", &[Docker], Role::Server),
    Key::new("images.insecure_registries", ONE_MACHINE, Role::Commands),
    Key::new("images.max_files", ONE_MACHINE, Role::Commands),
    Key::new("images.max_size", ONE_MACHINE, Role::Commands),
    Key::new("images.max_total_size", &[Local], Role::Commands),
    Key::new("kubernetes.agent_service_account", &[Kubernetes], Role::Server),
    Key::new("kubernetes.egress_source", &[Kubernetes], Role::Server),
    Key::new("kubernetes.image_pull_policy", &[Kubernetes], Role::Server),
    Key::new("kubernetes.namespace", &[Kubernetes], Role::Server),
    Key::new("kubernetes.pod_template", &[Kubernetes], Role::Confinement),
    Key::new("kubernetes.runtime_class", &[Kubernetes], Role::Isolation),
    Key::new("kubernetes.sandbox_create_timeout_seconds", &[Kubernetes], Role::Server),
    Key::new("network.mtu", ONE_MACHINE, Role::Server),
    Key::new("network.subnet", ONE_MACHINE, Role::Server),
    Key::new("runtime.nested_namespaces", &[Local], Role::Commands).unless("false"),
    Key::new("runtime.oci_runtime", &[Local], Role::Isolation).unless("runc"),
    Key::new("runtime.user_namespace", &[Local], Role::Confinement).unless("false"),
    Key::new("secure_runtime.type", &[Docker, Kubernetes], Role::Isolation).unless(GVISOR),
    Key::new("secure_runtime.docker_runtime", &[Docker], Role::Isolation),
    Key::new("secure_runtime.k8s_runtime_class", &[Kubernetes], Role::Isolation),
    Key::new("storage.sandbox_quota", ONE_MACHINE, Role::Server).unless("0"),
    Key::new("storage.volume_quota", ONE_MACHINE, Role::Server).unless("0"),
    Key::new("tenant.namespace", &[Kubernetes], Role::Server),
    Key::new("vault.key_file", ONE_MACHINE, Role::Server),
];

/// The keys of [`KEYS`] that a file sets.
pub(super) struct Scope<'a> {
    source: &'a Source,
    given: Vec<(&'static Key, Range<usize>)>,
}

impl Key {
    const fn new(path: &'static str, acts_on: &'static [RuntimeKind], role: Role) -> Self {
        Self { path, acts_on, role, harmless: None }
    }

    const fn unless(self, harmless: &'static str) -> Self {
        Self { harmless: Some(harmless), ..self }
    }

    /// Where its value is. OpenSandbox's files write an unset key as an empty value.
    fn find(&self, root: &DeTable) -> Option<Range<usize>> {
        let (table, name) = self.path.split_once('.')?;
        let tables = match root.get(table)? {
            array if array.get_ref().is_array() => &array.get_ref().as_array()?[..],
            table => std::slice::from_ref(table),
        };
        let value = tables.iter().find_map(|table| table.get_ref().get(name))?;
        let is_empty = match value.get_ref() {
            DeValue::String(text) => text.is_empty(),
            DeValue::Array(items) => items.is_empty(),
            DeValue::Table(table) => table.is_empty(),
            _ => false,
        };
        (!is_empty).then(|| value.span())
    }
}

impl<'a> Scope<'a> {
    /// `source` has been parsed without error.
    pub(super) fn of(source: &'a Source) -> Self {
        let root = DeTable::parse(source.text()).map(|root| root.into_inner()).unwrap_or_default();
        Self {
            source,
            given: KEYS.iter().filter_map(|key| Some((key, key.find(&root)?))).collect(),
        }
    }

    /// Returns the keys that the server does not use, but that have a use beside it.
    pub(super) fn check_server(
        &self,
        runtime: RuntimeKind,
    ) -> Result<Vec<&'static str>, SourceError> {
        // One file may serve several runtimes, or a server and its node's runs.
        let is_isolated =
            self.picks_gvisor() || runtime != Local && self.picks_oci_runtime(runtime);
        let mut unused = Vec::new();
        for (key, span) in self.without_effect(runtime) {
            if key.role == Role::Commands || (key.role == Role::Isolation && is_isolated) {
                unused.push(key.path);
                continue;
            }
            let needed: Vec<_> = key.acts_on.iter().map(|it| format!("\"{it}\"")).collect();
            let cure = match (key.role, runtime) {
                (Role::Isolation, Local) => {
                    "use [secure_runtime] type = \"gvisor\", or [runtime] oci_runtime"
                }
                (Role::Isolation, Docker) => "use [secure_runtime] docker_runtime",
                (Role::Isolation, Kubernetes) => "use [kubernetes] runtime_class",
                (Role::Confinement, Kubernetes) => "see [kubernetes] pod_template",
                _ => "remove it",
            };
            let cause = format!(
                "this key needs [runtime] type = {}: {} has no effect on the {runtime} runtime; {cure}",
                needed.join(" or "),
                key.path
            );
            return Err(self.source.error(span.clone(), cause));
        }
        Ok(unused)
    }

    /// A run must not be confined less than the file asks.
    pub(super) fn check_run(&self) -> Result<(), SourceError> {
        for (key, span) in self.without_effect(Local) {
            let cure = match key.role {
                Role::Confinement => "give the run a configuration without it",
                Role::Isolation if !self.picks_gvisor() && !self.picks_oci_runtime(Local) => {
                    "say what runs use with [runtime] oci_runtime"
                }
                _ => continue,
            };
            let cause = format!(
                "{} has no effect on `sandgate run`, which uses the local runtime; {cure}",
                key.path
            );
            return Err(self.source.error(span.clone(), cause));
        }
        Ok(())
    }

    fn picks_oci_runtime(&self, runtime: RuntimeKind) -> bool {
        let picks = |key: &Key| key.role == Role::Isolation && key.acts_on.contains(&runtime);
        self.given.iter().any(|(key, _)| picks(key))
    }

    fn picks_gvisor(&self) -> bool {
        self.given.iter().any(|given| given.0.harmless == Some(GVISOR) && self.is_harmless(given))
    }

    fn is_harmless(&self, (key, span): &(&Key, Range<usize>)) -> bool {
        let value = self.source.text()[span.clone()].trim_matches(['"', '\'', ' ']);
        key.harmless.is_some_and(|harmless| harmless.eq_ignore_ascii_case(value))
    }

    fn without_effect(
        &self,
        runtime: RuntimeKind,
    ) -> impl Iterator<Item = &(&'static Key, Range<usize>)> {
        self.given
            .iter()
            .filter(move |given| !given.0.acts_on.contains(&runtime) && !self.is_harmless(given))
    }
}
