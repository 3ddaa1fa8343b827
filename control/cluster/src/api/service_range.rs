//! Learns the Service range of an apiserver that has no `ServiceCIDR`. It names the range only when
//! it refuses an address outside it, and the range cannot change while it runs.

use ipnet::IpNet;
use k8s_openapi::api::core::v1::{Service, ServicePort, ServiceSpec};
use kube::{
    Api, Client,
    api::{ObjectMeta, PostParams},
};

use crate::{apiserver::from_kubernetes, error::ApiResult};

/// Reserved for protocol assignments and for discarding, so they are in no cluster's range.
const OUTSIDE: [(&str, &str); 2] = [("IPv4", "192.0.0.1"), ("IPv6", "100::1")];
const BEFORE_RANGE: &str = "The range of valid IPs is ";
const INVALID: u16 = 422;

/// Empty if the apiserver does not say. Nothing is stored.
pub(crate) async fn probe_services(client: &Client) -> ApiResult<Vec<IpNet>> {
    let api = Api::default_namespaced(client.clone());
    let dry_run = PostParams { dry_run: true, ..PostParams::default() };
    let mut ranges = Vec::new();
    for (family, address) in OUTSIDE {
        match api.create(&dry_run, &service(family, address)).await {
            Ok(_) => {}
            Err(kube::Error::Api(status)) if status.code == INVALID => {
                ranges.extend(range_in(&status.message));
            }
            // An admission policy or a quota must not keep agents from starting.
            Err(kube::Error::Api(status)) => {
                tracing::warn!("cannot ask for the Service range: {}", status.message);
            }
            Err(error) => return Err(from_kubernetes(error)),
        }
    }
    Ok(ranges)
}

fn service(family: &str, address: &str) -> Service {
    Service {
        metadata: ObjectMeta { name: Some("sandgate-range-probe".into()), ..<_>::default() },
        spec: Some(ServiceSpec {
            cluster_ip: Some(address.into()),
            ip_families: Some(vec![family.into()]),
            ports: Some(vec![ServicePort { port: 1, ..<_>::default() }]),
            ..<_>::default()
        }),
        status: None,
    }
}

fn range_in(message: &str) -> Option<IpNet> {
    message.split_once(BEFORE_RANGE)?.1.split([' ', ',', ']']).next()?.parse().ok()
}
