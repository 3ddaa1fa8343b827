//! A process's listening sockets, whose serving can be paused while the sockets stay open.

use std::{
    io, net,
    os::fd::{AsFd, BorrowedFd},
};

use futures_util::future::BoxFuture;
use sandgate_gateway::Shutdown;
use tokio::{net::TcpListener, task::JoinSet};
use tokio_util::sync::CancellationToken;

type Serve = Box<dyn Fn(TcpListener, Shutdown) -> BoxFuture<'static, ()> + Send + Sync>;

#[derive(Default)]
pub struct Listeners {
    sockets: Vec<(net::TcpListener, Serve)>,
    /// `None` while paused.
    accepting: Option<Shutdown>,
    stop: CancellationToken,
    /// Each ends with the last connection that it has accepted.
    servers: JoinSet<()>,
}

impl Listeners {
    /// `serve` is called again after each pause.
    pub fn with<F: Future<Output = ()> + Send + 'static>(
        mut self,
        socket: net::TcpListener,
        serve: impl Fn(TcpListener, Shutdown) -> F + Send + Sync + 'static,
    ) -> Self {
        let serve = move |socket, shutdown| Box::pin(serve(socket, shutdown)) as _;
        self.sockets.push((socket, Box::new(serve)));
        self
    }

    pub(super) fn open(&mut self) -> io::Result<()> {
        if self.accepting.is_some() {
            return Ok(());
        }
        let shutdown = self.accepting.insert(self.stop.clone().into());
        for (socket, serve) in &self.sockets {
            self.servers
                .spawn(serve(TcpListener::from_std(socket.try_clone()?)?, shutdown.clone()));
        }
        Ok(())
    }

    /// Returns once the idle connections are closed. New ones wait in the backlog.
    pub(super) async fn pause(&mut self) {
        if let Some(shutdown) = self.accepting.take() {
            shutdown.drain();
            shutdown.idle_deadline().await;
        }
    }

    pub(super) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.sockets.iter().map(|(socket, _)| socket.as_fd())
    }

    pub(super) fn close(&mut self) {
        self.sockets.clear();
    }

    /// Whether every connection has ended, and no more are accepted.
    pub(super) fn are_done(&mut self) -> bool {
        while self.servers.try_join_next().is_some() {}
        self.servers.is_empty()
    }

    /// Gives the requests under way a few seconds.
    pub(super) async fn stop(mut self) {
        self.close();
        self.stop.cancel();
        self.servers.join_all().await;
    }

    /// Closes every connection at once.
    pub(super) async fn abort(mut self) {
        self.servers.shutdown().await;
    }
}
