//! A command whose output streams to the client that started it.
//!
//! The pipes are read only as fast as the client reads, so a slow client blocks the command
//! instead of filling execd's memory.

use std::sync::Arc;

use axum::response::Response;

use super::execution::Execution;
use super::history::History;
use super::launch::Launch;
use super::lines::{Endings, Lines};
use crate::api::{ApiError, Context};
use crate::events::{self, Client, Disconnected, Event};
use crate::process::{Pipe, Reaper};

/// A short line's frame is many times its size, so output is framed this many bytes at a time.
const BATCH_BYTES: usize = 8 << 10;

pub(super) fn start(
    launch: Launch,
    endings: Endings,
    reaper: &Reaper,
    history: History,
) -> Result<(Arc<Execution>, Response), ApiError> {
    let (stdout, stdout_writer) = Pipe::new().cannot("make a pipe")?;
    let (stderr, stderr_writer) = Pipe::new().cannot("make a pipe")?;
    let running = launch.spawn(reaper, [stdout_writer, stderr_writer], None)?;
    let execution = Arc::clone(&running.execution);
    history.insert(&execution);

    let (client, response) = events::open(execution.id());
    tokio::spawn(relay(
        Arc::clone(&execution),
        Output { pipe: stdout, lines: Lines::new(endings), event: |text| Event::Stdout { text } },
        Output { pipe: stderr, lines: Lines::new(endings), event: |text| Event::Stderr { text } },
        client,
    ));
    // A task of its own, so that the timeout holds while the relay waits for the client.
    tokio::spawn(async move {
        let execution = Arc::clone(&running.execution);
        history.finish(execution, running.wait().await);
    });
    Ok((execution, response))
}

async fn relay(execution: Arc<Execution>, mut stdout: Output, mut stderr: Output, client: Client) {
    if stream_to_end(&execution, &mut stdout, &mut stderr, client).await.is_err() {
        let _ = execution.interrupt();
    }
    drop(execution);
    tokio::join!(stdout.pipe.discard(), stderr.pipe.discard());
}

async fn stream_to_end(
    execution: &Execution,
    stdout: &mut Output,
    stderr: &mut Output,
    mut client: Client,
) -> Result<(), Disconnected> {
    let outcome = loop {
        tokio::select! {
            outcome = execution.finished() => break outcome,
            Some(chunk) = stdout.pipe.read() => stdout.send(&chunk, &mut client).await?,
            Some(chunk) = stderr.pipe.read() => stderr.send(&chunk, &mut client).await?,
            () = client.gone() => return Err(Disconnected),
        }
    };

    stdout.send_rest(&mut client).await?;
    stderr.send_rest(&mut client).await?;
    client.push(outcome.event());
    client.flush().await
}

/// One of the command's two streams.
struct Output {
    pipe: Pipe,
    lines: Lines,
    event: fn(&str) -> Event<'_>,
}

impl Output {
    async fn send(&mut self, chunk: &[u8], client: &mut Client) -> Result<(), Disconnected> {
        for batch in chunk.chunks(BATCH_BYTES) {
            self.lines.feed(batch, |line| client.push((self.event)(line)));
            client.flush().await?;
        }
        Ok(())
    }

    async fn send_rest(&mut self, client: &mut Client) -> Result<(), Disconnected> {
        let rest = self.pipe.take_buffered();
        self.send(&rest, client).await?;
        self.lines.finish(|line| client.push((self.event)(line)));
        Ok(())
    }
}
