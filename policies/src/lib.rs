//! The policy model: parse, compile, decide. Nothing here does I/O.
//!
//! A TOML [`PolicyFile`] and OpenSandbox's [`NetworkPolicy`] each compile to a [`Layer`]. A
//! [`Policy`] stacks layers over the closed address ranges, and [`Policy::decide`] turns a [`Flow`]
//! into a [`Verdict`]. The kernel's tables are a projection of that same function: see
//! [`Policy::lanes`].

#![forbid(unsafe_code)]

mod address;
mod effective;
mod file;
mod flow;
mod host;
mod json;
mod lanes;
mod layer;
mod lenient;
mod path;
mod policy;
mod ports;
mod preset;
mod probe;
mod request;
mod review;
mod rule;
mod scope;
mod source;

pub use address::{Cidr, Node};
pub use effective::{Effective, Obstacle};
pub use file::{
    Auth, AwsSigV4, Ingress, IngressAccess, MAX_POLICY_BYTES, OAuth2, PolicyFile, SecretRule,
    SecretSource, Test, is_injectable_header,
};
pub use flow::{Flow, Protocol, Request, Transport, Verdict};
pub use host::{Host, HostPattern};
pub use json::{NetworkPolicy, NetworkRule, Target};
pub use lanes::{Lane, PortLanes};
pub use layer::Layer;
pub use lenient::closest;
pub use policy::Policy;
pub use ports::PortSet;
pub use preset::Preset;
pub use probe::Probe;
pub use request::{FormScanner, RequestHead};
pub use review::{Base, Difference, Learned, Observations, Observed, Warning, learn};
pub use rule::Action;
pub use scope::{Place, Rank, Scheme, Scope};
pub use source::{Source, SourceError};

/// The most hosts and CIDRs that one layer may list.
pub const MAX_TARGETS: usize = 100_000;

/// The JSON Schema of a policy file.
pub const SCHEMA: &str = include_str!("../schema.json");

/// A value that cannot be part of a policy. The message names the value and the cure.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(String);

/// Lets serde read a type through its `FromStr`, so that errors carry the value's position.
macro_rules! deserialize_from_str {
    ($($name:ty),+) => {$(
        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                struct Text;
                impl serde::de::Visitor<'_> for Text {
                    type Value = $name;
                    fn expecting(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                        f.write_str("a string")
                    }
                    fn visit_str<E: serde::de::Error>(self, text: &str) -> Result<$name, E> {
                        text.parse().map_err(E::custom)
                    }
                }
                input.deserialize_str(Text)
            }
        }
    )+};
}
deserialize_from_str!(
    Cidr,
    HostPattern,
    Probe,
    Target,
    path::PathPattern,
    rule::Method,
    file::Listed<Cidr>,
    file::Listed<HostPattern>
);
