//! The client's side of the proxy. `http1`, `http2` and `forward` each present a request to the
//! loop in `proxy/` as a [`Downstream`](crate::proxy::Downstream).

mod conn_limit;
mod connection;
mod forward;
mod http1;
mod http2;
mod listener;
mod shutdown;
mod tls;

pub use self::conn_limit::{Busy, ConnectionLimit, ConnectionSlot, set_socket_options};
pub(crate) use self::forward::forward;
pub use self::forward::{Body, Forward};
pub(crate) use self::listener::{max_in_flight_per_sandbox, serve};
pub use self::shutdown::Shutdown;
pub use self::tls::{Tls, TlsError};
