//! The record of a verdict, for whoever keeps count or keeps a log.

use std::{fmt, net::IpAddr};

use sandgate_policies::{Host, Protocol, Request, Verdict};

/// Receives every verdict. It is called on the request path, so it must not block.
pub trait FlowSink: Send + Sync + 'static {
    fn record(&self, flow: &FlowRecord);
}

/// Never holds a query string or a header value.
#[derive(Debug, Clone, Copy)]
pub struct FlowRecord<'a> {
    pub sandbox: &'a str,
    pub kind: Kind,
    pub verdict: Verdict<'a>,
    pub host: Option<&'a Host>,
    pub address: Option<IpAddr>,
    pub port: Option<u16>,
    pub request: Option<Request<'a>>,
    /// The name of the secret that the request is given.
    pub secret: Option<&'a str>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Kind {
    Dns,
    Tcp,
    Udp,
    Tls,
    Http,
    /// A packet that is neither TCP nor UDP.
    Packet,
}

impl<'a> FlowRecord<'a> {
    pub(crate) fn new(sandbox: &'a str, kind: Kind, verdict: Verdict<'a>) -> Self {
        Self {
            sandbox,
            kind,
            verdict,
            host: None,
            address: None,
            port: None,
            request: None,
            secret: None,
        }
    }
}

impl Kind {
    pub const ALL: [Self; 6] =
        [Self::Dns, Self::Tcp, Self::Udp, Self::Tls, Self::Http, Self::Packet];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Dns => "dns",
            Self::Tcp => "tcp",
            Self::Udp => "udp",
            Self::Tls => "tls",
            Self::Http => "http",
            Self::Packet => "packet",
        }
    }
}

impl From<Protocol> for Kind {
    fn from(protocol: Protocol) -> Self {
        match protocol {
            Protocol::Tcp => Self::Tcp,
            Protocol::Udp => Self::Udp,
            Protocol::Tls => Self::Tls,
            Protocol::Http => Self::Http,
        }
    }
}

/// The kind and the destination, such as `tls example.com:443`.
impl fmt::Display for FlowRecord<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.kind.as_str())?;
        match (self.host, self.address) {
            (Some(host), _) => write!(f, " {host}")?,
            (None, Some(IpAddr::V6(address))) => write!(f, " [{address}]")?,
            (None, Some(address)) => write!(f, " {address}")?,
            (None, None) => {}
        }
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}
