//! The gateway over real sockets on loopback. The tests play both the client and the sandbox.

#![allow(clippy::unwrap_used)]

mod access;
mod connections;
mod endpoints;
mod headers;
mod lab;
mod policy;
mod refusals;
mod routing;
mod streams;
mod wire;
