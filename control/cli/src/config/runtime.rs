//! `[runtime]`, and OpenSandbox's `[docker]` and `[secure_runtime]`.

use std::{collections::BTreeMap, fmt, fs, num::NonZeroU32, path::PathBuf, time::Duration};

use anyhow::anyhow;
use nix::sys::sysinfo::sysinfo;
use rustix::thread::CapabilitySet;
use sandgate_policies::{Source, SourceError};
use sandgate_runtime::{
    DockerSettings, Limits, LocalSettings, Mount, MountSource, Privileges, SharedImage,
};
use serde::Deserialize;
use toml::Spanned;

use super::{
    File,
    check::{self, Checker},
};

/// The secure runtime that every runtime has, and its usual RuntimeClass.
pub(super) const GVISOR: &str = "gvisor";
const DISK_QUOTA: u64 = 20 << 30;
/// Twice what the SDKs ask for: room for a compiler or a browser.
const DEFAULT_MEMORY: u64 = 4 << 30;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Runtime {
    r#type: Option<Spanned<String>>,
    /// For the local runtime.
    oci_runtime: Option<String>,
    user_namespace: Option<bool>,
    nested_namespaces: Option<Spanned<bool>>,
    default_memory: Option<Spanned<check::Amount>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Docker {
    network_mode: Option<Spanned<String>>,
    api_timeout: Option<NonZeroU32>,
    drop_capabilities: Vec<Spanned<String>>,
    apparmor_profile: Option<Spanned<String>>,
    no_new_privileges: Option<bool>,
    seccomp_profile: Option<Spanned<String>>,
    shared_images: Vec<Spanned<String>>,
    // The next three keys apply on every runtime.
    pids_limit: Option<NonZeroU32>,
    pub sandbox_env: BTreeMap<String, String>,
    sandbox_binds: Vec<Spanned<String>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct SecureRuntime {
    r#type: Option<Spanned<String>>,
    docker_runtime: Option<Spanned<String>>,
    k8s_runtime_class: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum RuntimeKind {
    Local,
    Docker,
    Kubernetes,
}

impl fmt::Display for RuntimeKind {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Local => "local",
            Self::Docker => "docker",
            Self::Kubernetes => "kubernetes",
        })
    }
}

impl Runtime {
    pub(super) fn kind(&self, check: &Checker) -> Result<RuntimeKind, SourceError> {
        let kind =
            check.one(&self.r#type, |name| match name.trim().to_ascii_lowercase().as_str() {
                "local" => Ok(RuntimeKind::Local),
                "docker" => Ok(RuntimeKind::Docker),
                "kubernetes" => Ok(RuntimeKind::Kubernetes),
                _ => Err(anyhow!(
                    "{name:?} is not a runtime; use \"local\", \"docker\" or \"kubernetes\""
                )),
            })?;
        Ok(kind.unwrap_or(RuntimeKind::Local))
    }

    /// In bytes. `None` if the operator wants no limit.
    pub(super) fn default_memory(&self, check: &Checker) -> Result<Option<u64>, SourceError> {
        let given = check.one(&self.default_memory, |amount| size_or_none(&amount.0, "4Gi"))?;
        // A limit that the node cannot reach protects nothing. A cluster's nodes are not known here.
        let is_one_machine = self.kind(check)? != RuntimeKind::Kubernetes;
        let node = sysinfo().ok().filter(|_| is_one_machine);
        let usual = node.map_or(DEFAULT_MEMORY, |node| DEFAULT_MEMORY.min(node.ram_total() / 2));
        Ok(given.unwrap_or(Some(usual)))
    }
}

impl SecureRuntime {
    fn is_gvisor(&self) -> bool {
        self.r#type.as_ref().is_some_and(|kind| kind.get_ref().trim().eq_ignore_ascii_case(GVISOR))
    }

    /// Absent if no secure runtime is asked for.
    pub(super) fn runtime_class(&self, check: &Checker) -> Result<Option<String>, SourceError> {
        let named = self.k8s_runtime_class.clone().filter(|name| !name.is_empty());
        let kind = self.r#type.clone().filter(|kind| !kind.get_ref().is_empty());
        let needed = check.one(&kind, |_| {
            let usual = self.is_gvisor().then(|| GVISOR.to_owned());
            named
                .clone()
                .or(usual)
                .ok_or_else(|| anyhow!("on Kubernetes, set k8s_runtime_class too"))
        })?;
        Ok(needed.or(named))
    }
}

impl Docker {
    pub(super) fn pids(&self) -> u32 {
        self.pids_limit.map_or(Limits::default().pids, NonZeroU32::get)
    }

    fn privileges(&self, check: &Checker) -> Result<Privileges, SourceError> {
        let drop_capabilities = check.all(&self.drop_capabilities, |given| {
            let name = given.trim().to_ascii_uppercase().trim_start_matches("CAP_").to_owned();
            match name == "ALL" || CapabilitySet::from_name(&name).is_some() {
                true => Ok(name),
                false => Err(anyhow!("drop_capabilities: {given:?} is not a Linux capability")),
            }
        })?;
        Ok(Privileges {
            drop_capabilities,
            no_new_privileges: self.no_new_privileges.unwrap_or(true),
        })
    }

