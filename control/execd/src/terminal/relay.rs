//! The frames between a client and its program.
//!
//! Each direction moves only as fast as its reader, and neither waits for the other.

use std::time::Duration;

use futures_util::stream::{SplitSink, SplitStream};
use futures_util::{SinkExt, StreamExt};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use serde::Deserialize;
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::net::unix::pipe::Sender;
use tokio::time::{sleep, timeout};
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use tokio_tungstenite::tungstenite::protocol::{CloseFrame, Role, WebSocketConfig};
use tokio_tungstenite::tungstenite::{self, Message};

use super::pty::{Pty, Size};
use crate::process::{Child, Pipe};

const STDOUT: u8 = 1;
const STDERR: u8 = 2;
const MAX_MESSAGE: usize = 4 << 20;
/// While a program leaves its input unread, only a failed write shows that the client has gone.
const PING_INTERVAL: Duration = Duration::from_secs(10);
/// How long a client has to answer the close. Leaving its input unread would reset the connection
/// and lose the last output.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(30);
/// The protocol's limit on the reason for a close.
const MAX_REASON: usize = 123;

type Socket = WebSocketStream<TcpStream>;

pub(super) struct Attached {
    pub(super) child: Child,
    pub(super) ends: Ends,
}

pub(super) enum Ends {
    Terminal(Pty),
    Pipes { stdin: Sender, stdout: Pipe, stderr: Pipe },
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum Control {
    Resize(Size),
    Eof,
    Signal { signal: String },
}

impl Attached {
    pub(super) async fn relay(self, socket: TcpStream, early: Vec<u8>) {
        let config = WebSocketConfig::default()
            .read_buffer_size(8 << 10)
            .max_frame_size(Some(MAX_MESSAGE))
            .max_message_size(Some(MAX_MESSAGE));
        let socket = Socket::from_partially_read(socket, early, Role::Server, Some(config)).await;
        let (mut sink, mut stream) = socket.split();

        let (code, mut reason) = match self.attend(&mut sink, &mut stream).await {
            Ok(()) => (CloseCode::Normal, String::new()),
            Err(reason) => (CloseCode::Policy, reason),
        };
        reason.truncate(reason.floor_char_boundary(MAX_REASON));
        let farewell = async {
            let _ =
                sink.send(Message::Close(Some(CloseFrame { code, reason: reason.into() }))).await;
            while let Some(Ok(_)) = stream.next().await {}
        };
        let _ = timeout(CLOSE_TIMEOUT, farewell).await;
    }

    /// Returns when the program or the client has gone, or with what the client did wrong.
    async fn attend(
        self,
        sink: &mut SplitSink<Socket, Message>,
        stream: &mut SplitStream<Socket>,
    ) -> Result<(), String> {
        let Self { mut child, ends } = self;
        let pty;
        let (input, mut output) = match ends {
            Ends::Terminal(opened) => {
                pty = opened;
                (Input::Terminal(&pty), Output::Terminal(&pty))
            }
            Ends::Pipes { stdin, stdout, stderr } => (
                Input::Pipe { stdin: Some(stdin), group: child.pid() },
                Output::Pipes { stdout, stderr },
            ),
        };
        let ended = tokio::select! {
            ended = input.receive(stream) => ended,
            _ = output.send(&mut child, sink) => Ok(()),
        };
        if let Output::Pipes { stdout, stderr } = output {
            tokio::spawn(async { tokio::join!(stdout.discard(), stderr.discard()) });
        }
        ended
    }
}

enum Input<'a> {
    Terminal(&'a Pty),
    Pipe { stdin: Option<Sender>, group: Pid },
}

impl Input<'_> {
    async fn receive(mut self, stream: &mut SplitStream<Socket>) -> Result<(), String> {
        while let Some(message) = stream.next().await {
            match message.map_err(|cause| cause.to_string())? {
                Message::Binary(bytes) => self.write(&bytes).await,
                Message::Text(text) => {
                    let control = serde_json::from_str(&text);
                    self.apply_control(
                        control.map_err(|cause| format!("invalid message: {cause}"))?,
                    )
                    .await?;
                }
                Message::Close(_) => break,
                _ => {}
            }
        }
        Ok(())
    }

    /// Input that the program no longer takes is dropped: its output may still be on the way.
    async fn write(&mut self, bytes: &[u8]) {
        match self {
            Self::Terminal(pty) => _ = pty.write_all(bytes).await,
            Self::Pipe { stdin: Some(stdin), .. } => _ = stdin.write_all(bytes).await,
            Self::Pipe { stdin: None, .. } => {}
        }
    }

    async fn apply_control(&mut self, control: Control) -> Result<(), String> {
        match (control, self) {
            (Control::Resize(size), Self::Terminal(pty)) => _ = pty.resize(size),
            (Control::Resize(_), Self::Pipe { .. }) => {}
            (Control::Eof, Self::Terminal(pty)) => _ = pty.write_eof().await,
            (Control::Eof, Self::Pipe { stdin, .. }) => *stdin = None,
            (Control::Signal { signal }, input) => {
                let signal: Signal =
                    signal.parse().map_err(|_| format!("unknown signal {signal:?}"))?;
                match input {
                    Self::Terminal(pty) => pty.signal(signal),
                    Self::Pipe { group, .. } => _ = killpg(*group, signal),
                }
            }
        }
        Ok(())
    }
}

enum Output<'a> {
    Terminal(&'a Pty),
    Pipes { stdout: Pipe, stderr: Pipe },
}

impl Output<'_> {
    async fn send(
        &mut self,
        child: &mut Child,
        sink: &mut SplitSink<Socket, Message>,
    ) -> tungstenite::Result<()> {
        let exit = loop {
            let message = tokio::select! {
                exit = child.wait() => break exit,
                Some((channel, chunk)) = self.read() => data(channel, &chunk),
                () = sleep(PING_INTERVAL) => Message::Ping(Default::default()),
            };
            sink.send(message).await?;
        };
        let rest = match self {
            Self::Terminal(pty) => [pty.take_buffered(), Vec::new()],
            Self::Pipes { stdout, stderr } => [stdout.take_buffered(), stderr.take_buffered()],
        };
        for (channel, chunk) in [STDOUT, STDERR].into_iter().zip(rest) {
            if !chunk.is_empty() {
                sink.send(data(channel, &chunk)).await?;
            }
        }
        sink.send(Message::text(format!(r#"{{"type":"exit","code":{}}}"#, exit.code()))).await
    }

    async fn read(&mut self) -> Option<(u8, Vec<u8>)> {
        match self {
            Self::Terminal(pty) => Some((STDOUT, pty.read().await?)),
            Self::Pipes { stdout, stderr } => tokio::select! {
                Some(chunk) = stdout.read() => Some((STDOUT, chunk)),
                Some(chunk) = stderr.read() => Some((STDERR, chunk)),
                else => None,
            },
        }
    }
}

fn data(channel: u8, chunk: &[u8]) -> Message {
    Message::binary([&[channel], chunk].concat())
}
