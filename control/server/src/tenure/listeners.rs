//! A process's listening sockets, whose serving can be paused while the sockets stay open.

use std::{
    io, net,
    os::fd::{AsFd, BorrowedFd},
};

use futures_util::future::{BoxFuture, join_all};
use sandgate_gateway::Shutdown;
use tokio::{net::TcpListener, task::JoinSet};
use tokio_util::sync::CancellationToken;

type Serve = Box<dyn Fn(TcpListener, Shutdown) -> BoxFuture<'static, ()> + Send + Sync>;

#[derive(Default)]
pub struct Listeners {
    sockets: Vec<Socket>,
    stop: CancellationToken,
    /// Each ends with the last connection that it has accepted.
    servers: JoinSet<()>,
}

struct Socket {
    listener: net::TcpListener,
    serve: Serve,
    pauses: bool,
    /// `None` while paused.
    accepting: Option<Shutdown>,
}

impl Listeners {
    /// `serve` is called again after each pause.
    pub fn with<F: Future<Output = ()> + Send + 'static>(
        mut self,
        listener: net::TcpListener,
        serve: impl Fn(TcpListener, Shutdown) -> F + Send + Sync + 'static,
    ) -> Self {
        let serve = move |socket, shutdown| Box::pin(serve(socket, shutdown)) as _;
        let serve = Box::new(serve);
        self.sockets.push(Socket { listener, serve, pauses: true, accepting: None });
        self
    }

    /// For health checks, which change nothing, and must pass however long a handover takes.
    pub fn with_unpaused<F: Future<Output = ()> + Send + 'static>(
        self,
        listener: net::TcpListener,
        serve: impl Fn(TcpListener, Shutdown) -> F + Send + Sync + 'static,
    ) -> Self {
        let mut this = self.with(listener, serve);
        if let Some(added) = this.sockets.last_mut() {
            added.pauses = false;
        }
        this
    }

    pub(super) fn open(&mut self) -> io::Result<()> {
        for socket in self.sockets.iter_mut().filter(|it| it.accepting.is_none()) {
            let listener = TcpListener::from_std(socket.listener.try_clone()?)?;
            let shutdown = socket.accepting.insert(self.stop.clone().into());
            self.servers.spawn((socket.serve)(listener, shutdown.clone()));
        }
        Ok(())
    }

    /// Returns once the idle connections are closed. New ones wait in the backlog.
    pub(super) async fn pause(&mut self) {
        let pausing = self.sockets.iter_mut().filter(|it| it.pauses);
        let paused = Vec::from_iter(pausing.filter_map(|it| it.accepting.take()));
        paused.iter().for_each(Shutdown::drain);
        join_all(paused.iter().map(Shutdown::idle_deadline)).await;
    }

    pub(super) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.sockets.iter().map(|socket| socket.listener.as_fd())
    }

    pub(super) fn close(&mut self) {
        self.sockets.drain(..).filter_map(|it| it.accepting).for_each(|it| it.drain());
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
