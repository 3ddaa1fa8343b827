//! Prometheus metrics. No label's values come from a sandbox or a caller.

use std::sync::{Arc, Weak};

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric},
    metrics::{
        MetricType,
        counter::{ConstCounter, Counter},
        family::Family,
        gauge::ConstGauge,
    },
    registry::Registry,
};
use sandgate_egress::{FlowRecord, FlowSink, Kind, RateLimit};
use sandgate_policies::Verdict;

use crate::{Lifecycle, record::State};

const VERDICTS: [&str; 3] = ["deny", "allow", "audit"];
const DENIALS_LOGGED_PER_SECOND: u32 = 50;

/// Counts every egress verdict, and logs the denials.
pub struct FlowMetrics {
    /// Looked up once, so that the request path takes no lock.
    flows: [[Counter; VERDICTS.len()]; Kind::ALL.len()],
    unlogged: Counter,
    log_rate: RateLimit,
}

/// Reads its values when Prometheus asks.
#[derive(Debug)]
pub(crate) struct Census(pub Weak<Lifecycle>);

/// `allow`, `deny`, or `audit` for a denial that audit mode let through.
pub fn verdict_name(verdict: Verdict) -> &'static str {
    VERDICTS[verdict_index(verdict)]
}

impl FlowMetrics {
    pub fn new(registry: &mut Registry) -> Arc<Self> {
        let family = Family::<[(&str, &str); 2], Counter>::default();
        let flows = Kind::ALL.map(|kind| {
            VERDICTS.map(|verdict| {
                family.get_or_create_owned(&[("kind", kind.as_str()), ("verdict", verdict)])
            })
        });
        let unlogged = Counter::default();
        registry.register("flows", "Egress verdicts", family);
        registry.register(
            "denials_unlogged",
            "Denials that were over the log's rate limit",
            unlogged.clone(),
        );
        Arc::new(Self { flows, unlogged, log_rate: RateLimit::new(DENIALS_LOGGED_PER_SECOND) })
    }
}

impl FlowSink for FlowMetrics {
    fn record(&self, flow: &FlowRecord) {
        let FlowRecord { sandbox, verdict, .. } = *flow;
        self.flows[flow.kind as usize][verdict_index(verdict)].inc();
        if verdict.allowed && !verdict.audited {
            return;
        }
        if !self.log_rate.admit() {
            self.unlogged.inc();
            return;
        }
        let verb = if verdict.audited { "would deny" } else { "denied" };
        tracing::info!(sandbox, rule = verdict.rule, "{verb} {flow}");
    }
}

impl Collector for Census {
    fn encode(&self, mut encoder: DescriptorEncoder) -> std::fmt::Result {
        let Some(lifecycle) = self.0.upgrade() else { return Ok(()) };
        let records = lifecycle.list();
        let mut sandboxes = encoder.encode_descriptor(
            "sandboxes",
            "Sandboxes by state.",
            None,
            MetricType::Gauge,
        )?;
        for state in State::ALL {
            let count = records.iter().filter(|record| record.status.state == state).count();
            ConstGauge::new(count as i64)
                .encode(sandboxes.encode_family(&[("state", state.as_str())])?)?;
        }
        let help = "Warm sandboxes that wait to be claimed.";
        let mut ready = encoder.encode_descriptor("pool_ready", help, None, MetricType::Gauge)?;
        for pool in &lifecycle.pools {
            ConstGauge::new(pool.ready() as i64)
                .encode(ready.encode_family(&[("pool", pool.settings.name.as_str())])?)?;
        }
        let help = "Verdicts of the kernel that were over a sandbox's event budget.";
        let lost = encoder.encode_descriptor("flows_lost", help, None, MetricType::Counter)?;
        ConstCounter::new(lifecycle.lost_events()).encode(lost)
    }
}

fn verdict_index(verdict: Verdict) -> usize {
    usize::from(verdict.allowed) + usize::from(verdict.audited)
}
