//! A sandbox's `config.json`, as the OCI runtime specification defines it.
//!
//! The builders of `oci-spec` have defaults of their own, such as inheritable capabilities and a
//! read-only root. Each field that has such a default is set here.

use std::{collections::HashMap, path::Path};

use oci_spec::{
    OciSpecError,
    runtime::{
        self as oci, BoxBuilder, Capabilities, LinuxBuilder, LinuxCapabilitiesBuilder,
        LinuxCpuBuilder, LinuxDeviceCgroupBuilder, LinuxMemoryBuilder, LinuxNamespaceBuilder,
        LinuxNamespaceType, LinuxPidsBuilder, LinuxResources, LinuxResourcesBuilder, LinuxSeccomp,
        MountBuilder, PosixRlimitBuilder, PosixRlimitType, ProcessBuilder, RootBuilder,
        SpecBuilder, UserBuilder,
    },
};

use super::{overlay::ROOT, rootfs_setup::RootfsSetup};
use crate::{
    execd,
    kernel::cgroup::{self, CPU_PERIOD_MICROS, Cgroup},
    model::{Command, Init, Limits, Spec, Stdio},
    profile::{self, MASKED, Privileges, READ_ONLY, seccomp},
    rootfs::{directories, pin::PinnedSource},
};

/// The destination, type and options of each of the kernel's file systems.
const KERNEL_MOUNTS: [(&str, &str, &str); 7] = [
    ("/proc", "proc", "nosuid,noexec,nodev"),
    ("/dev", "tmpfs", "nosuid,strictatime,mode=755,size=64m"),
    ("/dev/pts", "devpts", "nosuid,noexec,newinstance,ptmxmode=0666,mode=0620,gid=5"),
    ("/dev/shm", "tmpfs", "nosuid,noexec,nodev,mode=1777"),
    ("/dev/mqueue", "mqueue", "nosuid,noexec,nodev"),
    ("/sys", "sysfs", "nosuid,noexec,nodev,ro"),
    ("/sys/fs/cgroup", "cgroup", "nosuid,noexec,nodev,ro"),
];

/// Docker sets these, so images expect them.
const SYSCTLS: [(&str, &str); 2] =
    [("net.ipv4.ip_unprivileged_port_start", "0"), ("net.ipv4.ping_group_range", "0 2147483647")];

/// `network` is the path of the network namespace to join. `sources` has one entry for each mount.
pub(super) fn of(
    spec: &Spec,
    setup: &RootfsSetup,
    privileges: &Privileges,
    execd: &Path,
    network: &str,
    sources: &[PinnedSource],
) -> Result<oci::Spec, OciSpecError> {
    SpecBuilder::default()
        .version("1.0.2")
        .hostname(&spec.id)
        .root(RootBuilder::default().path(ROOT).readonly(false).build()?)
        .process(process(spec, setup, privileges)?)
        .mounts(mounts(spec, execd, sources)?)
        .linux(linux(spec, network)?)
        .build()
}

fn process(
    spec: &Spec,
    setup: &RootfsSetup,
    privileges: &Privileges,
) -> Result<oci::Process, OciSpecError> {
    let account = &setup.account;
    let mut env = setup.env.clone();
    if account.uid != 0 && matches!(spec.init, Init::Held { .. }) {
        env.push(directories::env_file());
    }
    let user = UserBuilder::default()
        .uid(account.uid)
        .gid(account.gid)
        .additional_gids(account.groups.clone());
    let bounding: Capabilities = serde_json::from_value(privileges.capabilities().into())?;
    let held = if account.uid == 0 { bounding.clone() } else { Capabilities::new() };
    let capabilities = LinuxCapabilitiesBuilder::default()
        .bounding(bounding)
        .effective(held.clone())
        .permitted(held)
        .inheritable(Capabilities::new())
        .ambient(Capabilities::new());
    let open_files = profile::open_files();
    let rlimit = PosixRlimitBuilder::default()
        .typ(PosixRlimitType::RlimitNofile)
        .soft(open_files)
        .hard(open_files);
    let mut process = ProcessBuilder::default()
        .args(execd::command_line(&spec.init))
        .env(profile::environment(spec, env))
        .cwd(&setup.working_dir)
        .user(user.build()?)
        .capabilities(capabilities.build()?)
        .no_new_privileges(privileges.no_new_privileges)
        .rlimits([rlimit.build()?]);
    if let Init::Command(Command { stdio: Stdio::Terminal { rows, columns }, .. }) = spec.init {
        let size = BoxBuilder::default().height(rows).width(columns).build()?;
        process = process.terminal(true).console_size(size);
    }
    process.build()
}

