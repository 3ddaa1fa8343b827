//! Everything between a sandbox and the network: its veth, its DNS server, the proxy and the vault.
//!
//! [`Egress`] is the control interface. Each of its changes is in force when the call returns.
//!
//! A module imports only from those listed below it.
//!
//! | Module | Job |
//! |---|---|
//! | `service` | [`Egress`]: starts the servers, attaches sandboxes and applies their policies |
//! | `proxy` | The checked and inspected lanes: sniffing, passthrough, and HTTP in `proxy/http` |
//! | `dns` | The filtering DNS server that sandboxes query |
//! | `sandbox` | One sandbox's policy, limits, open connections and FQDN cache |
//! | `secrets` | The vault, the sources of secrets, request signing and the certificate authority |
//! | `flowlog` | The record of each verdict: its store, queries and sinks |
//! | `operator_client` | HTTP requests of other crates to the operator's servers |
//! | `settings` | The configuration of all of these |
//! | `token_store` | Where rotated refresh tokens are kept |
//! | `approvals` | The questions that held flows wait on, their answers, and the webhook |
//! | `upstream` | Connections from the node: resolver, happy eyeballs, CONNECT, TLS and the pool |
//! | `edge` | The edge namespace: veths, netlink, firewall, subnet, CNI and conntrack |
//! | `shares` | Each sandbox's part of the node's descriptors, ports, memory and kernel tables |
//! | `body` | The HTTP body type that `proxy`, `secrets` and `upstream` share |
//! | `wire` | Edits HTTP around hyper, where hyper alone would change or refuse it |
//! | `scrub`, `client_hello` | Stream parsers that do no I/O. They are public for the fuzz targets |
//! | `blocking`, `error`, `headers`, `quota`, `seal`, `secret`, `socket`, `target` | Small shared types |

#![forbid(unsafe_code)]

pub mod approvals;
mod blocking;
mod body;
pub mod client_hello;
mod dns;
mod edge;
mod error;
pub mod flowlog;
mod headers;
mod operator_client;
mod proxy;
mod quota;
mod sandbox;
pub mod scrub;
mod seal;
mod secret;
mod secrets;
mod service;
mod settings;
mod shares;
mod socket;
mod target;
mod token_store;
mod upstream;
mod wire;

pub use dns::Lookup;
pub use edge::{POD_EDGE_ADDRESS, SubnetChoice, dismantle, firewall_obstacles};
pub use error::{Error, Unenforceable};
pub use flowlog::{Ending, FlowRecord, FlowSink, Kind, Stage, Traffic};
pub use operator_client::OperatorClient;
pub use proxy::PostgresOpening;
pub use quota::{Quota, RateLimit};
pub use sandbox::{Grants, Rules, Sandbox, is_beyond_policy};
pub use sandgate_ebpf::is_kernel_too_old;
pub use seal::SealingKey;
pub use secret::Secret;
pub use secrets::{
    AuthorityError, Binding, CertificateAuthority, Credential, Form, HeaderResolver, HeaderRule,
    KEY_VARIABLE, Substitution,
};
pub use service::{Adopted, Egress, InheritedSockets, Starting};
pub use settings::{Services, Settings, Wiring};
pub use shares::{Exhausted, Level, Machine, Resource, Share, Shares};
pub use token_store::{SealedTokens, TokenFiles, TokenStore};
pub use upstream::UpstreamProxy;
