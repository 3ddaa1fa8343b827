//! The objects that tell a cluster's addresses. A range is best, since it also covers what is made
//! later. But no object with ranges exists on every cluster, so single addresses are read too.

use std::net::IpAddr;

use ipnet::IpNet;
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, GroupVersionKind},
    runtime::watcher,
};
use serde_json::Value;

use crate::labels;

/// A pod's IPv6 address stands for its whole link, so that each new pod does not add a range.
const POD_PREFIX_V6: u8 = 64;

pub(super) struct Source {
    group: &'static str,
    version: &'static str,
    pub plural: &'static str,
    scope: Scope,
    /// Dotted paths to strings that are addresses or ranges. A list on the way stands for each of
    /// its items.
    paths: &'static [&'static str],
}

#[derive(PartialEq, Eq)]
enum Scope {
    All,
    /// A sandbox accepts no connection, and there are too many for every agent to follow.
    OtherPods,
    /// The endpoints of the `kubernetes` Service. A managed control plane is on no node.
    Apiserver,
}

pub(super) const SOURCES: [Source; 8] = [
    // From Kubernetes 1.33, and before that only where the beta is turned on.
    Source::all("networking.k8s.io", "v1", "servicecidrs", &["spec.cidrs"]),
    Source::all("networking.k8s.io", "v1beta1", "servicecidrs", &["spec.cidrs"]),
    // A node sends a load balancer's address straight to the pods, past any firewall of the cloud.
    Source::all(
        "",
        "v1",
        "services",
        &["spec.clusterIPs", "spec.externalIPs", "status.loadBalancer.ingress.ip"],
    ),
    Source::all("", "v1", "nodes", &["spec.podCIDRs", "status.addresses.address"]),
    Source::all("crd.projectcalico.org", "v1", "ippools", &["spec.cidr"]),
    Source::all("cilium.io", "v2", "ciliumnodes", &["spec.ipam.podCIDRs"]),
    Source { scope: Scope::OtherPods, ..Source::all("", "v1", "pods", &["status.podIPs.ip"]) },
    Source {
        scope: Scope::Apiserver,
        ..Source::all("discovery.k8s.io", "v1", "endpointslices", &["endpoints.addresses"])
    },
];

impl Source {
    const fn all(
        group: &'static str,
        version: &'static str,
        plural: &'static str,
        paths: &'static [&'static str],
    ) -> Self {
        Self { group, version, plural, scope: Scope::All, paths }
    }

    pub(super) fn watch(&self, client: Client) -> (Api<DynamicObject>, watcher::Config) {
        // Reading needs no kind.
        let kind = GroupVersionKind::gvk(self.group, self.version, "");
        let resource = ApiResource::from_gvk_with_plural(&kind, self.plural);
        let config = watcher::Config::default();
        match self.scope {
            Scope::All => (Api::all_with(client, &resource), config),
            Scope::OtherPods => (
                Api::all_with(client, &resource),
                config.labels(&format!("{}!={}", labels::ROLE, labels::SANDBOX)),
            ),
            Scope::Apiserver => (
                Api::namespaced_with(client, "default", &resource),
                config.fields("metadata.name=kubernetes"),
            ),
        }
    }

    pub(super) fn ranges(&self, object: &Value) -> Vec<IpNet> {
        let range = |text: &str| match text.parse::<IpAddr>() {
            Ok(address @ IpAddr::V6(_)) if self.scope == Scope::OtherPods => {
                IpNet::new(address, POD_PREFIX_V6).ok()
            }
            Ok(address) => Some(address.into()),
            // Or else it is a node's name, or a headless Service's "None".
            Err(_) => text.parse().ok(),
        };
        let texts = self.paths.iter().flat_map(|path| strings(object, path));
        texts.filter_map(range).map(|range| range.trunc()).collect()
    }
}

fn strings<'a>(value: &'a Value, path: &str) -> Vec<&'a str> {
    let (name, rest) = path.split_once('.').unwrap_or((path, ""));
    match value {
        Value::Array(items) => items.iter().flat_map(|item| strings(item, path)).collect(),
        Value::Object(_) if !is_outside(value) => strings(&value[name], rest),
        Value::String(text) if path.is_empty() => vec![text],
        _ => Vec::new(),
    }
}

/// A disabled Calico pool may name any network that is not to be masqueraded. A load balancer that
/// is a proxy is reached as it is from the internet.
fn is_outside(part: &Value) -> bool {
    part["disabled"] == true || part["ipMode"] == "Proxy"
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_kind_of_object_gives_the_addresses_that_are_inside_the_cluster() {
        let balancers = json!([{"ip": "192.0.2.2"}, {"ip": "192.0.2.3", "ipMode": "Proxy"}]);
        let addresses = json!([{"address": "2001:db8::1"}, {"address": "node.example"}]);
        let pod = json!([{"ip": "192.0.2.1"}, {"ip": "2001:db8::1"}]);
        for (plural, object, expected) in [
            ("services", json!({"spec": {"clusterIPs": ["None"]}}), ""),
            (
                "services",
                json!({"status": {"loadBalancer": {"ingress": balancers}}}),
                "192.0.2.2/32",
            ),
            ("nodes", json!({"status": {"addresses": addresses}}), "2001:db8::1/128"),
            ("pods", json!({"status": {"podIPs": pod}}), "192.0.2.1/32 2001:db8::/64"),
            ("ippools", json!({"spec": {"cidr": "192.0.2.0/24"}}), "192.0.2.0/24"),
            ("ippools", json!({"spec": {"cidr": "192.0.2.0/24", "disabled": true}}), ""),
            (
                "ciliumnodes",
                json!({"spec": {"ipam": {"podCIDRs": ["192.0.2.0/25"]}}}),
                "192.0.2.0/25",
            ),
            (
                "endpointslices",
                json!({"endpoints": [{"addresses": ["192.0.2.1"]}]}),
                "192.0.2.1/32",
            ),
        ] {
            let source = SOURCES.iter().find(|source| source.plural == plural).unwrap();
            let found = Vec::from_iter(source.ranges(&object).iter().map(IpNet::to_string));
            assert_eq!(found.join(" "), expected, "{object}");
        }
    }
}
