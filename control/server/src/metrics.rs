//! Prometheus metrics of flows. No label's value comes from a sandbox or a caller.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};
use sandgate_egress::{FlowRecord, FlowSink, Kind, Stage, Traffic};
use sandgate_policies::Verdict;

const VERDICTS: [&str; 3] = ["deny", "allow", "audit"];
/// How many denials go to the server's own log in one second.
const MAX_LOGGED_PER_SANDBOX: u32 = 50;
const MAX_LOGGED_TOTAL: u32 = 1000;

/// Counts every egress verdict, and logs the denials.
pub struct FlowMetrics {
    /// The counters are looked up once, so that the request path takes no lock.
    flows: [[Counter; VERDICTS.len()]; Kind::ALL.len()],
    bytes: [[Counter; 2]; Kind::ALL.len()],
    latencies: [Histogram; Stage::ALL.len()],
    unlogged: Counter,
    rate_limit: Mutex<LogRateLimit>,
}

/// The denials that were logged in the second that began at `since`.
struct LogRateLimit {
    since: Instant,
    by_sandbox: HashMap<String, u32>,
    total: u32,
}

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
        let carried = Family::<[(&str, &str); 2], Counter>::default();
        let bytes = Kind::ALL.map(|kind| {
            ["sent", "received"].map(|direction| {
                carried.get_or_create_owned(&[("kind", kind.as_str()), ("direction", direction)])
            })
        });
        let latency_family = Family::<[(&str, &str); 2], Histogram>::new_with_constructor(|| {
            Histogram::new(exponential_buckets(0.000_1, 4.0, 9))
        });
        let latencies = Stage::ALL.map(Stage::labels).map(|(lane, step)| {
            latency_family.get_or_create_owned(&[("lane", lane), ("step", step)])
        });
        registry.register(
            "flow_bytes",
            "Bytes through the web lanes, as sandboxes see them",
            carried,
        );
        registry.register("egress_latency_seconds", "How long sandboxes waited", latency_family);
        let unlogged = Counter::default();
        registry.register("flows", "Egress verdicts", family);
        registry.register(
            "denials_unlogged",
            "Denials that were over the log's rate limit",
            unlogged.clone(),
        );
        Arc::new(Self {
            flows,
            bytes,
            latencies,
            unlogged,
            rate_limit: Mutex::new(LogRateLimit::starting(Instant::now())),
        })
    }
}

impl FlowSink for FlowMetrics {
    fn record(&self, flow: &FlowRecord) {
        let FlowRecord { sandbox, verdict, .. } = *flow;
        self.flows[flow.kind as usize][verdict_index(verdict)].inc();
        if verdict.allowed && !verdict.audited {
            return;
        }
        if !self.rate_limit.lock().admit(sandbox, Instant::now()) {
            self.unlogged.inc();
            return;
        }
        let verb = if verdict.audited { "would deny" } else { "denied" };
        tracing::info!(sandbox, rule = verdict.rule, "{verb} {flow}");
    }

    /// A flow that fails after it was allowed is not counted again, but a later denial is.
    fn amend(&self, _earlier: &FlowRecord, flow: &FlowRecord) {
        if !flow.verdict.allowed {
            self.record(flow);
        }
    }

    fn carried(&self, flow: &FlowRecord, traffic: Traffic) {
        let [sent, received] = &self.bytes[flow.kind as usize];
        sent.inc_by(traffic.sent);
        received.inc_by(traffic.received);
    }

    fn timed(&self, stage: Stage, elapsed: Duration) {
        self.latencies[stage as usize].observe(elapsed.as_secs_f64());
    }
}

impl LogRateLimit {
    fn starting(since: Instant) -> Self {
        Self { since, by_sandbox: HashMap::new(), total: 0 }
    }

    fn admit(&mut self, sandbox: &str, now: Instant) -> bool {
        if now.duration_since(self.since).as_secs() > 0 {
            *self = Self::starting(now);
        }
        if self.total >= MAX_LOGGED_TOTAL
            || self.by_sandbox.get(sandbox) >= Some(&MAX_LOGGED_PER_SANDBOX)
        {
            return false;
        }
        *self.by_sandbox.entry(sandbox.to_owned()).or_default() += 1;
        self.total += 1;
        true
    }
}

fn verdict_index(verdict: Verdict) -> usize {
    usize::from(verdict.allowed) + usize::from(verdict.audited)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_denials_keeps_only_its_own_out_of_the_log() {
        let start = Instant::now();
        let mut rate_limit = LogRateLimit::starting(start);
        let admitted = (0..5000).filter(|_| rate_limit.admit("noisy", start)).count();
        assert_eq!(admitted, MAX_LOGGED_PER_SANDBOX as usize);
        assert!(rate_limit.admit("quiet", start));
        assert!(!(0..5000).all(|number| rate_limit.admit(&number.to_string(), start)));
        assert!(rate_limit.admit("noisy", start + Duration::from_secs(1)));
    }
}
