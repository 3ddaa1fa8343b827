//! What a node needs before it may start a sandbox. All that is missing is named at once.

use std::{
    env, fs,
    path::{Path, PathBuf},
};

use anyhow::bail;
use rustix::process::{
    DumpableBehavior, Resource, Rlimit, geteuid, getrlimit, set_dumpable_behavior, setrlimit,
};

const CAPABILITIES: [(&str, u32); 2] = [("CAP_NET_ADMIN", 12), ("CAP_SYS_ADMIN", 21)];

/// `oci_runtime` is absent if Docker runs the sandboxes.
pub(crate) fn check(oci_runtime: Option<&PathBuf>) -> anyhow::Result<()> {
    let missing = missing(oci_runtime);
    if !missing.is_empty() {
        bail!("this node cannot enforce a policy. It needs:\n  - {}", missing.join("\n  - "));
    }
    prepare_process()
}

pub(crate) fn prepare_process() -> anyhow::Result<()> {
    // A core dump would hold secrets. This leaves the sandboxes' own limit alone.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    // Each relayed connection takes two descriptors.
    let most = getrlimit(Resource::Nofile).maximum;
    Ok(setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most })?)
}

/// The missing requirements, each worded to follow "this node needs".
pub(crate) fn missing(oci_runtime: Option<&PathBuf>) -> Vec<String> {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let mut missing = Vec::new();

    if geteuid().is_root() {
        let status = read("/proc/self/status");
        let effective = status
            .lines()
            .find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok());
        let lacking =
            CAPABILITIES.iter().filter(|(_, bit)| effective.is_some_and(|set| set >> bit & 1 == 0));
        missing.extend(
            lacking.map(|(name, _)| {
                format!("the capability {name}: in a container, use --privileged")
            }),
        );
        if !is_installed(Path::new("nft")) {
            missing.push("nft on PATH: install the package nftables".into());
        }
        missing.extend(oci_runtime.filter(|program| !is_installed(program)).map(|program| {
            let package = if program.ends_with("runsc") { "runsc" } else { "runc" };
            format!(
                "{} on PATH: install the package {package}, or set [runtime] oci_runtime",
                program.display()
            )
        }));
    } else {
        missing.push("root, to load eBPF and make namespaces: run it with sudo".into());
    }

    if sandgate_egress::is_kernel_too_old() {
        let release = read("/proc/sys/kernel/osrelease");
        missing
            .push(format!("the eBPF helpers of Linux 5.15 or later: this is {}", release.trim()));
    }
    if !read("/proc/self/status").contains("Seccomp_filters:") {
        missing.push("a kernel with CONFIG_SECCOMP_FILTER".into());
    }
    let unified = read("/sys/fs/cgroup/cgroup.controllers");
    for controller in ["cpu", "memory", "pids"] {
        let in_v1 = Path::new("/sys/fs/cgroup").join(controller).join("tasks").exists();
        if !in_v1 && !unified.split_whitespace().any(|name| name == controller) {
            missing.push(format!(
                "the {controller} cgroup controller under /sys/fs/cgroup, to limit sandboxes"
            ));
        }
    }
    missing
}

fn is_installed(program: &Path) -> bool {
    env::split_paths(&env::var_os("PATH").unwrap_or_default())
        .any(|dir| dir.join(program).is_file())
}
