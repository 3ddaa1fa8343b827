//! The real binary, driven over loopback. The tests that change user or namespace need root.

#![allow(clippy::unwrap_used, reason = "a panic is how a test's helper fails")]

mod background;
mod changes;
mod download;
mod foreground;
mod harness;
mod hold;
mod identity;
mod init;
mod launch;
mod listing;
mod routes;
mod session;
mod terminal;
mod tunnel;
mod upload;
