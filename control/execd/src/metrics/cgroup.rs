//! The limits and counters of execd's own cgroup, in version 1 or 2.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::{field, read};

/// The two versions share no file name that matters here, so each reading tries both.
pub(super) struct Cgroup {
    cpu: Group,
    cpuacct: Group,
    memory: Group,
}

impl Cgroup {
    /// `membership` is the text of `/proc/self/cgroup`.
    pub(super) fn find(mount: &Path, membership: &str) -> Self {
        let path_in = |hierarchy: &str| {
            membership.lines().find_map(|line| {
                let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
                controllers.split(',').any(|name| name == hierarchy).then_some(path)
            })
        };
        let group = |controller| match path_in(controller) {
            Some(path) => Group::new(mount.join(controller), path),
            None => Group::new(mount.into(), path_in("").unwrap_or_default()),
        };
        Self { cpu: group("cpu"), cpuacct: group("cpuacct"), memory: group("memory") }
    }

    /// The CPU limit, in processors.
    pub(super) fn cpu_limit(&self) -> Option<f64> {
        let limits = self.cpu.lineage().filter_map(|group| {
            let files = ["cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"];
            let text = files.map(|file| read(group.join(file))).join(" ");
            // "max" and "-1" mean no limit, and do not parse.
            let mut numbers = text.split_whitespace().map(|word| word.parse::<u64>().ok());
            Some(numbers.next()?? as f64 / numbers.next()?? as f64)
        });
        limits.reduce(f64::min)
    }

    pub(super) fn cpu_time(&self) -> Option<Duration> {
        let own = &self.cpuacct.own;
        let micros = field(&read(own.join("cpu.stat")), "usage_usec").map(Duration::from_micros);
        micros.or_else(|| number(own, &["cpuacct.usage"]).map(Duration::from_nanos))
    }

    pub(super) fn memory_limit(&self) -> Option<u64> {
        let limit = |group| number(group, &["memory.max", "memory.limit_in_bytes"]);
        self.memory.lineage().filter_map(limit).min()
    }

    /// Leaves out the file cache that the kernel would give back first, as Docker does.
    pub(super) fn memory_used(&self) -> Option<u64> {
        let charged = number(&self.memory.own, &["memory.current", "memory.usage_in_bytes"])?;
        let stat = read(self.memory.own.join("memory.stat"));
        let idle = field(&stat, "total_inactive_file").or_else(|| field(&stat, "inactive_file"));
        Some(charged.saturating_sub(idle.unwrap_or(0)))
    }
}

struct Group {
    mount: PathBuf,
    own: PathBuf,
}

impl Group {
    /// Without a cgroup namespace `path` is the host's, and a runtime may mount either the whole
    /// hierarchy or just that group.
    fn new(mount: PathBuf, path: &str) -> Self {
        let nested = mount.join(path.trim_start_matches('/'));
        Self { own: if nested.is_dir() { nested } else { mount.clone() }, mount }
    }

    /// The group and its visible ancestors, whose limits all bind it.
    fn lineage(&self) -> impl Iterator<Item = &Path> {
        self.own.ancestors().take_while(|group| group.starts_with(&self.mount))
    }
}

fn number(group: &Path, files: &[&str]) -> Option<u64> {
    files.iter().find_map(|file| read(group.join(file)).trim().parse().ok())
}

/// A kernel offers each controller in one version only, so these lay out the files by hand.
#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn assert_readings(membership: &str, files: &[(&str, &str)]) {
        let mount = tempfile::tempdir().expect("a directory");
        for (name, text) in files {
            let path = mount.path().join(name);
            fs::create_dir_all(path.with_file_name("")).expect("a directory");
            fs::write(path, format!("{text}\n")).expect("a file");
        }
        let cgroup = Cgroup::find(mount.path(), membership);
        assert_eq!(cgroup.cpu_limit(), Some(1.5));
        assert_eq!(cgroup.cpu_time(), Some(Duration::from_millis(7)));
        assert_eq!((cgroup.memory_limit(), cgroup.memory_used()), (Some(4096), Some(900)));
    }

    #[test]
    fn version_2_is_read_with_or_without_a_namespace() {
        let files = [
            ("cpu.max", "150000 100000"),
            ("cpu.stat", "usage_usec 7000\nuser_usec 1"),
            ("memory.max", "4096"),
            ("memory.current", "1000"),
            ("memory.stat", "active_file 5\ninactive_file 100"),
        ];
        assert_readings("0::/\n", &files);
        assert_readings("0::/system.slice/sandbox.scope\n", &files);
    }

    #[test]
    fn in_a_whole_hierarchy_use_is_the_groups_own_and_limits_are_inherited() {
        let files = [
            ("cpu.stat", "usage_usec 999999"),
            ("pod/cpu.max", "150000 100000"),
            ("pod/memory.max", "4096"),
            ("pod/memory.current", "3000"),
            ("pod/box/cpu.max", "max 100000"),
            ("pod/box/cpu.stat", "usage_usec 7000"),
            ("pod/box/memory.max", "max"),
            ("pod/box/memory.current", "900"),
        ];
        assert_readings("0::/pod/box\n", &files);
    }

    #[test]
    fn version_1_wins_where_both_are_mounted() {
        let files = [
            ("cpu/cpu.cfs_quota_us", "150000"),
            ("cpu/cpu.cfs_period_us", "100000"),
            ("cpuacct/cpuacct.usage", "7000000"),
            ("memory/memory.limit_in_bytes", "4096"),
            ("memory/memory.usage_in_bytes", "1000"),
            ("memory/memory.stat", "inactive_file 1\ntotal_inactive_file 100"),
        ];
        assert_readings("4:memory:/docker/a\n2:cpu,cpuacct:/docker/a\n0::/\n", &files);
    }
}
