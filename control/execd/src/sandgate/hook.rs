//! Lifecycle hooks: programs that run to their end, of which only the last output is kept.

use std::io;
use std::process::{Command, Stdio};
use std::time::Duration;

use axum::extract::State;
use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use crate::api::{ApiError, Json};
use crate::launcher::{Argv, Launcher};
use crate::process::{self, Pipe, Placement, Reaper};

const MAX_OUTPUT_BYTES: usize = 2 << 10;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct Hook {
    command: Argv,
    /// Zero means none.
    timeout_seconds: Option<u32>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Report {
    exit_code: u8,
    timed_out: bool,
    output: String,
}

pub(super) async fn run(
    State(launcher): State<Launcher>,
    Json(hook): Json<Hook>,
) -> Result<axum::Json<Report>, ApiError> {
    hook.run(&launcher).await.map(axum::Json)
}

impl Hook {
    /// Dropping the future kills the hook, since nobody would enforce its timeout.
    pub(super) async fn run(&self, launcher: &Launcher) -> Result<Report, ApiError> {
        let report = self.supervise(launcher.command(&self.command)?, &launcher.reaper).await;
        Ok(report.unwrap_or_else(|cause| Report {
            exit_code: process::code_for_failed_exec(&cause),
            timed_out: false,
            output: format!("cannot run {}: {cause}", self.command.program()),
        }))
    }

    /// What went wrong, if anything did.
    pub(super) fn failure(&self, report: &Report) -> Option<String> {
        let cause = match (self.timeout_seconds, report.exit_code) {
            (Some(limit), _) if report.timed_out => format!("timed out after {limit} s"),
            (_, 0) => return None,
            (_, code) => format!("exited with code {code}"),
        };
        Some(match report.output.trim() {
            "" => cause,
            output => format!("{cause}: {output}"),
        })
    }

    async fn supervise(&self, mut command: Command, reaper: &Reaper) -> io::Result<Report> {
        let (mut pipe, writer) = Pipe::new()?;
        command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
        let mut child = reaper.spawn(command, Placement::Session, None)?;
        child.signal_on_drop(Signal::SIGKILL);

        let limit = self.timeout_seconds.filter(|&seconds| seconds > 0);
        let deadline = sleep(Duration::from_secs(limit.unwrap_or_default().into()));
        tokio::pin!(deadline);
        let mut output = Vec::new();
        let mut timed_out = false;
        let exit = loop {
            tokio::select! {
                           exit = child.wait() => break exit,
                           Some(chunk) = pipe.read() => keep_end(&mut output, &chunk),
                           () = &mut deadline, if limit.is_some() && !timed_out => {
                               child.signal_group(Signal::SIGKILL);
            timed_out = true;
                           }
                       }
        };
        keep_end(&mut output, &pipe.take_buffered());
        tokio::spawn(pipe.discard());
        let output = String::from_utf8_lossy(&output).into_owned();
        Ok(Report { exit_code: exit.code(), timed_out, output })
    }
}

fn keep_end(output: &mut Vec<u8>, chunk: &[u8]) {
    output.extend_from_slice(chunk);
    output.drain(..output.len().saturating_sub(MAX_OUTPUT_BYTES));
}
