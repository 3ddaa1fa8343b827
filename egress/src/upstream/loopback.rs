//! The node's loopback, which a policy file may open to a sandbox port by port.
//!
//! Sandgate's own listeners stay closed, also those of another Sandgate process: a `sandgate run`
//! must not reach the server beside it. So the kernel is asked who listens, and not the configuration.

use std::{
    fs::{self, File},
    io::{self, BufRead, BufReader},
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    path::{Path, PathBuf},
    sync::{Arc, LazyLock},
};

use quick_cache::sync::Cache;
use tokio::net::TcpStream;

use super::happy_eyeballs::connect_first;
use crate::{blocking::run_blocking, shares::Account};

/// `TCP_LISTEN`, as /proc/net/tcp writes it.
const LISTENING: &str = "0A";

/// Whether a listening socket is Sandgate's, by port and inode. Finding out reads every descriptor.
static IS_OWN: LazyLock<Cache<(u16, u64), bool>> = LazyLock::new(|| Cache::new(256));

pub(super) async fn connect(port: u16, account: Option<&Arc<Account>>) -> io::Result<TcpStream> {
    let addresses: [SocketAddr; 2] =
        [(Ipv4Addr::LOCALHOST, port).into(), (Ipv6Addr::LOCALHOST, port).into()];
    Ok(connect_first(&addresses, account, None).await?.0)
}

/// Whether a Sandgate process listens on this TCP port of the node, at any address.
pub(crate) async fn is_own_port(port: u16) -> io::Result<bool> {
    run_blocking(move || {
        for inode in listeners(port)? {
            if IS_OWN.get_or_insert_with(&(port, inode), || is_held_by_sandgate(inode))? {
                return Ok(true);
            }
        }
        Ok(false)
    })
    .await
}

/// The inodes of the sockets that listen on `port`.
fn listeners(port: u16) -> io::Result<Vec<u64>> {
    let ending = format!(":{port:04X}");
    let mut inodes = Vec::new();
    let ipv6 = File::open("/proc/thread-self/net/tcp6").ok();
    for table in [Some(File::open("/proc/thread-self/net/tcp")?), ipv6].into_iter().flatten() {
        for line in BufReader::new(table).lines().skip(1) {
            let line = line?;
            let fields: Vec<_> = line.split_whitespace().collect();
            // Listeners come first, and the rest of the table may be long.
            let [_, local, _, LISTENING, _, _, _, _, _, inode, ..] = fields[..] else { break };
            if local.ends_with(&ending) {
                inodes.push(inode.parse().map_err(io::Error::other)?);
            }
        }
    }
    Ok(inodes)
}

fn is_held_by_sandgate(inode: u64) -> io::Result<bool> {
    let socket = PathBuf::from(format!("socket:[{inode}]"));
    let own_name = fs::read("/proc/self/comm")?;
    let is_sandgate = |process: &PathBuf| {
        fs::read(process.join("comm")).is_ok_and(|name| name == own_name || name == b"sandgate\n")
    };
    let holds = |process: &Path| {
        let mut descriptors = fs::read_dir(process.join("fd")).into_iter().flatten().flatten();
        descriptors.any(|entry| fs::read_link(entry.path()).is_ok_and(|target| target == socket))
    };
    let processes = fs::read_dir("/proc")?.flatten().map(|entry| entry.path());
    Ok(processes.filter(is_sandgate).any(|process| holds(&process)))
}
