//! The `/metrics` routes: the sandbox's processor and memory use.
//!
//! Whatever its cgroup does not say comes from `/proc`. Where there is no cgroup, as under gVisor
//! or in a virtual machine, that describes the sandbox too.

mod cgroup;
mod system;

use std::convert::Infallible;
use std::path::Path;
use std::time::{Duration, Instant};

use axum::Router;
use axum::body::Body;
use axum::response::Response;
use axum::routing::get;
use futures_util::stream;
use serde::Serialize;
use tokio::time::sleep;

use self::cgroup::Cgroup;
use crate::api::ApiError;
use crate::disk;
use crate::events::{self, Frames};

/// Two periods of a CPU quota, within which use comes in bursts.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(200);
const WATCH_INTERVAL: Duration = Duration::from_secs(1);
const MIB: f64 = (1 << 20) as f64;

pub(crate) fn router() -> Router {
    Router::new().route("/metrics", get(snapshot)).route("/metrics/watch", get(watch))
}

#[derive(Serialize)]
struct Metrics {
    cpu_count: f64,
    /// The percentage used, of all `cpu_count` processors together.
    cpu_used_pct: f64,
    mem_total_mib: f64,
    mem_used_mib: f64,
}

#[derive(Serialize)]
struct Snapshot {
    #[serde(flatten)]
    metrics: Metrics,
    timestamp: u128,
}

async fn snapshot() -> Result<axum::Json<Snapshot>, ApiError> {
    let metrics = Sample::take()?.measure(SAMPLE_INTERVAL).await?;
    Ok(axum::Json(Snapshot { metrics, timestamp: events::timestamp() }))
}

async fn watch() -> Result<Response, ApiError> {
    let frames = stream::unfold(Sample::take()?, async |mut sample| {
        let mut frames = Frames::default();
        frames.push(sample.measure(WATCH_INTERVAL).await.ok()?);
        Some((Ok::<_, Infallible>(frames.take()), sample))
    });
    Ok(events::reply(Body::from_stream(frames)))
}

struct Sample {
    at: Instant,
    cpus: f64,
    cpu_time: Duration,
    memory_total: u64,
    memory_used: u64,
}

impl Sample {
    fn take() -> Result<Self, ApiError> {
        let cgroup = Cgroup::find(Path::new("/sys/fs/cgroup"), &read("/proc/self/cgroup"));
        let sample = || {
            let cpus = system::cpus()?;
            let memory = system::memory_total()?;
            Some(Self {
                at: Instant::now(),
                cpus: cgroup.cpu_limit().map_or(cpus, |limit| limit.min(cpus)),
                cpu_time: cgroup.cpu_time().or_else(system::cpu_time)?,
                memory_total: cgroup.memory_limit().map_or(memory, |limit| limit.min(memory)),
                memory_used: cgroup.memory_used().or_else(system::memory_used)?,
            })
        };
        sample().ok_or_else(|| ApiError::runtime("cannot read the sandbox's cgroup or /proc"))
    }

    /// Waits for `period`, and moves on to a new sample.
    async fn measure(&mut self, period: Duration) -> Result<Metrics, ApiError> {
        sleep(period).await;
        let before = std::mem::replace(self, Self::take()?);
        let busy =
            self.cpu_time.saturating_sub(before.cpu_time).div_duration_f64(self.at - before.at);
        Ok(Metrics {
            cpu_count: self.cpus,
            cpu_used_pct: (100.0 * busy / self.cpus).min(100.0),
            mem_total_mib: self.memory_total as f64 / MIB,
            mem_used_mib: self.memory_used as f64 / MIB,
        })
    }
}

/// A file that cannot be read says nothing.
fn read(path: impl AsRef<Path>) -> String {
    disk::read_settings(path.as_ref()).unwrap_or_default()
}

/// The number after `key`, in a table with one key a line.
fn field(table: &str, key: &str) -> Option<u64> {
    let mut lines = table.lines().map(str::split_whitespace);
    lines.find_map(|mut words| (words.next()? == key).then(|| words.next()?.parse().ok())?)
}
