//! A client for the Jupyter server that `JUPYTER_HOST` and `JUPYTER_TOKEN` name.

use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use axum::body::Body;
use axum::http::header::{AUTHORIZATION, HOST};
use axum::http::{HeaderMap, HeaderValue, Method, Request, StatusCode, Uri};
use bytes::Bytes;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};
use tokio_tungstenite::tungstenite::client::IntoClientRequest;
use tokio_tungstenite::tungstenite::protocol::WebSocketConfig;
use tokio_tungstenite::{WebSocketStream, client_async_with_config};

use super::kernelspecs::Kernelspecs;
use crate::api::ApiError;
use crate::launcher::{Launcher, variable_of};

/// How long a server that is still starting is waited for. Clients wait 30 seconds for execd.
const STARTUP_TIMEOUT: Duration = Duration::from_secs(25);
const RETRY_INTERVAL: Duration = Duration::from_millis(50);
/// More than Jupyter itself gives a kernel to start.
const REQUEST_TIMEOUT: Duration = Duration::from_secs(90);
const MAX_REPLY: usize = 1 << 20;
const MAX_MESSAGE: usize = 64 << 20;

/// All of a kernel's channels, on one connection.
pub(super) type Channels = WebSocketStream<TcpStream>;

#[derive(Clone)]
pub(super) struct Jupyter {
    addresses: Vec<SocketAddr>,
    authority: String,
    /// The server's base URL, with no trailing slash.
    prefix: String,
    headers: HeaderMap,
}

impl Jupyter {
    pub(super) fn named_by(launcher: &Launcher) -> Result<Self, ApiError> {
        let mut environment = launcher.bare_command("jupyter");
        environment.envs(launcher.exported()?);
        let variable = |name| {
            variable_of(&environment, name)?.into_string().ok().filter(|value| !value.is_empty())
        };
        let host = variable("JUPYTER_HOST").ok_or_else(|| {
            ApiError::invalid(
                "code needs a Jupyter server in the sandbox, but JUPYTER_HOST is not set",
            )
        })?;
        Self::new(&host, variable("JUPYTER_TOKEN")).ok_or_else(|| {
            ApiError::invalid(format!(
                "JUPYTER_HOST {host:?} is not http://ADDRESS:PORT or http://localhost:PORT, \
                 or JUPYTER_TOKEN is not fit for a header"
            ))
        })
    }

    fn new(url: &str, token: Option<String>) -> Option<Self> {
        let url: Uri = url.parse().ok()?;
        let authority =
            url.authority().filter(|_| matches!(url.scheme_str(), None | Some("http")))?;
        // A static binary has no resolver.
        let hosts: Vec<IpAddr> = match authority.host() {
            "localhost" => vec![Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()],
            literal => vec![literal.trim_matches(['[', ']']).parse().ok()?],
        };
        let port = authority.port_u16().unwrap_or(80);
        let mut headers = HeaderMap::new();
        headers.insert(HOST, HeaderValue::from_str(authority.as_str()).ok()?);
        if let Some(token) = token {
            headers.insert(AUTHORIZATION, format!("token {token}").try_into().ok()?);
        }
        Some(Self {
            addresses: hosts.into_iter().map(|host| (host, port).into()).collect(),
            authority: authority.to_string(),
            prefix: url.path().trim_end_matches('/').to_owned(),
            headers,
        })
    }

    /// Returns the new kernel's id.
    pub(super) async fn start_kernel(&self, language: &str) -> Result<String, ApiError> {
        #[derive(Deserialize)]
        struct Started {
            id: String,
        }

        self.await_startup().await;
        let specs: Kernelspecs = self.fetch(Method::GET, "kernelspecs", String::new()).await?;
        let request = json!({"name": specs.choose(language)?}).to_string();
        Ok(self.fetch::<Started>(Method::POST, "kernels", request).await?.id)
    }

    pub(super) async fn interrupt_kernel(&self, id: &str) -> Result<(), ApiError> {
        self.call(Method::POST, &format!("kernels/{id}/interrupt"), String::new()).await.map(drop)
    }

