//! A Unix socket in the state directory, on which one Sandgate process calls another.

use std::{
    fs::{self, File},
    io,
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::Path,
};

use tokio::net::{UnixListener, UnixStream};

/// The socket's file name.
pub struct RootSocket(pub &'static str);

impl RootSocket {
    /// Replaces the socket of an earlier process. The caller must own `dir`.
    pub fn listen(&self, dir: &Path) -> io::Result<UnixListener> {
        // If a file stays, the bind says so.
        let _ = fs::remove_file(dir.join(self.0));
        UnixListener::bind(self.path_in(&File::open(dir)?))
    }

    pub async fn connect(&self, dir: &Path) -> io::Result<UnixStream> {
        let dir = File::open(dir)?;
        UnixStream::connect(self.path_in(&dir)).await
    }

    /// Returns the peer's pid. A sandbox that mounts the state directory can reach the socket, and
    /// may be root. But it has a network namespace of its own.
    pub fn check_peer(stream: &UnixStream) -> io::Result<i32> {
        let peer = stream.peer_cred()?;
        let network = |pid: &str| Some(fs::metadata(format!("/proc/{pid}/ns/net")).ok()?.ino());
        let is_beside_us = |pid: &i32| {
            network(&pid.to_string()).is_some_and(|it| Some(it) == network("thread-self"))
        };
        peer.pid().filter(|pid| peer.uid() == 0 && is_beside_us(pid)).ok_or_else(|| {
            io::Error::other("only root, in the network namespace that it runs in, may call it")
        })
    }

    /// A socket's path may have only 107 bytes, so it goes through the directory's descriptor.
    fn path_in(&self, dir: &File) -> String {
        format!("/proc/self/fd/{}/{}", dir.as_raw_fd(), self.0)
    }
}
