//! Writes a sandbox's OCI bundle. Its overlays are mounted by runc inside the sandbox's own mount
//! namespace, so the node's mount table does not grow, and there is nothing to unmount.

use std::{
    fs, io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use serde_json::{Value, json};

use super::host_image;
use crate::{
    Command, Init, Limits, Spec, Stdio, execd,
    profile::{self, CAPABILITIES, CPU_PERIOD_MICROS, MASKED, READ_ONLY},
    seccomp,
};

/// A link to the copy of `/etc` that the bundle uses, which keeps that copy from being collected.
pub(super) const ETC_LINK: &str = "etc";

/// What all bundles of one runtime share.
pub(super) struct Shared {
    pub etc: PathBuf,
    pub execd: PathBuf,
}

/// `network` is the path of the namespace to join.
pub(super) fn write(
    dir: &Path,
    spec: &Spec,
    shared: &Shared,
    network: &str,
    sources: &[PathBuf],
) -> io::Result<()> {
    fs::create_dir(dir)?;
    symlink(&shared.etc, dir.join(ETC_LINK))?;
    let mut mounts = Vec::new();
    for name in host_image::lay_out(&dir.join("rootfs"))? {
        mounts.push(overlay(dir, name, &Path::new("/").join(name))?);
    }
    mounts.push(overlay(dir, "etc", &shared.etc)?);
    mounts.extend(kernel_mounts());
    mounts.push(json!({"destination": execd::PATH, "type": "bind", "source": shared.execd, "options": ["bind", "ro"]}));
    mounts.extend(spec.mounts.iter().zip(sources).map(|(mount, source)| {
        // Not recursive: a mount beneath the source would stay writable under a read-only one.
        let options = ["bind", "nosuid", "nodev", if mount.read_only { "ro" } else { "rw" }];
        json!({"destination": mount.target, "type": "bind", "source": source, "options": options})
    }));

    let id = &spec.id;
    for (name, text) in profile::network_files(spec) {
        host_image::write(&dir.join("upper/etc").join(name), &text)?;
    }

    let mut namespaces =
        Vec::from(["pid", "mount", "ipc", "uts", "cgroup"].map(|kind| json!({"type": kind})));
    namespaces.push(json!({"type": "network", "path": network}));
    let config = json!({
        "ociVersion": "1.0.2",
        "hostname": id,
        "root": {"path": "rootfs"},
        "process": process(spec),
        "mounts": mounts,
        "linux": {
            "namespaces": namespaces,
            "cgroupsPath": format!("/sandgate-{id}"),
            "resources": resources(spec.limits),
            "seccomp": seccomp::profile(),
            "maskedPaths": MASKED,
            "readonlyPaths": READ_ONLY,
        },
    });
    fs::write(dir.join("config.json"), config.to_string())
}

fn process(spec: &Spec) -> Value {
    let open_files = profile::open_files();
    let mut process = json!({
        "args": execd::command_line(&spec.init),
        "env": profile::environment(spec, [("HOME".into(), "/root".into())]),
        "cwd": "/workspace",
        "user": {"uid": 0, "gid": 0},
        "capabilities": {"bounding": CAPABILITIES, "effective": CAPABILITIES, "permitted": CAPABILITIES},
        "noNewPrivileges": true,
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
    if let Some(millis) = limits.cpu_millis {
        resources["cpu"] =
            json!({"period": CPU_PERIOD_MICROS, "quota": millis * CPU_PERIOD_MICROS / 1000});
    }
    if let Some(bytes) = limits.memory_bytes {
        // `swap` counts memory too, so this allows none. Cgroup v1 may lack swap accounting.
        let v1 = Path::new("/sys/fs/cgroup/memory");
        let counts_swap = !v1.exists() || v1.join("memory.memsw.limit_in_bytes").exists();
        resources["memory"] = json!({"limit": bytes, "swap": counts_swap.then_some(bytes)});
    }
    resources
}

fn overlay(bundle: &Path, name: &str, lower: &Path) -> io::Result<Value> {
    let (upper, work) = (bundle.join("upper").join(name), bundle.join("work").join(name));
    host_image::make_dir(&upper, 0o755)?;
    fs::create_dir_all(&work)?;
    let option = |key: &str, path: &Path| {
        let path =
            path.to_string_lossy().replace('\\', r"\\").replace(',', r"\,").replace(':', r"\:");
        format!("{key}={path}")
    };
    // Without `volatile`, the end of each sandbox would sync the node's whole file system.
    let options = [
        option("lowerdir", lower),
        option("upperdir", &upper),
        option("workdir", &work),
        "volatile".into(),
    ];
    Ok(
        json!({"destination": format!("/{name}"), "type": "overlay", "source": "overlay", "options": options}),
    )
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
