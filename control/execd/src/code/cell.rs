//! One piece of code, from its request to its last event.

use std::fmt::Display;
use std::time::{Duration, Instant};

use futures_util::{SinkExt, StreamExt};
use tokio::sync::watch;
use tokio::time::sleep;
use tokio_tungstenite::tungstenite::Message as Frame;

use super::jupyter::Channels;
use super::kernel::Remote;
use super::message::{self, Message};
use crate::events::{Client, Event, Failure};
use crate::id;

/// A kernel that is interrupted between two of its own steps goes idle without a reply.
const LATE_REPLY_TIMEOUT: Duration = Duration::from_secs(2);
/// Kernels announce a cell just before they start on it, and some ignore an interrupt until then.
const INTERRUPT_DELAY: Duration = Duration::from_millis(100);
/// For a moment after an error, tslab aborts code without running it, though it is asked not to.
const MAX_ATTEMPTS: u32 = 10;

pub(super) struct Cell {
    code: String,
    client: Client,
    interrupts: watch::Receiver<()>,
    began: Instant,
}

/// What the kernel has said about a cell so far.
#[derive(Default)]
struct Progress {
    busy: bool,
    /// The code has shown some sign of running.
    ran: bool,
    interrupted: bool,
    aborted: bool,
    counted: bool,
    replied: bool,
    idle: bool,
    failure: Option<Failure>,
}

impl Cell {
    pub(super) fn new(code: String, client: Client, interrupts: watch::Receiver<()>) -> Self {
        Self { code, client, interrupts, began: Instant::now() }
    }

    pub(super) fn is_cancelled(&self) -> bool {
        self.client.is_gone() || self.interrupts.has_changed().unwrap_or(true)
    }

    /// Returns the code's own failure, if any. An `Err` is the kernel's or the connection's.
    ///
    /// A client that goes away interrupts its code, which is still followed to its end.
    pub(super) async fn execute(
        &mut self,
        remote: &Remote,
        channels: &mut Channels,
    ) -> Result<Option<Failure>, Failure> {
        self.began = Instant::now();
        let mut offers = 1;
        loop {
            let progress = self.offer(remote, channels).await?;
            let turned_away = progress.aborted && !progress.ran && !progress.interrupted;
            if !turned_away || offers == MAX_ATTEMPTS || self.is_cancelled() {
                return Ok(progress.failure);
            }
            offers += 1;
            sleep(INTERRUPT_DELAY).await;
        }
    }

    async fn offer(
        &mut self,
        remote: &Remote,
        channels: &mut Channels,
    ) -> Result<Progress, Failure> {
        let id = id::random().map_err(lost)?;
        let request = message::execute_request(&id, &remote.id, &self.code);
        channels.send(Frame::text(request)).await.map_err(lost)?;

        let mut progress = Progress::default();
        let mut abandoned = false;
        while !(progress.idle && progress.replied) {
            let interrupt = tokio::select! {
                frame = channels.next() => {
                    if let Frame::Text(text) = frame.ok_or_else(|| lost("it was closed"))?.map_err(lost)?
                        && let Some(message) = Message::parse(&text, Some(&id))
                    {
                        self.note(message, &mut progress)?;
                    }
                    self.flush().await
                }
                Ok(()) = self.interrupts.changed(), if progress.busy => true,
                () = self.client.gone(), if progress.busy && !abandoned => {
                    abandoned = true;
                    true
                }
                () = sleep(LATE_REPLY_TIMEOUT), if progress.idle => {
                    progress.failure.get_or_insert(failure("Interrupted", "the kernel gave no reply"));
                    break;
                }
            };
            if interrupt {
                progress.interrupted = true;
                sleep(INTERRUPT_DELAY).await;
                remote.jupyter.interrupt_kernel(&remote.id).await.map_err(lost)?;
            }
        }
        Ok(progress)
    }

    pub(super) async fn finish(mut self, outcome: Result<(), Failure>) {
        self.client.push(match outcome {
            Ok(()) => Event::complete(self.began.elapsed()),
            Err(error) => Event::Error { error },
        });
        let _ = self.client.flush().await;
    }

    /// Waits for the client, unless an interrupt comes first. Returns whether one did.
    async fn flush(&mut self) -> bool {
        tokio::select! {
            biased;
            _ = self.client.flush() => false,
            Ok(()) = self.interrupts.changed() => true,
        }
    }

    fn note(&mut self, message: Message, progress: &mut Progress) -> Result<(), Failure> {
        progress.busy = true;
        progress.ran |= !matches!(message, Message::Busy | Message::Aborted | Message::Idle);
        if let Message::Started { count: Some(count) } | Message::Reply { count: Some(count), .. } =
            message
            && !std::mem::replace(&mut progress.counted, true)
        {
            self.client.push(Event::ExecutionCount { execution_count: count });
        }
        match message {
            Message::Busy | Message::Started { .. } => {}
            Message::Aborted => {
                (progress.replied, progress.aborted) = (true, true);
                progress
                    .failure
                    .get_or_insert(failure("Interrupted", "the kernel aborted the code"));
            }
            Message::Stream { is_stderr: true, text } => {
                self.client.push(Event::Stderr { text: &text })
            }
            Message::Stream { is_stderr: false, text } => {
                self.client.push(Event::Stdout { text: &text })
            }
            Message::Output(mut results) => {
                // The Python clients read only this key.
                if let Some(text) = results.get("text/plain").filter(|text| text.is_string()) {
                    results.insert("text".into(), text.clone());
                }
                self.client.push(Event::Result { results });
            }
            Message::Error(failure) => progress.failure = Some(failure),
            Message::Reply { failure, .. } => {
                progress.replied = true;
                progress.failure = progress.failure.take().or(failure);
            }
            Message::Idle => progress.idle = true,
            Message::Died => {
                return Err(failure(
                    "KernelDied",
                    "the kernel died, and the context lost its state",
                ));
            }
        }
        Ok(())
    }
}

/// A failure that the kernel did not report itself.
pub(super) fn failure(name: &str, cause: impl Display) -> Failure {
    Failure {
        ename: name.to_owned(),
        evalue: cause.to_string(),
        traceback: Vec::new(),
        exit_code: None,
    }
}

fn lost(cause: impl Display) -> Failure {
    failure("KernelUnreachable", format_args!("the connection to the kernel failed: {cause}"))
}
