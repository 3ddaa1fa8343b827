//! The figures of the whole kernel, for what no cgroup limits or counts.

use std::time::Duration;

use nix::sched::{CpuSet, sched_getaffinity};
use nix::unistd::Pid;

use super::{field, read};

/// The unit of `/proc/stat`, whatever the kernel's own clock.
const TICK_MILLIS: u64 = 10;

/// The number of processors that the sandbox may run on.
pub(super) fn cpus() -> Option<f64> {
    let allowed = sched_getaffinity(Pid::this()).ok()?;
    Some((0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true)).count() as f64)
}

pub(super) fn cpu_time() -> Option<Duration> {
    let stat = read("/proc/stat");
    let ticks = stat.lines().next()?.split_whitespace().skip(1).map_while(|word| word.parse().ok());
    let [user, nice, system, _idle, _iowait, irq, softirq, ..] = ticks.collect::<Vec<u64>>()[..]
    else {
        return None;
    };
    Some(Duration::from_millis((user + nice + system + irq + softirq) * TICK_MILLIS))
}

pub(super) fn memory_total() -> Option<u64> {
    meminfo("MemTotal:")
}

pub(super) fn memory_used() -> Option<u64> {
    Some(memory_total()?.saturating_sub(meminfo("MemAvailable:")?))
}

fn meminfo(key: &str) -> Option<u64> {
    field(&read("/proc/meminfo"), key).map(|kib| kib << 10)
}
