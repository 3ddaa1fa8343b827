//! A sandbox's `config.json`, as the OCI runtime specification defines it.
//!
//! The builders of `oci-spec` have defaults of their own, such as inheritable capabilities and a
//! read-only root. Each field that has such a default is set here.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

use oci_spec::{
    OciSpecError,
    runtime::{
        self as oci, BoxBuilder, Capabilities, LinuxBuilder, LinuxCapabilitiesBuilder,
        LinuxCpuBuilder, LinuxDeviceCgroupBuilder, LinuxIdMappingBuilder, LinuxMemoryBuilder,
        LinuxNamespaceBuilder, LinuxNamespaceType, LinuxPidsBuilder, LinuxResources,
        LinuxResourcesBuilder, LinuxSeccomp, MountBuilder, PosixRlimitBuilder, PosixRlimitType,
        ProcessBuilder, RootBuilder, SpecBuilder, UserBuilder,
    },
};

use super::{
    bundle::source_key,
    rootfs_setup::RootfsSetup,
    stage::{self, Stage},
};
use crate::{
    execd,
    kernel::cgroup::{self, CPU_PERIOD_MICROS, Cgroup},
    model::{Init, Limits, Spec, Stdio},
    profile::{self, MASKED, NESTING_CAPABILITIES, Privileges, READ_ONLY, seccomp::Filter},
    rootfs::directories,
};

/// The destination, type and options of each of the kernel's file systems.
const KERNEL_MOUNTS: [(&str, &str, &str); 7] = [
    ("/proc", "proc", "nosuid,noexec,nodev"),
    ("/dev", "tmpfs", "nosuid,strictatime,mode=755,size=64m"),
    ("/dev/pts", "devpts", "nosuid,noexec,newinstance,ptmxmode=0666,mode=0620,gid=5,max=256"),
    ("/dev/shm", "tmpfs", "nosuid,noexec,nodev,mode=1777"),
    ("/dev/mqueue", "mqueue", "nosuid,noexec,nodev"),
    ("/sys", "sysfs", "nosuid,noexec,nodev,ro"),
    ("/sys/fs/cgroup", "cgroup", "nosuid,noexec,nodev,ro"),
];

pub(super) struct Bind {
    /// On the node.
    pub source: PathBuf,
    /// Where the OCI runtime finds `source`.
    pub staged: PathBuf,
    pub target: PathBuf,
    pub read_only: bool,
}

pub(super) fn of(
    spec: &Spec,
    setup: &RootfsSetup,
    privileges: &Privileges,
    filter: Filter,
    stage: &Stage,
    binds: &[Bind],
) -> Result<oci::Spec, OciSpecError> {
    let sources = binds.iter().map(|it| (source_key(&it.staged), it.source.display().to_string()));
    SpecBuilder::default()
        .version("1.0.2")
        .hostname(&spec.id)
        .root(RootBuilder::default().path(stage::root()).readonly(false).build()?)
        .process(process(spec, setup, privileges, filter, stage)?)
        .mounts(mounts(stage, binds)?)
        .annotations(HashMap::from_iter(sources))
        .linux(linux(spec, filter, stage)?)
        .build()
}

fn process(
    spec: &Spec,
    setup: &RootfsSetup,
    privileges: &Privileges,
    filter: Filter,
    stage: &Stage,
) -> Result<oci::Process, OciSpecError> {
    let account = &setup.account;
    let mut env = setup.env.clone();
    let serves_as_user = account.uid != 0 && matches!(spec.init, Init::Held { .. });
    if serves_as_user {
        env.push(directories::env_file());
    }
    let user = UserBuilder::default()
        .uid(account.uid)
        .gid(account.gid)
        .additional_gids(account.groups.clone());
    let mut names = privileges.capabilities();
    if filter.allows_namespaces {
        names.extend(privileges.kept_of(&NESTING_CAPABILITIES));
    }
    let bounding: Capabilities = serde_json::from_value(names.into())?;
    // An execd that is not root keeps these to itself, to serve requests that name another user.
    let ambient = match serves_as_user && stage.users.is_some() {
        true => bounding.clone(),
        false => Capabilities::new(),
    };
    let held = if account.uid == 0 { bounding.clone() } else { ambient.clone() };
    let capabilities = LinuxCapabilitiesBuilder::default()
        .bounding(bounding)
        .effective(held.clone())
        .permitted(held)
        .inheritable(ambient.clone())
        .ambient(ambient);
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
    if let Some(Stdio::Terminal { rows, columns }) = spec.init.stdio() {
        let size = BoxBuilder::default().height(rows).width(columns).build()?;
        process = process.terminal(true).console_size(size);
    }
    process.build()
}

fn mounts(stage: &Stage, binds: &[Bind]) -> Result<Vec<oci::Mount>, OciSpecError> {
    let mut mounts = Vec::new();
    for (destination, kind, options) in KERNEL_MOUNTS {
        let destination = Path::new(destination);
        mounts.push(match &stage.sysfs {
            Some(sysfs) if kind == "sysfs" => {
                mount("bind", sysfs, destination, &format!("bind,{options}"))
            }
            _ => mount(kind, Path::new(kind), destination, options),
        }?);
    }
    for Bind { staged, target, read_only, .. } in binds {
        let access = if *read_only { "ro" } else { "rw" };
        mounts.push(mount("bind", staged, target, &format!("bind,nosuid,nodev,{access}"))?);
    }
    Ok(mounts)
}

fn mount(
    kind: &str,
    source: &Path,
    target: &Path,
    options: &str,
) -> Result<oci::Mount, OciSpecError> {
    let options: Vec<String> = options.split(',').map(String::from).collect();
    MountBuilder::default().destination(target).typ(kind).source(source).options(options).build()
}

fn linux(spec: &Spec, filter: Filter, stage: &Stage) -> Result<oci::Linux, OciSpecError> {
    use LinuxNamespaceType as Type;
    let namespace = |kind| LinuxNamespaceBuilder::default().typ(kind);
    let mut namespaces = vec![namespace(Type::Network).path(stage.network_path()).build()?];
    for kind in [Type::Pid, Type::Mount, Type::Ipc, Type::Uts, Type::Cgroup] {
        namespaces.push(namespace(kind).build()?);
    }
    let mut linux = LinuxBuilder::default();
    if let Some(users) = &stage.users {
        namespaces.push(namespace(Type::User).build()?);
        let mappings = users.map.0.iter().map(|extent| {
            let mapping = LinuxIdMappingBuilder::default().container_id(extent.inside);
            mapping.host_id(extent.outside).size(extent.count).build()
        });
        let mappings = mappings.collect::<Result<Vec<_>, _>>()?;
        linux = linux.uid_mappings(mappings.clone()).gid_mappings(mappings);
    }
    // A nested namespace can mount its own /proc only if nothing covers a part of this one. What
    // matters there belongs to the node's root.
    let covered = |paths: &[&str]| -> Vec<String> {
        let kept =
            paths.iter().filter(|it| !(filter.allows_namespaces && it.starts_with("/proc/")));
        kept.map(ToString::to_string).collect()
    };
    linux
        .namespaces(namespaces)
        .cgroups_path(Cgroup::of(&spec.id).path())
        .resources(resources(spec.limits)?)
        .seccomp(serde_json::from_value::<LinuxSeccomp>(filter.profile())?)
        .masked_paths(covered(&MASKED))
        .readonly_paths(covered(&READ_ONLY))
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