    /// A kernel that is gone already counts as deleted.
    pub(super) async fn delete_kernel(&self, id: &str) -> Result<(), ApiError> {
        let (status, body) =
            self.exchange(Method::DELETE, &format!("kernels/{id}"), String::new()).await?;
        if status == StatusCode::NOT_FOUND { Ok(()) } else { self.check(status, &body) }
    }

    /// Jupyter answers once the kernel does.
    pub(super) async fn open_channels(&self, id: &str) -> Result<Channels, ApiError> {
        let url = format!("ws://{}{}/api/kernels/{id}/channels", self.authority, self.prefix);
        self.attempt(async {
            let mut request = url.into_client_request().map_err(io::Error::other)?;
            request.headers_mut().extend(self.headers.clone());
            let config = WebSocketConfig::default()
                .read_buffer_size(16 << 10)
                .max_frame_size(Some(MAX_MESSAGE))
                .max_message_size(Some(MAX_MESSAGE));
            let opened =
                client_async_with_config(request, self.connect().await?, Some(config)).await;
            Ok(opened.map_err(io::Error::other)?.0)
        })
        .await
    }

    async fn await_startup(&self) {
        let deadline = Instant::now() + STARTUP_TIMEOUT;
        while Instant::now() < deadline
            && self.connect().await.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
        {
            sleep(RETRY_INTERVAL).await;
        }
    }

    async fn fetch<T: DeserializeOwned>(
        &self,
        method: Method,
        path: &str,
        body: String,
    ) -> Result<T, ApiError> {
        serde_json::from_slice(&self.call(method, path, body).await?)
            .map_err(|cause| self.failure(format_args!("gave an invalid reply: {cause}")))
    }

    async fn call(&self, method: Method, path: &str, body: String) -> Result<Bytes, ApiError> {
        let (status, body) = self.exchange(method, path, body).await?;
        self.check(status, &body).map(|()| body)
    }

    fn check(&self, status: StatusCode, body: &[u8]) -> Result<(), ApiError> {
        if status.is_success() {
            return Ok(());
        }
        if status == StatusCode::FORBIDDEN {
            return Err(self.failure("refused JUPYTER_TOKEN"));
        }
        let reply: serde_json::Value = serde_json::from_slice(body).unwrap_or_default();
        let message = reply["message"].as_str().unwrap_or("no reason given");
        Err(self.failure(format_args!("answered {status}: {message}")))
    }

    async fn exchange(
        &self,
        method: Method,
        path: &str,
        body: String,
    ) -> Result<(StatusCode, Bytes), ApiError> {
        self.attempt(async {
            let request =
                Request::builder().method(method).uri(format!("{}/api/{path}", self.prefix));
            let mut request = request.body(Body::from(body)).map_err(io::Error::other)?;
            *request.headers_mut() = self.headers.clone();

            let stream = TokioIo::new(self.connect().await?);
            let (mut sender, connection) =
                http1::handshake(stream).await.map_err(io::Error::other)?;
            tokio::spawn(connection);
            let (head, body) =
                sender.send_request(request).await.map_err(io::Error::other)?.into_parts();
            let body = axum::body::to_bytes(Body::new(body), MAX_REPLY).await;
            Ok((head.status, body.map_err(io::Error::other)?))
        })
        .await
    }

    async fn attempt<T>(&self, work: impl Future<Output = io::Result<T>>) -> Result<T, ApiError> {
        let result = timeout(REQUEST_TIMEOUT, work).await.unwrap_or_else(|late| Err(late.into()));
        result.map_err(|cause| self.failure(format_args!("did not answer: {cause}")))
    }

    async fn connect(&self) -> io::Result<TcpStream> {
        // Report the first error, because the sandbox may have no IPv6 at all.
        let mut first_cause = None;
        for &address in &self.addresses {
            match TcpStream::connect(address).await {
                Ok(stream) => return stream.set_nodelay(true).map(|()| stream),
                Err(cause) => _ = first_cause.get_or_insert(cause),
            }
        }
        Err(first_cause.unwrap_or_else(|| ErrorKind::AddrNotAvailable.into()))
    }

    fn failure(&self, what: impl Display) -> ApiError {
        ApiError::runtime(format!("Jupyter at {} {what}", self.authority))
    }
}
