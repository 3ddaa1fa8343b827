//! The server configuration. Every key is optional, and one that neither we nor OpenSandbox knows
//! is an error.

mod check;
mod egress;
mod foreign;
mod gateway;
mod header_resolvers;
mod images;
mod kubernetes;
mod otel;
mod pools;
mod runtime;
mod scope;
mod tenants;

use std::{
    fs::{self, DirBuilder},
    net::SocketAddr,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::Context;
use anyhow::anyhow;
use bytesize::ByteSize;
use check::Checker;
pub(crate) use kubernetes::Kubernetes;
pub(crate) use otel::Otel;
use sandgate_egress::{CertificateAuthority, Quota};
use sandgate_gateway::Tls;
use sandgate_policies::{Source, SourceError};
use sandgate_runtime::{DockerSettings, LocalSettings};
use sandgate_server::{AuditSettings, PolicyPaths};
use scope::Scope;
use serde::Deserialize;
use toml::Spanned;

/// Every key, commented out.
pub(crate) const TEMPLATE: &str = include_str!("template.toml");
/// It outranks the file, as in OpenSandbox.
const KEY_VARIABLE: &str = "OPENSANDBOX_SERVER_API_KEY";
const DRAIN_TIMEOUT: Duration = Duration::from_hours(1);
const STATE_DIR: &str = "/var/lib/sandgate";

/// A configuration that has been checked.
pub(crate) struct Config {
    pub api: SocketAddr,
    pub api_key: Option<String>,
    pub api_tls: Option<Tls>,
    /// How long a process keeps its connections after an upgrade.
    pub drain_timeout: Duration,
    pub gateway: sandgate_gateway::Settings,
    pub sandboxes: sandgate_server::Settings,
    /// Not read yet: a broken policy file must not stop a command that has no use for it.
    pub policies: PolicyPaths,
    /// Absent: beside the state directory.
    vault_key_file: Option<PathBuf>,
    /// Its `dir` is the whole state directory, until a command takes its own part of it.
    pub egress: sandgate_egress::Settings,
    pub flows: sandgate_egress::flowlog::Settings,
    pub otel: Otel,
    /// `sandgate run` and `sandgate image` use these whatever the server's runtime is.
    pub local: LocalSettings,
    /// Present if the server's runtime is Docker.
    pub docker: Option<DockerSettings>,
    /// Present if it is Kubernetes.
    pub kubernetes: Option<Kubernetes>,
    /// The keys of OpenSandbox's that are in the file, and mean nothing here.
    ignored: Vec<String>,
    /// Those that the server's runtime does not use, but a command or another runtime does.
    unused: Vec<&'static str>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    server: Server,
    runtime: runtime::Runtime,
    docker: runtime::Docker,
    kubernetes: kubernetes::Table,
    secure_runtime: runtime::SecureRuntime,
    images: images::Images,
    gateway: gateway::Gateway,
    ingress: gateway::Ingress,
    egress: egress::Egress,
    network: egress::Network,
    quota: Quota,
    flows: sandgate_egress::flowlog::Settings,
    audit: Audit,
    otel: otel::Table,
    approvals: sandgate_egress::approvals::Settings,
    storage: Storage,
    vault: Vault,
    header_resolver: Vec<header_resolvers::Table>,
    pool: Vec<pools::Pool>,
    tenant: Vec<tenants::Tenant>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Server {
    host: Option<Spanned<String>>,
    port: Option<u16>,
    api_key: Option<Spanned<String>>,
    state_dir: Option<Spanned<String>>,
    tls_certificate: Option<Spanned<String>>,
    tls_key: Option<Spanned<String>>,
    max_sandbox_timeout_seconds: Option<Spanned<i64>>,
    drain_timeout: Option<Spanned<String>>,
    /// OpenSandbox's name for the host of `public_address`.
    eip: Option<Spanned<String>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Storage {
    allowed_host_paths: Vec<Spanned<String>>,
    sandbox_quota: Option<Spanned<String>>,
    volume_quota: Option<Spanned<String>>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Vault {
    key_file: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Audit {
    max_size: Option<Spanned<check::Amount>>,
}

impl Audit {
    fn settings(&self, check: &Checker) -> Result<AuditSettings, SourceError> {
        let max_size = check.one(&self.max_size, |amount| {
            let size = amount.0.parse().map(|size: ByteSize| size.as_u64());
            let size = size.ok().filter(|size| *size >= AuditSettings::MIN_SIZE);
            size.ok_or_else(|| anyhow!("max_size must be at least \"256Ki\", as in \"16Mi\""))
        })?;
        let default = AuditSettings::default();
        Ok(AuditSettings { max_size: max_size.unwrap_or(default.max_size), ..default })
    }
}

impl Config {
    pub(crate) fn load(path: Option<&Path>) -> Result<Self, SourceError> {
        Self::read(path, |_| Ok(()))
    }

    /// Also refuses the keys that would confine a server's sandboxes, but not that of a run.
    pub(crate) fn load_for_run(path: Option<&Path>) -> Result<Self, SourceError> {
        Self::read(path, |scope| scope.check_run())
    }

    fn read(
        path: Option<&Path>,
        check_scope: fn(&Scope) -> Result<(), SourceError>,
    ) -> Result<Self, SourceError> {
        let bytes = path.map(|path| fs::read(path).map_err(|error| SourceError::new(path, error)));
        let path = path.unwrap_or(Path::new(""));
        let source = Source::new(path, &bytes.transpose()?.unwrap_or_default());
        let (text, ignored) = foreign::blank_out(&source)?;
        let source = Source::new(path, text.as_bytes());
        let file: File = source.parse()?;
        let check = Checker(&source);
        let scope = Scope::of(&source);
        let unused = scope.check_server(file.runtime.kind(&check)?)?;
        check_scope(&scope)?;

        let server = &file.server;
        let port = server.port.unwrap_or(8080);
        let api =
            check.one(&server.host, |host| match check::authority(host).parse::<SocketAddr>() {
                Ok(whole) if server.port.is_none_or(|port| port == whole.port()) => Ok(whole),
                Ok(_) => Err(anyhow!("host has a port, and port gives another")),
                Err(_) => {
                    let bare = check::authority(host).trim_matches(['[', ']']);
                    check::socket_address((bare, port), host, "127.0.0.1")
                }
            })?;
        let api = api.unwrap_or(([127, 0, 0, 1], port).into());
        let inherited = std::env::var(KEY_VARIABLE).ok().filter(|key| !key.is_empty());
        let inherited = inherited.map(|key| check::api_key(&key)).transpose();
        let inherited =
            inherited.map_err(|cause| SourceError::new(Path::new(KEY_VARIABLE), cause))?;
        let api_key = inherited.or(check.one(&server.api_key, |key| check::api_key(key))?);
        let state_dir = check.one(&server.state_dir, |dir| match dir.is_empty() {
            true => Err(anyhow!("state_dir is empty")),
            false => Ok(source.resolve(dir)),
        })?;
        let state_dir = state_dir.unwrap_or(STATE_DIR.into());
        let drain_timeout = check.one(&server.drain_timeout, |text| {
            humantime::parse_duration(text.trim())
                .map_err(|_| anyhow!("{text:?} is not a time such as \"90s\" or \"1h\""))
        })?;

        let (gateway, access) = gateway::settings(&check, &file, api)?;
        let egress = egress::settings(&check, &file, state_dir)?;
        let pids = file.docker.pids();
        let pools = pools::settings(&check, &file.pool, pids)?;

        let sandboxes = sandgate_server::Settings {
            access,
            max_timeout: check.one(
                &server.max_sandbox_timeout_seconds,
                |seconds| match seconds {
                    60.. => Ok(*seconds),
                    _ => Err(anyhow!("max_sandbox_timeout_seconds must be at least 60")),
                },
            )?,
            host_paths: check
                .all(&file.storage.allowed_host_paths, |path| check::absolute(path))?,
            env: file.docker.sandbox_env.clone(),
            mounts: file.docker.mounts(&check)?,
            pids,
            default_memory: file.runtime.default_memory(&check)?,
            sandbox_quota: runtime::disk_quota(&check, &file.storage.sandbox_quota)?,
            tenants: tenants::settings(&check, &file, api_key.as_deref(), &pools)?,
            pools,
            resolvers: header_resolvers::settings(&check, &file)?,
            audit: file.audit.settings(&check)?,
        };
        Ok(Self {
            api,
            api_key,
            api_tls: check.tls(&server.tls_certificate, &server.tls_key)?,
            drain_timeout: drain_timeout.unwrap_or(DRAIN_TIMEOUT),
            gateway,
            sandboxes,
            policies: egress::policy_paths(&check, &file)?,
            vault_key_file: file.vault.key_file.as_ref().map(|path| source.resolve(path)),
            flows: sandgate_egress::flowlog::Settings {
                file: file.flows.file.as_ref().map(|path| source.resolve(path)),
                ..file.flows.clone()
            },
            otel: file.otel.settings(&check)?,
            local: runtime::local(&check, &file, &egress)?,
            docker: runtime::docker(&check, &file, &egress)?,
            kubernetes: kubernetes::settings(&check, &file, &egress.dir)?,
            egress,
            ignored,
            unused,
        })
    }

    /// A warning that names the keys of OpenSandbox's that mean nothing here.
    pub(crate) fn foreign_keys(&self) -> Option<String> {
        let keys = self.ignored.join(", ");
        (!keys.is_empty())
            .then(|| format!("these keys of OpenSandbox's have no meaning here: {keys}"))
    }

    /// A warning that names every key that the server accepts and does not use.
    pub(crate) fn ignored_keys(&self) -> Option<String> {
        let keys = self.unused.join(", ");
        let unused = (!keys.is_empty())
            .then(|| format!("the server's runtime does not use these keys: {keys}"));
        self.foreign_keys().into_iter().chain(unused).reduce(|both, more| format!("{both}; {more}"))
    }

    pub(crate) fn database(&self) -> PathBuf {
        self.egress.dir.join("sandgate.db")
    }

    pub(crate) fn vault_key_file(&self) -> anyhow::Result<PathBuf> {
        match &self.vault_key_file {
            Some(path) => Ok(path.clone()),
            None => Ok(self.private_dir("")?.with_added_extension("key")),
        }
    }

    /// The PEM certificates that sandboxes trust besides the node's.
    pub(crate) fn sandbox_roots(&self, authority: &CertificateAuthority) -> String {
        [&self.egress.extra_roots, authority.certificate()].concat()
    }

    /// Makes a directory in the state directory that only root can enter, and returns its real path.
    pub(crate) fn private_dir(&self, name: &str) -> anyhow::Result<PathBuf> {
        let dir = self.egress.dir.join(name);
        let made = DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&dir)
            .and_then(|()| dir.canonicalize());
        made.with_context(|| format!("cannot create {}", dir.display()))
    }
}
