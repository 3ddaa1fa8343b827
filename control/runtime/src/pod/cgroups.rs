//! Finds a pod's processes by its uid, which each of the kubelet's cgroup drivers puts in the name
//! of the pod's cgroup. That is up to a second sooner than the pod's status would tell.

use std::{
    collections::BTreeSet,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use parking_lot::Mutex;

use super::{Place, SECRET_DIR, barrier::WAIT_FLAG};
use crate::kernel::cgroup::Cgroup;

/// How deep below the root of a hierarchy to search. A node that is itself a container has more
/// than the usual three levels.
const MAX_DEPTH: usize = 8;

#[derive(Default)]
pub struct CgroupFinder {
    /// The cgroups in which pods have been found. There is one for each QoS class.
    parents: Mutex<BTreeSet<PathBuf>>,
}

pub struct PodCgroup(PathBuf);

/// Which of a pod's containers is meant. execd is the first process of both.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stage {
    Barrier,
    Sandbox,
}

impl CgroupFinder {
    /// With `everywhere`, it also looks beyond the places where other pods are, which takes longer.
    pub fn find(&self, uid: &str, everywhere: bool) -> Option<PodCgroup> {
        let names = [format!("pod{uid}"), format!("pod{}.slice", uid.replace('-', "_"))];
        let known = Vec::from_iter(self.parents.lock().clone());
        let mut pending: Vec<_> = known.iter().map(|parent| (parent.clone(), 1)).collect();
        if everywhere || known.is_empty() {
            pending.insert(0, (PathBuf::new(), MAX_DEPTH));
        }
        while let Some((parent, depth)) = pending.pop() {
            for child in children(&parent) {
                let name = child.to_string_lossy();
                if names.iter().any(|wanted| name.ends_with(wanted)) {
                    self.parents.lock().insert(parent);
                    return Some(PodCgroup(child));
                }
                pending.extend((depth > 1).then(|| (child.clone(), depth - 1)));
            }
        }
        None
    }
}

/// How containerd and CRI-O name a pod's link, as /proc/net/dev shows it.
const POD_LINK: &str = "eth0:";

impl PodCgroup {
    /// Until execd has been told its entrypoint, it is the only process that can look like this.
    pub fn execd(&self, stage: Stage) -> Option<Place> {
        let is_execd = |place: &Place| {
            let program = fs::read_link(format!("/proc/{}/exe", place.pid));
            let status = || fs::read_to_string(format!("/proc/{}/status", place.pid));
            program.is_ok_and(|program| program.to_string_lossy().starts_with(SECRET_DIR))
                && status().is_ok_and(|text| {
                    text.lines().any(|line| line.starts_with("NSpid:") && line.ends_with("\t1"))
                })
                && Stage::of(place.pid) == Some(stage)
        };
        self.processes().find(is_execd).map(|place| Place { is_execd: true, ..place })
    }

    /// Any process in the pod's network namespace. gVisor also has processes in empty ones.
    pub fn networked(&self) -> Option<Place> {
        let namespace =
            |process: &str| fs::metadata(format!("/proc/{process}/ns/net")).map(|it| it.ino()).ok();
        let ours = namespace("thread-self");
        let has_link = |pid| {
            let links = fs::read_to_string(format!("/proc/{pid}/net/dev")).unwrap_or_default();
            links.split_whitespace().any(|word| word.starts_with(POD_LINK))
        };
        self.processes().find(|place| {
            namespace(&place.pid.to_string()).is_some_and(|theirs| Some(theirs) != ours)
                && has_link(place.pid)
        })
    }

    fn processes(&self) -> impl Iterator<Item = Place> {
        let containers = children(&self.0);
        // CRI-O can put a container's processes one level further down.
        let inner: Vec<_> = containers.iter().flat_map(|container| children(container)).collect();
        // runsc can join the pod's own cgroup.
        containers.into_iter().chain(inner).chain([self.0.clone()]).flat_map(|path| {
            let cgroup = path.to_string_lossy().into_owned();
            let pids = Cgroup::at(&cgroup).pids().into_iter();
            pids.map(move |pid| Place { pid, cgroup: cgroup.clone(), is_execd: false })
        })
    }
}

impl Stage {
    /// `None` while the process is starting or ending, when it shows no arguments.
    fn of(execd: i32) -> Option<Self> {
        let words = fs::read_to_string(format!("/proc/{execd}/cmdline")).ok()?;
        let is_waiting = words.split('\0').nth(1)? == WAIT_FLAG;
        Some(if is_waiting { Self::Barrier } else { Self::Sandbox })
    }
}

fn children(parent: &Path) -> Vec<PathBuf> {
    let dir = Cgroup::at(&parent.to_string_lossy()).file("pids.max").with_file_name("");
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let dirs = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    dirs.map(|entry| parent.join(entry.file_name())).collect()
}
