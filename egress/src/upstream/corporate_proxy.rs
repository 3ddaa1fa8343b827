//! A corporate proxy, through which the proxied traffic of sandboxes is tunnelled with CONNECT.

use std::{io, net::IpAddr};

use data_encoding::BASE64;
use http::Uri;
use percent_encoding::percent_decode_str;
use sandgate_policies::{Host, Target};
use serde::Deserialize;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use zeroize::Zeroizing;

use crate::secret::Secret;

const MAX_REPLY_HEAD: usize = 16 << 10;

#[derive(Clone, Deserialize)]
#[serde(try_from = "ProxyTable")]
pub struct UpstreamProxy {
    pub(super) host: String,
    pub(super) port: u16,
    /// The value of `Proxy-Authorization`.
    pub(super) credentials: Option<Secret>,
    except: Vec<Target>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ProxyTable {
    url: Secret,
    username: Option<String>,
    password: Option<Secret>,
    /// The header's whole value, as OpenSandbox takes it.
    authorization: Option<Secret>,
    #[serde(default)]
    except: Vec<Target>,
}

/// Never quotes the configuration, which may hold a password.
#[derive(Debug, thiserror::Error)]
pub enum InvalidProxy {
    #[error("upstream_proxy.url must be like \"http://proxy.example:3128\"")]
    Url,
    #[error("upstream_proxy needs both username and password, either as keys or in the URL")]
    IncompleteCredentials,
    #[error("upstream_proxy takes a password or authorization, not both")]
    TwoCredentials,
    #[error("upstream_proxy.authorization must be one line")]
    NotOneLine,
}

impl UpstreamProxy {
    pub(super) fn applies_to(&self, host: Option<&Host>, address: Option<IpAddr>) -> bool {
        !self.except.iter().any(|target| match target {
            Target::Host(pattern) => host.is_some_and(|host| pattern.matches(host)),
            Target::Cidr(cidr) => address.is_some_and(|address| cidr.net().contains(&address)),
        })
    }

    /// Asks the proxy at the far end of `stream` for a tunnel to `target`, which is `host:port`.
    pub(super) async fn tunnel(&self, stream: &mut TcpStream, target: &str) -> io::Result<()> {
        let mut request = vec!["CONNECT ", target, " HTTP/1.1\r\nHost: ", target, "\r\n"];
        if let Some(credentials) = &self.credentials {
            request.extend(["Proxy-Authorization: ", credentials.expose(), "\r\n"]);
        }
        request.push("\r\n");
        stream.write_all(Zeroizing::new(request.concat()).as_bytes()).await?;

        // Read a byte at a time, because what follows the head belongs to the tunnel.
        let mut head = Vec::new();
        while !head.ends_with(b"\n\r\n") && !head.ends_with(b"\n\n") && head.len() < MAX_REPLY_HEAD
        {
            head.push(stream.read_u8().await?);
        }
        let mut headers = [httparse::EMPTY_HEADER; 64];
        let mut reply = httparse::Response::new(&mut headers);
        match (reply.parse(&head), reply.code) {
            (Ok(httparse::Status::Complete(_)), Some(200..300)) => Ok(()),
            (_, Some(code)) => Err(io::Error::other(format!("it answered CONNECT with {code}"))),
            (_, None) => Err(io::Error::other("its answer is not HTTP")),
        }
    }
}

impl TryFrom<ProxyTable> for UpstreamProxy {
    type Error = InvalidProxy;

    fn try_from(table: ProxyTable) -> Result<Self, Self::Error> {
        let url: Uri = table.url.expose().parse().map_err(|_| InvalidProxy::Url)?;
        let authority = url
            .authority()
            .filter(|_| url.scheme_str() == Some("http") && url.path() == "/")
            .ok_or(InvalidProxy::Url)?;
        let (in_url, address) = authority
            .as_str()
            .rsplit_once('@')
            .map_or((None, authority.as_str()), |(pair, rest)| (Some(pair), rest));
        let port = if address == authority.host() { Some(80) } else { authority.port_u16() };
        let pair = match (in_url, table.username, table.password) {
            (None, None, None) => None,
            (Some(pair), None, None) => {
                Some(Zeroizing::new(percent_decode_str(pair).collect::<Vec<u8>>()))
            }
            (None, Some(user), Some(password)) => {
                Some(Zeroizing::new([&user, password.expose()].join(":").into()))
            }
            _ => return Err(InvalidProxy::IncompleteCredentials),
        };
        let basic = |pair: &[u8]| ["Basic ", &Zeroizing::new(BASE64.encode(pair))].concat().into();
        let credentials = match (pair, table.authorization) {
            (Some(_), Some(_)) => return Err(InvalidProxy::TwoCredentials),
            (_, Some(value)) if value.expose().contains(char::is_control) => {
                return Err(InvalidProxy::NotOneLine);
            }
            (pair, value) => value.or(pair.map(|pair| basic(&pair))),
        };
        Ok(Self {
            host: authority.host().to_owned(),
            port: port.ok_or(InvalidProxy::Url)?,
            credentials,
            except: table.except,
        })
    }
}
