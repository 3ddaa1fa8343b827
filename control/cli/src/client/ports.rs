//! `sandgate open` and `sandgate port-forward`.

use std::{
    env,
    io::{self, Write},
    net::SocketAddr,
    num::NonZeroU16,
    process::{Command, Stdio},
};

use anyhow::Context;
use clap::Args;
use futures_util::future::try_join_all;
use jiff::Timestamp;
use sandgate_gateway::{TCP_PATH, TCP_PROTOCOL, bridge};
use tokio::net::{TcpListener, TcpStream};

use super::server::{Address, Server};
use crate::arguments;

#[derive(Args)]
pub(crate) struct Open {
    id: String,
    port: NonZeroU16,
    /// How long the link works, as in 10m or 2h
    #[arg(long, value_name = "TIME", default_value = "1h")]
    expires: humantime::Duration,
    /// A path link needs no wildcard DNS name, but shares its origin with other sandboxes
    #[arg(long, value_parser = ["host", "path"], default_value = "host")]
    style: String,
    /// Only print the link
    #[arg(long)]
    no_browser: bool,
    #[command(flatten)]
    address: Address,
}

#[derive(Args)]
pub(crate) struct Forward {
    id: String,
    /// On loopback, unless an address is given
    #[arg(required = true, value_name = "[[ADDRESS:]LOCAL:]PORT", value_parser = arguments::publish)]
    ports: Vec<(SocketAddr, u16)>,
    #[command(flatten)]
    address: Address,
}

impl Open {
    pub(super) async fn run(self) -> anyhow::Result<()> {
        let until = Timestamp::now().checked_add(*self.expires).context("--expires is too long")?;
        let query = [("expires", until.as_second().to_string()), ("style", self.style)];
        let path = ["sandboxes", &self.id, "endpoints", &self.port.to_string()];
        let reply = self.address.connect()?.get(&path, &query).await?;
        let url = reply["url"]
            .as_str()
            .filter(|url| url.starts_with("http"))
            .context("the server gave no link")?;
        writeln!(io::stdout(), "{url}")?;
        if !self.no_browser {
            let browser =
                env::var_os("BROWSER").filter(|name| !name.is_empty()).unwrap_or("xdg-open".into());
            let started =
                Command::new(&browser).arg(url).stdin(Stdio::null()).stdout(Stdio::null()).spawn();
            if let Err(error) = started {
                eprintln!("Open it yourself: cannot run {} ({error}).", browser.display());
            }
        }
        Ok(())
    }
}

impl Forward {
    pub(super) async fn run(self) -> anyhow::Result<()> {
        let (server, mut listeners) = (self.address.connect()?, Vec::new());
        for (local, port) in self.ports {
            // So that a wrong id or a closed port is named now, and not at the first connection.
            server.get(&["sandboxes", &self.id, "endpoints", &port.to_string()], &[]).await?;
            let listener = TcpListener::bind(local)
                .await
                .with_context(|| format!("cannot listen on {local}"))?;
            writeln!(
                io::stdout(),
                "Forwarding {} to port {port} of {}",
                listener.local_addr()?,
                self.id
            )?;
            listeners.push(accept(listener, &server, &self.id, port));
        }
        Ok(try_join_all(listeners).await.map(drop)?)
    }
}

async fn accept(listener: TcpListener, server: &Server, id: &str, port: u16) -> io::Result<()> {
    loop {
        let (socket, _) = listener.accept().await?;
        let (server, id) = (server.clone(), id.to_owned());
        tokio::spawn(async move {
            if let Err(error) = carry(socket, &server, &id, port).await {
                eprintln!("sandgate: port {port}: {error:#}");
            }
        });
    }
}

async fn carry(socket: TcpStream, server: &Server, id: &str, port: u16) -> anyhow::Result<()> {
    socket.set_nodelay(true)?;
    let websocket = server.websocket((id, port, TCP_PATH), &[], Some(TCP_PROTOCOL)).await?;
    Ok(bridge(websocket, socket).await?)
}
