//! The metrics of pools. Each agent counts its own sandboxes and their flows.

use std::{fmt, sync::Arc};

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric},
    metrics::{MetricType, gauge::ConstGauge},
};
use sandgate_server::Fleet;

use super::Replica;

pub(crate) struct PoolLevels(pub Arc<Replica>);

impl Collector for PoolLevels {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let help = "Warm sandboxes that wait to be claimed.";
        let mut ready = encoder.encode_descriptor("pool_ready", help, None, MetricType::Gauge)?;
        let settings = &self.0.cache.settings;
        for tenant in
            [None].into_iter().chain(settings.tenants.keys().map(|name| Some(name.as_str())))
        {
            for pool in self.0.pools(tenant) {
                let labels = [
                    ("pool", pool.name.as_str()),
                    ("sandbox_namespace", settings.namespace_of(tenant)),
                ];
                ConstGauge::new(pool.ready as i64).encode(ready.encode_family(&labels)?)?;
            }
        }
        Ok(())
    }
}

impl fmt::Debug for PoolLevels {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("PoolLevels")
    }
}
