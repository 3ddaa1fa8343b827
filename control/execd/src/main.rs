//! PID 1 of every sandbox: an init for the entrypoint, and the server that runs commands and
//! moves files for the OpenSandbox clients.
//!
//! execd has exactly one thread. It shares the sandbox's pid limit, so a second thread could be
//! refused at any time, and [`process`] relies on nothing running beside a fork. It is also linked
//! statically, so it must not call NSS; see [`accounts`].
//!
//! Each module imports only from those listed below it.
//!
//! | Modules | Job |
//! |---|---|
//! | `routes` | The route table |
//! | `code`, `command`, `files`, `metrics`, `terminal`, `sandgate` | One group of routes each |
//! | `server`, `init`, `launcher`, `events`, `id` | The listener, PID 1's duties, and what routes share |
//! | `api`, `process`, `accounts` | Errors and extractors; children; users and groups |
//! | `args`, `chunk`, `disk`, `heap` | The command line; bounded reads; freeing memory |

mod accounts;
mod api;
mod args;
mod chunk;
mod code;
mod command;
mod disk;
mod events;
mod files;
mod heap;
mod id;
mod init;
mod launcher;
mod metrics;
mod process;
mod routes;
mod sandgate;
mod server;
mod terminal;

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use crate::args::Args;
use crate::init::Init;
use crate::launcher::{Launcher, Variables};
use crate::sandgate::Started;
use crate::server::{Routes, Server};

/// How long execd outlives its entrypoint, at most, to finish the reply that started it.
const LAST_REPLY_TIMEOUT: Duration = Duration::from_secs(1);
const FILE_POLL_INTERVAL: Duration = Duration::from_millis(20);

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
    let server = args.listen.map(|listen| {
        Server::bind(listen.address, listen.peer)
            .map_err(|cause| Fatal::setup(format!("cannot listen on {}: {cause}", listen.address)))
    });
    let server = server.transpose()?;

    let mut init =
        Init::new().map_err(|cause| Fatal::setup(format!("cannot act as init: {cause}")))?;
    if let Some(file) = args.wait_for {
        let appeared = async {
            while !file.exists() {
                sleep(FILE_POLL_INTERVAL).await;
            }
        };
        return Ok(init.hold(appeared).await.err().unwrap_or(0));
    }
    let routes = Routes::default();
    if let Some(server) = server {
        tokio::spawn(server.serve(routes.clone()));
        tokio::spawn(heap::trim_after_activity());
    }

    if let Some(entrypoint) = args.entrypoint {
        let program = entrypoint.get_program().to_owned();
        let entrypoint = init::spawn(&init.reaper(), entrypoint).map_err(|cause| Fatal {
            message: format!("cannot run {}: {cause}", program.display()),
            code: process::code_for_failed_exec(&cause),
        })?;
        routes.set(routes::router(Launcher::new(init.reaper(), Variables::default())));
        return Ok(init.wait(entrypoint).await);
    }

    let (sender, started) = oneshot::channel();
    routes.set(sandgate::held_router(init.reaper(), routes.clone(), routes::router, sender));
    let Started { entrypoint, connection } = match init.hold(started).await {
        Ok(started) => started.expect("the held routes last until they have started something"),
        Err(code) => return Ok(code),
    };
    let code = match entrypoint {
        Some(entrypoint) => init.wait(entrypoint).await,
        None => init.hold(std::future::pending()).await.unwrap_or_else(|code| code),
    };
    let _ = timeout(LAST_REPLY_TIMEOUT, connection.closed()).await;
    Ok(code)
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
