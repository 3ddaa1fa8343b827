//! A sandbox's route in the gateway: its open ports, and whether a request needs a token.

use sandgate_gateway::{Access, Backend, Route, Tokens};
use sandgate_policies::{Ingress, IngressAccess, PortSet};

use super::OperatorConfig;
use crate::model::record::{Record, StoredTokens};

impl OperatorConfig {
    /// The strictest of the server's settings, the policy files and the create request applies. A
    /// missing policy file closes every port.
    pub fn route(&self, record: &Record, backend: Backend) -> Route {
        let closed = || Some(Ingress { ports: Some(PortSet::default()), access: None });
        let tables: Vec<_> = (self.catalog().files_of(record).into_iter())
            .filter_map(|(_, loaded)| loaded.map_or_else(closed, |loaded| loaded.ingress.clone()))
            .collect();
        let needs_token = record.secure_access
            || tables.iter().any(|table| table.access == Some(IngressAccess::Token));
        let ports = tables
            .into_iter()
            .filter_map(|table| table.ports)
            .reduce(|a, b| PortSet::intersection(&a, &b));
        let StoredTokens { execd, policy, access, link_generation } = record.tokens.clone();
        Route {
            backend,
            tokens: Tokens { execd, policy, access, link_generation },
            access: if needs_token { Access::Token } else { self.settings.access },
            ports: ports.map(|ports| ports.ranges().to_vec()),
        }
    }
}
