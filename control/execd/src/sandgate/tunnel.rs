//! A TCP tunnel to the sandbox's loopback, which nothing outside can address.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::num::NonZeroU16;

use axum::extract::Request;
use axum::http::StatusCode;
use axum::response::IntoResponse;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};

use crate::api::{ApiError, Path, Upgrade};
use crate::chunk;

pub(super) async fn open(
    Path(port): Path<NonZeroU16>,
    mut request: Request,
) -> Result<impl IntoResponse, ApiError> {
    let upgrade = Upgrade::to("tcp", &mut request)?;
    let service = connect(port.get()).await.map_err(|cause| {
        let message = format!("cannot connect to port {port} on loopback: {cause}");
        ApiError::new(StatusCode::BAD_GATEWAY, "BAD_GATEWAY", message)
    })?;
    Ok(upgrade.accept(async |client, early| _ = relay(client, early, service).await))
}

async fn connect(port: u16) -> io::Result<TcpStream> {
    let service = match TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await {
        Ok(service) => service,
        // Report the first error, because the sandbox may have no IPv6 at all.
        Err(cause) => TcpStream::connect((Ipv6Addr::LOCALHOST, port)).await.map_err(|_| cause)?,
    };
    service.set_nodelay(true)?;
    Ok(service)
}

async fn relay(mut client: TcpStream, early: Vec<u8>, mut service: TcpStream) -> io::Result<()> {
    let ((from_client, to_client), (from_service, to_service)) = (client.split(), service.split());
    let sending = async {
        // A service may answer and close before it has read everything. Its answer still counts.
        match pass(early, from_client, to_service).await {
            Err(Broken::Source(cause)) => Err(cause),
            Ok(()) | Err(Broken::Sink(_)) => Ok(()),
        }
    };
    let receiving = async {
        let passed = pass(Vec::new(), from_service, to_client).await;
        passed.map_err(|(Broken::Source(cause) | Broken::Sink(cause))| cause)
    };
    tokio::try_join!(sending, receiving).map(drop)
}

enum Broken {
    Source(io::Error),
    Sink(io::Error),
}

async fn pass(first: Vec<u8>, mut from: ReadHalf<'_>, mut to: WriteHalf<'_>) -> Result<(), Broken> {
    to.write_all(&first).await.map_err(Broken::Sink)?;
    drop(first);
    while let Some(chunk) = chunk::read(&mut from).await.map_err(Broken::Source)? {
        to.write_all(&chunk).await.map_err(Broken::Sink)?;
    }
    to.shutdown().await.map_err(Broken::Sink)
}