fn mounts(
    spec: &Spec,
    execd: &Path,
    sources: &[PinnedSource],
) -> Result<Vec<oci::Mount>, OciSpecError> {
    let mut mounts = Vec::new();
    for (destination, kind, options) in KERNEL_MOUNTS {
        let options: Vec<String> = options.split(',').map(String::from).collect();
        let mount = MountBuilder::default().destination(destination).typ(kind).source(kind);
        mounts.push(mount.options(options).build()?);
    }
    let mut volumes = Vec::from_iter(spec.mounts.iter().zip(sources));
    // Mount outer volumes first, because each hides whatever was mounted below its target before.
    volumes.sort_by_key(|(mount, _)| mount.target.components().count());
    for (mount, source) in volumes {
        mounts.push(bind(&source.path, &mount.target, if mount.read_only { "ro" } else { "rw" })?);
    }
    // Mount execd last, so that no volume hides it.
    mounts.push(bind(execd, Path::new(execd::PATH), "ro")?);
    Ok(mounts)
}

/// The bind is not recursive: a mount beneath the source would stay writable under a read-only one.
fn bind(source: &Path, target: &Path, access: &str) -> Result<oci::Mount, OciSpecError> {
    let options = ["bind", "nosuid", "nodev", access].map(String::from);
    MountBuilder::default().destination(target).typ("bind").source(source).options(options).build()
}

fn linux(spec: &Spec, network: &str) -> Result<oci::Linux, OciSpecError> {
    use LinuxNamespaceType as Type;
    let mut namespaces = Vec::new();
    for kind in [Type::Pid, Type::Mount, Type::Ipc, Type::Uts, Type::Cgroup] {
        namespaces.push(LinuxNamespaceBuilder::default().typ(kind).build()?);
    }
    namespaces.push(LinuxNamespaceBuilder::default().typ(Type::Network).path(network).build()?);
    let sysctls = SYSCTLS.map(|(name, value)| (name.to_owned(), value.to_owned()));
    LinuxBuilder::default()
        .namespaces(namespaces)
        .cgroups_path(Cgroup::of(&spec.id).path())
        .resources(resources(spec.limits)?)
        .sysctl(HashMap::from(sysctls))
        .seccomp(serde_json::from_value::<LinuxSeccomp>(seccomp::profile())?)
        .masked_paths(MASKED.map(String::from))
        .readonly_paths(READ_ONLY.map(String::from))
        .build()
}

fn resources(limits: Limits) -> Result<LinuxResources, OciSpecError> {
    let signed = |number: u64| i64::try_from(number).unwrap_or(i64::MAX);
    // runc adds the usual harmless devices, such as /dev/null, after this rule.
    let deny_devices = LinuxDeviceCgroupBuilder::default().allow(false).access("rwm").build()?;
    let pids = LinuxPidsBuilder::default().limit(limits.pids).build()?;
    let mut resources = LinuxResourcesBuilder::default().devices([deny_devices]).pids(pids);
    if let Some(quota) = cgroup::cpu_quota(limits) {
        let cpu = LinuxCpuBuilder::default().period(CPU_PERIOD_MICROS).quota(signed(quota));
        resources = resources.cpu(cpu.build()?);
    }
    if let Some(bytes) = limits.memory_bytes {
        let mut memory = LinuxMemoryBuilder::default().limit(signed(bytes));
        if cgroup::counts_swap() {
            // This limit covers memory and swap together, so it allows no swap.
            memory = memory.swap(signed(bytes));
        }
        resources = resources.memory(memory.build()?);
    }
    resources.build()
}
