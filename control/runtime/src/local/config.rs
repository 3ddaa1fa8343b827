//! A sandbox's `config.json`, as the OCI runtime specification has it.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::{overlay::ROOT, rootfs_setup::RootfsSetup};
use crate::{
    execd,
    kernel::cgroup::{self, CPU_PERIOD_MICROS, Cgroup},
    model::{Command, Init, Limits, Spec, Stdio},
    profile::{self, MASKED, Privileges, READ_ONLY, seccomp},
    rootfs::directories,
};

/// `network` is the path of the namespace to join, and `sources` has one for each of the mounts.
pub(super) fn of(
    spec: &Spec,
    setup: &RootfsSetup,
    privileges: &Privileges,
    execd: &Path,
    network: &str,
    sources: &[PathBuf],
) -> Value {
    let mut mounts = Vec::from(kernel_mounts());
    let mut volumes = Vec::from_iter(spec.mounts.iter().zip(sources));
    // An outer one would hide those that were mounted inside its target before it.
    volumes.sort_by_key(|(mount, _)| mount.target.components().count());
    mounts.extend(volumes.into_iter().map(|(mount, source)| {
        bind(source, &mount.target, if mount.read_only { "ro" } else { "rw" })
    }));
    // Last, so that no volume hides it.
    mounts.push(bind(execd, Path::new(execd::PATH), "ro"));

    let mut namespaces =
        Vec::from(["pid", "mount", "ipc", "uts", "cgroup"].map(|kind| json!({"type": kind})));
    namespaces.push(json!({"type": "network", "path": network}));
    json!({
        "ociVersion": "1.0.2",
        "hostname": spec.id,
        "root": {"path": ROOT},
        "process": process(spec, setup, privileges),
        "mounts": mounts,
        "linux": {
            "namespaces": namespaces,
            "cgroupsPath": Cgroup::of(&spec.id).path(),
            "resources": resources(spec.limits),
            // As Docker sets them, and images expect.
            "sysctl": {
                "net.ipv4.ip_unprivileged_port_start": "0",
                "net.ipv4.ping_group_range": "0 2147483647",
            },
            "seccomp": seccomp::profile(),
            "maskedPaths": MASKED,
            "readonlyPaths": READ_ONLY,
        },
    })
}

fn process(spec: &Spec, setup: &RootfsSetup, privileges: &Privileges) -> Value {
    let (account, open_files) = (&setup.account, profile::open_files());
    let mut env = setup.env.clone();
    if account.uid != 0 && matches!(spec.init, Init::Held { .. }) {
        env.push(directories::env_file());
    }
    let bounding = privileges.capabilities();
    let held: &[&str] = if account.uid == 0 { &bounding } else { &[] };
    let mut process = json!({
        "args": execd::command_line(&spec.init),
        "env": profile::environment(spec, env),
        "cwd": setup.working_dir,
        "user": {"uid": account.uid, "gid": account.gid, "additionalGids": account.groups},
        "capabilities": {"bounding": bounding, "effective": held, "permitted": held},
        "noNewPrivileges": privileges.no_new_privileges,
        "rlimits": [{"type": "RLIMIT_NOFILE", "soft": open_files, "hard": open_files}],
    });
    if let Init::Command(Command { stdio: Stdio::Terminal { rows, columns }, .. }) = spec.init {
        process["terminal"] = true.into();
        process["consoleSize"] = json!({"height": rows, "width": columns});
    }
    process
}

fn resources(limits: Limits) -> Value {
    // runc then allows the usual harmless devices, such as /dev/null.
    let mut resources =
        json!({"devices": [{"allow": false, "access": "rwm"}], "pids": {"limit": limits.pids}});
    if let Some(quota) = cgroup::cpu_quota(limits) {
        resources["cpu"] = json!({"period": CPU_PERIOD_MICROS, "quota": quota});
    }
    if let Some(bytes) = limits.memory_bytes {
        // `swap` counts memory too, so this allows none.
        let swap = cgroup::counts_swap().then_some(bytes);
        resources["memory"] = json!({"limit": bytes, "swap": swap});
    }
    resources
}

/// Not recursive: a mount beneath the source would stay writable under a read-only one.
fn bind(source: &Path, target: &Path, access: &str) -> Value {
    let options = ["bind", "nosuid", "nodev", access];
    json!({"destination": target, "type": "bind", "source": source, "options": options})
}

fn kernel_mounts() -> [Value; 7] {
    [
        ("/proc", "proc", "nosuid,noexec,nodev"),
        ("/dev", "tmpfs", "nosuid,strictatime,mode=755,size=64m"),
        ("/dev/pts", "devpts", "nosuid,noexec,newinstance,ptmxmode=0666,mode=0620,gid=5"),
        ("/dev/shm", "tmpfs", "nosuid,noexec,nodev,mode=1777"),
        ("/dev/mqueue", "mqueue", "nosuid,noexec,nodev"),
        ("/sys", "sysfs", "nosuid,noexec,nodev,ro"),
        ("/sys/fs/cgroup", "cgroup", "nosuid,noexec,nodev,ro"),
    ]
    .map(|(destination, kind, options)| {
        let options: Vec<&str> = options.split(',').collect();
        json!({"destination": destination, "type": kind, "source": kind, "options": options})
    })
}
