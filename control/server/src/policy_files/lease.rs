//! Asking the kernel whether a file is open for writing.

use std::{fs::File, os::fd::AsRawFd};

use nix::{
    errno::Errno,
    libc::{self, c_int},
};

/// From `asm-generic/fcntl.h`.
const F_SETSIG: c_int = 10;
/// NFS, CIFS and SMB2, which refuse a lease in the same way when their server has not delegated
/// the file.
const NETWORK_FILE_SYSTEMS: [u32; 3] = [0x6969, 0xff53_4d42, 0xfe53_4d42];

/// Whether any process has `file` open for writing, in which case the kernel refuses a read lease.
/// Otherwise the lease keeps new writers waiting until `file` is closed.
///
/// False where that cannot be known: on a network file system, or without `CAP_LEASE` for a file
/// of another user.
pub(super) fn has_writer(file: &File) -> bool {
    // A writer that arrives signals the lease's holder. The default, SIGIO, would end the process.
    let lease = fcntl(file, F_SETSIG, libc::SIGURG)
        .and_then(|()| fcntl(file, libc::F_SETLEASE, libc::F_RDLCK));
    let is_local = || {
        rustix::fs::fstatfs(file)
            .is_ok_and(|fs| !NETWORK_FILE_SYSTEMS.contains(&(fs.f_type as u32)))
    };
    lease == Err(Errno::EAGAIN) && is_local()
}

#[expect(unsafe_code, reason = "neither nix nor rustix wraps leases")]
fn fcntl(file: &File, command: c_int, argument: c_int) -> Result<(), Errno> {
    // SAFETY: the descriptor is open, and both commands take an integer and touch no memory.
    Errno::result(unsafe { libc::fcntl(file.as_raw_fd(), command, argument) }).map(drop)
}
