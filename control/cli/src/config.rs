//! The server configuration. Every key is optional, and an unknown one is an error.

use std::{
    fs::{self, DirBuilder},
    net::{IpAddr, SocketAddr, ToSocketAddrs},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use anyhow::Context;
use ipnet::{IpNet, Ipv4Net};
use sandgate_egress::{Authority, Quota, SubnetChoice, UpstreamProxy};
use sandgate_gateway::{Access, EndpointStyle};
use sandgate_policies::{Cidr, Host, Source, SourceError};
use sandgate_server::Catalog;
use serde::{Deserialize, de::IgnoredAny};
use toml::Spanned;

/// A configuration that has been checked, with the files that it names already read.
pub(crate) struct Config {
    pub api: SocketAddr,
    pub api_key: Option<String>,
    pub gateway: sandgate_gateway::Settings,
    pub access: Access,
    pub catalog: Catalog,
    /// Absent: beside the state directory.
    pub vault_key_file: Option<PathBuf>,
    /// Its `dir` is the whole state directory, until a command takes its own part of it.
    pub egress: sandgate_egress::Settings,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct File {
    server: Server,
    runtime: Runtime,
    gateway: Gateway,
    egress: Egress,
    network: Network,
    quota: Quota,
    storage: Storage,
    vault: Vault,
    pool: Vec<Spanned<IgnoredAny>>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Server {
    host: Option<Spanned<String>>,
    port: Option<u16>,
    api_key: Option<Spanned<String>>,
    state_dir: Option<Spanned<String>>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Runtime {
    r#type: Option<Spanned<String>>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Gateway {
    listen: Option<Spanned<String>>,
    domain: Option<Spanned<String>>,
    public_address: Option<Spanned<String>>,
    endpoint_style: Option<EndpointStyle>,
    access: Option<Access>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Egress {
    dns_upstreams: Vec<Spanned<String>>,
    extra_ca_files: Vec<Spanned<String>>,
    policy_dir: Option<String>,
    default_policy: Option<Spanned<String>>,
    guardrail: Option<String>,
    allow_internal: Vec<Cidr>,
    upstream_proxy: Option<UpstreamProxy>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Network {
    subnet: Option<Spanned<Cidr>>,
    mtu: Option<Spanned<u32>>,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Storage {
    allowed_host_paths: Vec<Spanned<String>>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Vault {
    key_file: Option<String>,
}

/// Checks values, and points at the one that is wrong.
struct Checker<'a>(&'a Source);

impl Config {
    pub(crate) fn load(path: Option<&Path>) -> Result<Self, SourceError> {
        let source = match path {
            Some(path) => {
                Source::new(path, &fs::read(path).map_err(|error| SourceError::new(path, error))?)
            }
            None => Source::new(Path::new(""), b""),
        };
        let File { server, runtime, gateway, egress, network, quota, storage, vault, pool } =
            source.parse()?;
        let check = Checker(&source);

        check.all(&runtime.r#type, |name| match name.as_str() {
            "local" => Ok(()),
            "docker" | "kubernetes" => {
                Err(format!("this version has no {name} runtime; use \"local\""))
            }
            _ => Err(format!("{name:?} is not a runtime; use \"local\"")),
        })?;
        check.all(&pool, |_| Err::<(), _>("this version has no warm pools".into()))?;
        check.all(&storage.allowed_host_paths, |path| match path.starts_with('/') {
            true => Ok(()),
            false => Err(format!("{path:?} is not an absolute path")),
        })?;

        let port = server.port.unwrap_or(8080);
        let api = check.one(&server.host, |host| {
            socket_address((host.trim_matches(['[', ']']), port), host, "127.0.0.1")
        })?;
        let listen = check
            .one(&gateway.listen, |text| socket_address(text.as_str(), text, "127.0.0.1:28888"))?;
        let listen = listen.unwrap_or(([127, 0, 0, 1], 28888).into());
        let domain = check
            .one(&gateway.domain, |text| text.parse::<Host>().map_err(|error| error.to_string()))?;
        let default = check.one(&egress.default_policy, |name| match egress.policy_dir {
            Some(_) => Ok(name.clone()),
            None => Err("default_policy names a file in policy_dir, which is not set".into()),
        })?;
        let state_dir = check.one(&server.state_dir, |dir| match dir.is_empty() {
            true => Err("state_dir is empty".into()),
            false => Ok(source.resolve(dir)),
        })?;
        let [policy_dir, guardrail] = [&egress.policy_dir, &egress.guardrail]
            .map(|path| path.as_ref().map(|path| source.resolve(path)));

        Ok(Self {
            api: api.unwrap_or(([127, 0, 0, 1], port).into()),
            api_key: check.one(&server.api_key, |key| api_key(key))?,
            gateway: sandgate_gateway::Settings {
                address: listen,
                domain: domain.map_or("sandbox.localhost".into(), |domain| domain.to_string()),
                public_address: check.one(&gateway.public_address, |text| public_address(text))?,
                endpoint_style: gateway.endpoint_style.unwrap_or_default(),
            },
            access: gateway.access.unwrap_or(if listen.ip().is_loopback() {
                Access::Public
            } else {
                Access::Token
            }),
            catalog: Catalog::load(
                policy_dir.as_deref(),
                default.as_deref(),
                guardrail.as_deref(),
            )?,
            vault_key_file: vault.key_file.map(|path| source.resolve(path)),
            egress: sandgate_egress::Settings {
                dir: state_dir.unwrap_or("/var/lib/sandgate".into()),
                subnet: check
                    .one(&network.subnet, |cidr| subnet(*cidr))?
                    .map_or(SubnetChoice::Free, SubnetChoice::Fixed),
                mtu: check.one(&network.mtu, |mtu| match mtu {
                    576..=65535 => Ok(*mtu),
                    _ => Err("mtu must be from 576 to 65535".into()),
                })?,
                dns_upstreams: check.all(&egress.dns_upstreams, |text| name_server(text))?,
                extra_roots: check
                    .all(&egress.extra_ca_files, |path| certificates(&source.resolve(path)))?
                    .concat(),
                upstream_proxy: egress.upstream_proxy,
                allow_internal: egress.allow_internal,
                quota,
                workers: Vec::new(),
            },
        })
    }

    /// The PEM certificates that sandboxes trust besides the node's.
    pub(crate) fn sandbox_roots(&self, authority: &Authority) -> String {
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

impl Checker<'_> {
    fn all<'v, T: 'v, U>(
        &self,
        values: impl IntoIterator<Item = &'v Spanned<T>>,
        check: impl Fn(&T) -> Result<U, String>,
    ) -> Result<Vec<U>, SourceError> {
        values
            .into_iter()
            .map(|value| check(value.get_ref()).map_err(|cause| self.0.error(value.span(), cause)))
            .collect()
    }

    fn one<T, U>(
        &self,
        value: &Option<Spanned<T>>,
        check: impl Fn(&T) -> Result<U, String>,
    ) -> Result<Option<U>, SourceError> {
        Ok(self.all(value, check)?.pop())
    }
}

fn socket_address(
    address: impl ToSocketAddrs,
    text: &str,
    example: &str,
) -> Result<SocketAddr, String> {
    let found =
        address.to_socket_addrs().ok().and_then(|found| found.min_by_key(SocketAddr::is_ipv6));
    found.ok_or_else(|| format!("{text:?} is not an address to listen on, such as {example:?}"))
}

fn name_server(text: &str) -> Result<SocketAddr, String> {
    (text.parse().or_else(|_| text.parse::<IpAddr>().map(|address| (address, 53).into())))
        .map_err(|_| format!("{text:?} is not a name server's address, such as \"192.0.2.53:53\""))
}

fn api_key(key: &str) -> Result<String, String> {
    if key.is_empty() || key != key.trim() || !key.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
        return Err(
            "api_key must be printable ASCII, and not empty; leave it out to have one generated"
                .into(),
        );
    }
    Ok(key.to_owned())
}

fn public_address(text: &str) -> Result<String, String> {
    match text.parse::<http::uri::Authority>() {
        Ok(_) if !text.contains('@') => Ok(text.to_owned()),
        _ => Err(format!(
            "{text:?} is not a host with an optional port, such as \"gate.example.com:8443\""
        )),
    }
}

fn subnet(cidr: Cidr) -> Result<Ipv4Net, String> {
    match cidr.net() {
        IpNet::V4(net) if (8..=30).contains(&net.prefix_len()) => Ok(net),
        _ => Err("subnet must be an IPv4 range from /8 to /30".into()),
    }
}

/// Only the certificates of a PEM file. It may also hold a private key, which no sandbox may see.
fn certificates(path: &Path) -> Result<String, String> {
    const END: &str = "-----END CERTIFICATE-----";
    let bytes =
        fs::read(path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    let text = Source::new(path, &bytes);
    let blocks = text.text().split_inclusive(END).filter(|block| block.ends_with(END));
    let found: String = blocks
        .filter_map(|block| {
            Some(format!("{}\n", &block[block.rfind("-----BEGIN CERTIFICATE-----")?..]))
        })
        .collect();
    if found.is_empty() {
        return Err(format!("{} holds no PEM certificate", path.display()));
    }
    Ok(found)
}
