//! Keeps an API caller from having the kubelet pull from a closed address.
//!
//! Only the registry's own name and addresses are checked. The Docker runtime also fetches the
//! manifest and follows its redirects, but a replica cannot: nodes may have a mirror, credentials
//! or a route that pods lack, so a fetch that failed here would say nothing about the pull.

use std::{net::IpAddr, sync::Arc, time::Duration};

use ipnet::IpNet;
use sandgate_images::{Caller, Name};
use sandgate_policies::{Cidr, Node};
use sandgate_runtime::Error;
use tokio::{net::lookup_host, time::timeout};

const DEFAULT_REGISTRY: &str = "docker.io";
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(5);

/// The operator's settings that decide which registries an API caller may name.
#[derive(Default)]
pub struct RegistryRules {
    /// `[images] trusted_registries`.
    pub trusted: Vec<String>,
    /// `[egress] internal`.
    pub internal: Vec<Cidr>,
    /// `[egress] allow_internal`.
    pub allow_internal: Vec<Cidr>,
}

impl RegistryRules {
    /// `nodes` are the addresses of the cluster's nodes, which are closed even if they are public.
    pub(super) async fn check(&self, image: &str, nodes: Vec<IpAddr>) -> Result<(), Error> {
        let name: Name = image.parse()?;
        let repository = name.repository();
        let (registry, path) = repository.split_once('/').unwrap_or((&repository, ""));
        // containerd reads `Host/image` as an image at `Host`, where `Name` sees Docker Hub.
        if path.contains(|letter: char| letter.is_ascii_uppercase()) {
            let message = format!("{image:?} is not an image reference: it must be in lower case");
            return Err(Error::UnknownImage(message));
        }
        // The caller chooses no address by naming the default registry.
        if registry == DEFAULT_REGISTRY {
            return Ok(());
        }

        let listed = self.internal.iter().map(|cidr| cidr.net());
        let internal = nodes.into_iter().map(IpNet::from).chain(listed);
        let node = Arc::new(Node::new(internal, &self.allow_internal));
        let settings = sandgate_images::Settings {
            trusted_registries: self.trusted.clone(),
            ..<_>::default()
        };
        let Some(node) = settings.guard(&name, &Caller::Api { node, is_tenant: false }) else {
            return Ok(());
        };
        let host = registry.rsplit_once(':').map_or(registry, |(host, _port)| host);
        if resolve(host).await.into_iter().any(|address| node.is_closed(address)) {
            return Err(Error::Pull(format!(
                "cannot pull {name} from its registry: it is at a private or internal address, \
                 which is closed to API callers; the operator can list the registry under \
                 [images] trusted_registries"
            )));
        }
        Ok(())
    }
}

/// Empty if the name does not resolve here. The nodes may still reach it through a mirror.
async fn resolve(host: &str) -> Vec<IpAddr> {
    // A node's resolver may answer for all of `.localhost` by itself (RFC 6761).
    if host.rsplit('.').next().is_some_and(|last| last.eq_ignore_ascii_case("localhost")) {
        return vec![std::net::Ipv4Addr::LOCALHOST.into()];
    }
    match timeout(LOOKUP_TIMEOUT, lookup_host((host, 0))).await {
        Ok(Ok(found)) => found.map(|address| address.ip()).collect(),
        _ => {
            tracing::debug!(host, "the registry's name does not resolve in this replica");
            Vec::new()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_registry_at_a_closed_address_must_be_trusted() {
        let rules = RegistryRules { trusted: vec!["10.0.0.2".into()], ..<_>::default() };
        let check = async |image| rules.check(image, vec![[203, 0, 113, 1].into()]).await;
        for image in ["10.0.0.1/a", "localhost:5000/a", "x.localhost/a", "203.0.113.1:5000/a"] {
            assert!(matches!(check(image).await, Err(Error::Pull(_))), "{image}");
        }
        for image in ["10.0.0.2:5000/a", "203.0.113.2/a", "python:3.12"] {
            assert!(check(image).await.is_ok(), "{image}");
        }
        assert!(matches!(check("Internal/a").await, Err(Error::UnknownImage(_))));
    }
}
