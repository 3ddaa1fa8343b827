//! Request counts and latency. Every series exists from the start, and recording takes no lock.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use http::StatusCode;
use prometheus_client::encoding::{EncodeMetric, MetricEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::registry::{Registry, Unit};

/// Indexed by a status's first digit. `aborted` is a request whose client left before any reply.
const CLASSES: [&str; 6] = ["aborted", "1xx", "2xx", "3xx", "4xx", "5xx"];

/// Upper bounds, in seconds.
const BOUNDS: [f64; 13] =
    [0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 5.0, 30.0, f64::INFINITY];

#[derive(Debug)]
pub(crate) struct Metrics {
    requests: [Counter; CLASSES.len()],
    latency: Latency,
}

impl Metrics {
    pub(crate) fn register(registry: &mut Registry) -> Self {
        let family = Family::<[(&str, &str); 1], Counter>::default();
        let requests = CLASSES.map(|class| family.get_or_create_owned(&[("status", class)]));
        registry.register("gateway_requests", "Requests, by status class", family);

        let latency = Latency::default();
        let help = "Time from a request's head to its reply's head";
        registry.register_with_unit("gateway_latency", help, Unit::Seconds, latency.clone());
        Self { requests, latency }
    }

    pub(crate) fn answered(&self, status: StatusCode, latency: Duration) {
        // A sandbox may invent a status up to 999.
        let class = usize::from(status.as_u16() / 100).min(CLASSES.len() - 1);
        self.requests[class].inc();
        self.latency.observe(latency);
    }

    pub(crate) fn aborted(&self) {
        self.requests[0].inc();
    }
}

/// A histogram of atomics. The library's own takes a mutex, which every request would share.
#[derive(Clone, Debug, Default)]
struct Latency(Arc<Buckets>);

#[derive(Debug, Default)]
struct Buckets {
    counts: [AtomicU64; BOUNDS.len()],
    total_micros: AtomicU64,
}

impl Latency {
    fn observe(&self, latency: Duration) {
        let seconds = latency.as_secs_f64();
        let bucket = BOUNDS.partition_point(|&bound| bound < seconds);
        self.0.counts[bucket].fetch_add(1, Relaxed);
        (self.0.total_micros).fetch_add(latency.as_micros() as u64, Relaxed);
    }
}

impl EncodeMetric for Latency {
    fn encode(&self, mut encoder: MetricEncoder<'_>) -> fmt::Result {
        let counts = self.0.counts.iter().map(|count| count.load(Relaxed));
        let buckets: Vec<_> = BOUNDS.into_iter().zip(counts).collect();
        let count = buckets.iter().map(|(_, count)| count).sum();
        let sum = Duration::from_micros(self.0.total_micros.load(Relaxed));
        encoder.encode_histogram::<NoLabelSet>(sum.as_secs_f64(), count, &buckets, None)
    }

    fn metric_type(&self) -> MetricType {
        MetricType::Histogram
    }
}