    pub(super) fn mounts(&self, check: &Checker) -> Result<Vec<Mount>, SourceError> {
        check.all(&self.sandbox_binds, |text| {
            let (source, target, read_only) = match text.split(':').collect::<Vec<_>>()[..] {
                [source, target] | [source, target, "rw"] => (source, target, false),
                [source, target, "ro"] => (source, target, true),
                _ => return Err(anyhow!("{text:?} is not SOURCE:TARGET, with an optional :ro")),
            };
            let (origin, target) =
                (MountSource::Host(check::absolute(source)?), check::absolute(target)?);
            Ok(Mount { origin, beneath: PathBuf::new(), target, read_only })
        })
    }
}

pub(super) fn local(
    check: &Checker,
    file: &File,
    egress: &sandgate_egress::Settings,
) -> Result<LocalSettings, SourceError> {
    let needs_gvisor = file.secure_runtime.is_gvisor();
    let usual = if needs_gvisor { "runsc" } else { "runc" };
    let program = file.runtime.oci_runtime.as_deref().unwrap_or(usual);
    let absolute = |path: PathBuf| std::path::absolute(&path).unwrap_or(path);
    let user_namespace = file.runtime.user_namespace.unwrap_or(true);
    let nested =
        check.one(&file.runtime.nested_namespaces, |&nested| match nested && !user_namespace {
            true => Err(anyhow!(
                "nested_namespaces needs user_namespace, or a sandbox's root could take the node"
            )),
            false => Ok(nested),
        })?;
    Ok(LocalSettings {
        program: if program.contains('/') {
            absolute(check.0.resolve(program))
        } else {
            program.into()
        },
        needs_gvisor,
        images: file.images.settings(check, egress)?,
        data_dir: absolute(egress.dir.join("data")),
        privileges: file.docker.privileges(check)?,
        user_namespace,
        nested_namespaces: nested.unwrap_or(false),
        disk_quota: disk_quota(check, &file.storage.sandbox_quota)?,
        volume_quota: disk_quota(check, &file.storage.volume_quota)?,
    })
}

/// `None` if the runtime is another.
pub(super) fn docker(
    check: &Checker,
    file: &File,
    egress: &sandgate_egress::Settings,
) -> Result<Option<DockerSettings>, SourceError> {
    let File { runtime, docker, secure_runtime, .. } = file;
    check.one(&docker.network_mode, |mode| match mode.trim().to_ascii_lowercase().as_str() {
        "bridge" => Ok(()),
        "none" => Err(anyhow!(
            "a sandbox always has a link, so network_mode = \"none\" would cut nothing \
            off; remove it, and set [egress] guardrail to a file that allows nothing"
        )),
        "host" => Err(anyhow!(
            "a sandbox on the host's network has no link of its own to filter, so no \
            policy could be enforced; remove network_mode"
        )),
        _ => Err(anyhow!(
            "a sandbox joins no Docker network, which would be a way around its policy; \
            remove network_mode, and open what it needs with a rule"
        )),
    })?;
    if runtime.kind(check)? != RuntimeKind::Docker {
        return Ok(None);
    }
    let set =
        |value: &Option<Spanned<String>>| value.clone().filter(|text| !text.get_ref().is_empty());
    let [apparmor, seccomp, kind, named] = [
        &docker.apparmor_profile,
        &docker.seccomp_profile,
        &secure_runtime.r#type,
        &secure_runtime.docker_runtime,
    ]
    .map(set);
    let usual = check.one(&kind, |kind| match kind.trim().to_ascii_lowercase().as_str() {
        GVISOR => Ok("runsc".to_owned()),
        "kata" => Ok("kata-runtime".to_owned()),
        _ => {
            Err(anyhow!("{kind:?} is not a secure runtime for Docker; use \"gvisor\" or \"kata\""))
        }
    })?;
    Ok(Some(DockerSettings {
        privileges: docker.privileges(check)?,
        apparmor_profile: apparmor.map(Spanned::into_inner),
        seccomp_profile: check.one(&seccomp, |name| seccomp_profile(check.0, name))?,
        runtime: named.map(Spanned::into_inner).or(usual),
        images: file.images.settings(check, egress)?,
        shared_images: check.all(&docker.shared_images, |name| Ok(SharedImage::parse(name)?))?,
        api_timeout: docker.api_timeout.map(|seconds| Duration::from_secs(seconds.get().into())),
        disk_quota: disk_quota(check, &file.storage.sandbox_quota)?,
        volume_quota: disk_quota(check, &file.storage.volume_quota)?,
    }))
}

/// In bytes. `None` if the operator wants no limit.
pub(super) fn disk_quota(
    check: &Checker,
    key: &Option<Spanned<String>>,
) -> Result<Option<u64>, SourceError> {
    let given = check.one(key, |text| size_or_none(text, "20Gi"))?;
    Ok(given.unwrap_or(Some(DISK_QUOTA)))
}

pub(super) fn size_or_none(text: &str, example: &str) -> anyhow::Result<Option<u64>> {
    if text.trim() == "0" {
        return Ok(None);
    }
    sandgate_server::memory_bytes(text).map(Some).map_err(|_| {
        anyhow!("{text:?} is not a size such as {example:?} (at least \"16Mi\"), or \"0\" for none")
    })
}

fn seccomp_profile(source: &Source, name: &str) -> anyhow::Result<String> {
    if name == "unconfined" {
        return Ok(name.to_owned());
    }
    let path = source.resolve(name);
    let bytes =
        fs::read(&path).map_err(|error| anyhow!("cannot read {}: {error}", path.display()))?;
    let profile = serde_json::from_str::<serde_json::Value>(Source::new(&path, &bytes).text());
    Ok(profile.map_err(|error| anyhow!("{} is not JSON: {error}", path.display()))?.to_string())
}
