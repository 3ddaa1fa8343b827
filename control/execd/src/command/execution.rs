//! One command from its start to its end: timeout, interruption and status.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use nix::errno::Errno;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use serde::Serialize;
use tokio::sync::SetOnce;
use tokio::time::{self, timeout_at};

use super::log::Log;
use crate::events::{Event, Failure};
use crate::process::{Child, Exit};

/// What follows an interrupt's SIGTERM, each after its wait.
///
/// A shell that is forking takes a signal for itself alone, and then waits for a child that never
/// got it. So SIGTERM is sent again, but only after the grace time: any sooner, it would end the
/// commands that a trap runs to clean up.
const ESCALATION: [(Duration, Signal); 2] =
    [(Duration::from_secs(2), Signal::SIGTERM), (Duration::from_secs(1), Signal::SIGKILL)];

/// What is known of a command, while it runs and afterwards.
pub(super) struct Execution {
    id: String,
    content: String,
    group: Pid,
    started_at: SystemTime,
    outcome: SetOnce<Outcome>,
    log: Option<Arc<Log>>,
}

impl Execution {
    pub(super) fn id(&self) -> &str {
        &self.id
    }

    /// The output log, which only a background command has.
    pub(super) fn log(&self) -> Option<&Log> {
        self.log.as_deref()
    }

    /// The memory that remembering this command takes, beyond a fixed amount.
    pub(super) fn size(&self) -> usize {
        self.content.len() + self.log().map_or(0, Log::size)
    }

    pub(super) fn finish(&self, outcome: Outcome) {
        let _ = self.outcome.set(outcome);
    }

    pub(super) fn has_finished(&self) -> bool {
        self.outcome.initialized()
    }

    pub(super) async fn finished(&self) -> &Outcome {
        self.outcome.wait().await
    }

    /// Asks the whole group to end, and kills what is left of it after [`ESCALATION`].
    ///
    /// A finished command is left alone, because its group's id may have been reused.
    pub(super) fn interrupt(self: &Arc<Self>) -> nix::Result<()> {
        if self.has_finished() {
            return Ok(());
        }
        match killpg(self.group, Signal::SIGTERM) {
            Err(Errno::ESRCH) => return Ok(()),
            sent => sent?,
        }
        let execution = Arc::clone(self);
        tokio::spawn(async move {
            for (wait, signal) in ESCALATION {
                let deadline = time::Instant::now() + wait;
                let _ = timeout_at(deadline, execution.finished()).await;
                // A shell often dies at once, while its children still clean up or ignore the
                // signal. They keep the group's id from being reused.
                if killpg(execution.group, None).is_err() {
                    return;
                }
                time::sleep_until(deadline).await;
                let _ = killpg(execution.group, signal);
            }
        });
        Ok(())
    }

    pub(super) fn status(&self) -> Status {
        let outcome = self.outcome.get();
        Status {
            id: self.id.clone(),
            content: self.content.clone(),
            running: outcome.is_none(),
            exit_code: outcome.map(|outcome| outcome.exit.code()),
            error: outcome.and_then(Outcome::failure),
            started_at: rfc3339(self.started_at),
            finished_at: outcome.map(|outcome| rfc3339(self.started_at + outcome.elapsed)),
        }
    }
}

/// A running command. Only its owner may wait for it.
pub(super) struct Running {
    pub(super) execution: Arc<Execution>,
    child: Child,
    started: Instant,
    timeout: Option<Duration>,
}

impl Running {
    pub(super) fn new(
        id: String,
        content: String,
        child: Child,
        timeout: Option<Duration>,
        log: Option<Arc<Log>>,
    ) -> Self {
        let execution = Arc::new(Execution {
            id,
            content,
            group: child.pid(),
            started_at: SystemTime::now(),
            outcome: SetOnce::new(),
            log,
        });
        Self { execution, child, started: Instant::now(), timeout }
    }

    /// Waits for the group's leader, and kills the group if the timeout comes first.
    pub(super) async fn wait(mut self) -> Outcome {
        let waited = match self.timeout {
            Some(limit) => time::timeout(limit, self.child.wait()).await.map_err(|_| limit),
            None => Ok(self.child.wait().await),
        };
        let (exit, timed_out) = match waited {
            Ok(exit) => (exit, None),
            Err(limit) => {
                let _ = killpg(self.child.pid(), Signal::SIGKILL);
                (self.child.wait().await, Some(limit))
            }
        };
        Outcome { exit, timed_out, elapsed: self.started.elapsed() }
    }
}

pub(super) struct Outcome {
    exit: Exit,
    elapsed: Duration,
    timed_out: Option<Duration>,
}

impl Outcome {
    /// The last event of the command's stream.
    pub(super) fn event(&self) -> Event<'static> {
        let Some(cause) = self.failure() else {
            return Event::complete(self.elapsed);
        };
        let ename = if self.timed_out.is_some() { "CommandTimeout" } else { "CommandExecError" };
        let code = self.exit.code();
        let error = Failure {
            ename: ename.into(),
            evalue: code.to_string(),
            traceback: vec![cause],
            exit_code: Some(code),
        };
        Event::Error { error }
    }

    /// What went wrong, if anything did.
    fn failure(&self) -> Option<String> {
        match (self.exit, self.timed_out) {
            (Exit::Code(0), _) => None,
            (Exit::Code(code), _) => Some(format!("exit status {code}")),
            (Exit::Signal(_), Some(limit)) => {
                Some(format!("timed out after {} ms", limit.as_millis()))
            }
            (Exit::Signal(signal), None) => Some(format!("killed by signal {signal}")),
        }
    }
}

#[derive(Serialize)]
pub(super) struct Status {
    id: String,
    content: String,
    running: bool,
    exit_code: Option<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
    started_at: String,
    finished_at: Option<String>,
}

fn rfc3339(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time).to_string()
}
