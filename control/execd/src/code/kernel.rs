//! One kernel, and the task that feeds it cells in the order in which they came.

use std::sync::Arc;

use axum::response::Response;
use futures_util::StreamExt;
use tokio::sync::{SetOnce, mpsc, watch};
use tokio_tungstenite::tungstenite::Message as Frame;

use super::cell::{Cell, failure};
use super::jupyter::{Channels, Jupyter};
use super::message::Message;
use crate::api::ApiError;
use crate::events::{self, Failure};

pub(super) struct Kernel {
    remote: Arc<Remote>,
    cells: mpsc::UnboundedSender<Cell>,
    interrupts: watch::Sender<()>,
}

/// The kernel as the Jupyter server knows it.
pub(super) struct Remote {
    pub(super) jupyter: Jupyter,
    pub(super) id: String,
    deleted: SetOnce<()>,
}

impl Kernel {
    /// Returns once the kernel answers.
    pub(super) async fn start(jupyter: Jupyter, language: &str) -> Result<Self, ApiError> {
        let id = jupyter.start_kernel(language).await?;
        let channels = match jupyter.open_channels(&id).await {
            Ok(channels) => channels,
            Err(error) => {
                let _ = jupyter.delete_kernel(&id).await;
                return Err(error);
            }
        };
        let remote = Arc::new(Remote { jupyter, id, deleted: SetOnce::new() });
        let (cells, queue) = mpsc::unbounded_channel();
        tokio::spawn(work(Arc::clone(&remote), Some(channels), queue));
        Ok(Self { remote, cells, interrupts: watch::Sender::new(()) })
    }

    pub(super) fn id(&self) -> &str {
        &self.remote.id
    }

    pub(super) fn run(&self, code: String) -> Response {
        let (client, response) = events::open(self.id());
        // The task outlives this sender.
        let _ = self.cells.send(Cell::new(code, client, self.interrupts.subscribe()));
        response
    }

    /// Interrupts the cell that is running, and cancels those that wait.
    pub(super) fn interrupt(&self) {
        self.interrupts.send_replace(());
    }

    pub(super) async fn shut_down(&self) -> Result<(), ApiError> {
        let _ = self.remote.deleted.set(());
        self.remote.jupyter.delete_kernel(self.id()).await
    }
}

async fn work(
    remote: Arc<Remote>,
    mut channels: Option<Channels>,
    mut queue: mpsc::UnboundedReceiver<Cell>,
) {
    loop {
        let mut cell = tokio::select! {
            biased;
            () = until_lost(&mut channels) => continue,
            cell = queue.recv() => match cell {
                Some(cell) => cell,
                None => return,
            },
        };
        let outcome = tokio::select! {
            biased;
            () = remote.deleted.wait() => Err(failure("ContextDeleted", "the context was deleted")),
            outcome = run(&mut cell, &remote, &mut channels) => outcome,
        };
        tokio::spawn(cell.finish(outcome));
    }
}

/// Between cells, this answers Jupyter's pings and drops what threads left running print.
async fn until_lost(slot: &mut Option<Channels>) {
    let Some(channels) = slot else { return std::future::pending().await };
    while let Some(Ok(frame)) = channels.next().await {
        if let Frame::Text(text) = frame
            && let Some(Message::Died) = Message::parse(&text, None)
        {
            break;
        }
    }
    *slot = None;
}

/// The connection is kept only after a cell that had no kernel or connection error. A new
/// connection waits for a restarted kernel, whose first output the old one could miss.
async fn run(cell: &mut Cell, remote: &Remote, slot: &mut Option<Channels>) -> Result<(), Failure> {
    if cell.is_cancelled() {
        return Err(failure("Interrupted", "the code was interrupted before it started"));
    }
    let mut channels = match slot.take() {
        Some(channels) => channels,
        None => {
            let opened = remote.jupyter.open_channels(&remote.id).await;
            opened.map_err(|error| failure("KernelUnreachable", error))?
        }
    };
    let outcome = cell.execute(remote, &mut channels).await?;
    *slot = Some(channels);
    outcome.map_or(Ok(()), Err)
}
