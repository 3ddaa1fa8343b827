//! PID 1 of every sandbox: an init for the entrypoint, and the server that runs commands and
//! moves files for the OpenSandbox clients.
//!
//! execd has exactly one thread. It shares the sandbox's pid limit, so a second thread could be
//! refused at any time, and [`process`] relies on nothing running beside a fork. It is also linked
//! statically, so it must not call NSS; see [`accounts`].

mod accounts;
mod api;
mod args;
mod command;
mod disk;
mod files;
mod init;
mod listener;
mod process;

use std::io::{self, Write};
use std::process::ExitCode;

use crate::args::Args;
use crate::init::Init;
use crate::listener::PeerListener;

fn main() -> ExitCode {
    ExitCode::from(run().unwrap_or_else(|fatal| {
        // Unlike `eprintln!`, this does not panic when nobody reads stderr.
        let _ = writeln!(io::stderr(), "sandgate: {}", fatal.message);
        fatal.code
    }))
}

fn run() -> Result<u8, Fatal> {
    let args = Args::parse(std::env::args_os().skip(1))
        .map_err(|cause| Fatal::setup(format!("{cause}\n{}", args::USAGE)))?;
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map_err(|cause| Fatal::setup(format!("cannot start the event loop: {cause}")))?
        .block_on(supervise(args))
}

async fn supervise(args: Args) -> Result<u8, Fatal> {
    // Binding comes first, so that the entrypoint can never take the port.
    let listener = args.listen.map(|listen| {
        PeerListener::bind(listen.address, listen.peer)
            .map_err(|cause| Fatal::setup(format!("cannot listen on {}: {cause}", listen.address)))
    });
    let listener = listener.transpose()?;

    let init = Init::new().map_err(|cause| Fatal::setup(format!("cannot act as init: {cause}")))?;
    let entrypoint = init.spawn(&args.program, &args.arguments).map_err(|cause| Fatal {
        message: format!("cannot run {}: {cause}", args.program.display()),
        code: match cause.kind() {
            io::ErrorKind::NotFound => 127,
            _ => 126,
        },
    })?;

    if let Some(listener) = listener {
        tokio::spawn(axum::serve(listener, api::router(init.reaper())).into_future());
    }
    Ok(init.wait(entrypoint).await)
}

/// Why the entrypoint never ran.
struct Fatal {
    message: String,
    code: u8,
}

impl Fatal {
    /// execd's own failure. As with `env` and `chroot`, 126 and 127 blame the program instead.
    fn setup(message: String) -> Self {
        Self { message, code: 125 }
    }
}
