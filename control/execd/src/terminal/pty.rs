//! execd's side of a pseudo-terminal.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;

use nix::fcntl::OFlag;
use nix::libc::O_NOCTTY;
use nix::pty::{PtyMaster, posix_openpt, ptsname_r, unlockpt};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::tcgetpgrp;
use rustix::termios::{SpecialCodeIndex, Winsize, tcgetattr, tcsetwinsize};
use serde::Deserialize;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// The most that the kernel hands over in one read.
const READ_BYTES: usize = 4 << 10;
/// More than the kernel buffers for a terminal.
const MAX_BUFFERED: usize = 256 << 10;

#[derive(Clone, Copy, Deserialize)]
pub(super) struct Size {
    pub(super) cols: u16,
    pub(super) rows: u16,
}

/// The master side of a terminal. Dropping it hangs the terminal up.
pub(super) struct Pty(AsyncFd<PtyMaster>);

impl Pty {
    /// Opens a terminal, and also returns its slave side for the program.
    pub(super) fn open(size: Size) -> io::Result<(Self, File)> {
        let master =
            posix_openpt(OFlag::O_RDWR | OFlag::O_NOCTTY | OFlag::O_CLOEXEC | OFlag::O_NONBLOCK)?;
        unlockpt(&master)?;
        let mut device = File::options();
        let device =
            device.read(true).write(true).custom_flags(O_NOCTTY).open(ptsname_r(&master)?)?;
        // SAFETY: `master` owns its descriptor, and nothing here closes or replaces it.
        #[allow(unsafe_code)]
        let pty = Self(unsafe { AsyncFd::register(master) }?);
        pty.resize(size)?;
        Ok((pty, device))
    }

    pub(super) fn resize(&self, Size { cols, rows }: Size) -> io::Result<()> {
        let size = Winsize { ws_col: cols, ws_row: rows, ws_xpixel: 0, ws_ypixel: 0 };
        Ok(tcsetwinsize(&self.0, size)?)
    }

    /// Returns `None` once nothing has the program's side open. Cancel safe.
    pub(super) async fn read(&self) -> Option<Vec<u8>> {
        self.0.async_io(Interest::READABLE, |_| self.read_now()).await.ok()
    }

    /// Takes what has been written so far, without waiting for jobs that were left running.
    pub(super) fn take_buffered(&self) -> Vec<u8> {
        let mut buffered = Vec::new();
        while buffered.len() < MAX_BUFFERED
            && let Ok(chunk) = self.read_now()
        {
            buffered.extend(chunk);
        }
        buffered
    }

    pub(super) async fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let mut ready = self.0.writable().await?;
            // A hung-up terminal stays ready for ever, though it may take nothing.
            if ready.ready().is_write_closed() {
                return Err(io::ErrorKind::BrokenPipe.into());
            }
            if let Ok(written) = ready.try_io(|master| Ok(rustix::io::write(master, bytes)?)) {
                bytes = &bytes[written?..];
            }
        }
        Ok(())
    }

    /// Types the character that ends input, which is usually Ctrl-D.
    pub(super) async fn write_eof(&self) -> io::Result<()> {
        let eof = tcgetattr(&self.0)?.special_codes[SpecialCodeIndex::VEOF];
        self.write_all(&[eof]).await
    }

    /// Signals the job in the foreground, as a key would.
    pub(super) fn signal(&self, signal: Signal) {
        // Zero means that there is none, and to `killpg` it would mean execd's own group.
        if let Some(group) = tcgetpgrp(&self.0).ok().filter(|group| group.as_raw() > 0) {
            let _ = killpg(group, signal);
        }
    }

    fn read_now(&self) -> io::Result<Vec<u8>> {
        let mut chunk = [0; READ_BYTES];
        match rustix::io::read(&self.0, &mut chunk)? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            read => Ok(chunk[..read].to_vec()),
        }
    }
}
