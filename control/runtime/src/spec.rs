//! What to run, in terms that every runtime can honour.

use std::{collections::BTreeMap, net::Ipv4Addr, path::PathBuf};

#[derive(Debug, Clone)]
pub struct Spec {
    pub id: String,
    pub image: String,
    pub entrypoint: Vec<String>,
    pub env: BTreeMap<String, String>,
    pub limits: Limits,
    pub mounts: Vec<Mount>,
    pub nameserver: Ipv4Addr,
    /// Absent: execd is only the sandbox's init.
    pub execd: Option<Execd>,
    pub stdio: Stdio,
}

/// Where execd serves its API, and the one address that it answers.
#[derive(Debug, Clone, Copy)]
pub struct Execd {
    pub port: u16,
    pub gateway: Ipv4Addr,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Limits {
    pub cpu_millis: Option<u64>,
    pub memory_bytes: Option<u64>,
    pub pids: u32,
}

#[derive(Debug, Clone)]
pub struct Mount {
    pub source: PathBuf,
    pub target: PathBuf,
    pub read_only: bool,
}

/// A sandbox never gets one of the caller's own descriptors, which it could reopen with more rights.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Stdio {
    /// No input, and output to a file of the runtime's.
    Logged,
    Pipes,
    Terminal {
        rows: u16,
        columns: u16,
    },
}

impl Default for Limits {
    fn default() -> Self {
        Self { cpu_millis: None, memory_bytes: None, pids: 4096 }
    }
}
