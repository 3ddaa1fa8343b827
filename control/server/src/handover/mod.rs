//! How one process passes a node to the next. `tenure` has the side that gives.
//!
//! The new process asks, and the old one answers:
//!
//! | Request | The old process |
//! |---|---|
//! | `Begin` | Stops accepting, shuts its gate, and sends its listeners and the state directory's lock |
//! | `ReleaseEdge` | Stops reading the sockets of DNS and the proxy, and sends them |
//! | `Drain` | Gives up the node for good. Until this, it takes the node back if the new one fails |
//! | `Open` | Forgets the sandboxes that have no connection to it, and lists the others |
//! | `Changed` | Closes what the sandbox's new terms no longer allow |
//! | `Ready` | Tells whoever asked for the upgrade that it is done |
//!
//! The two are different releases, so a message may only gain optional fields.

mod channel;
mod predecessors;
mod protocol;
mod root_socket;

pub(crate) use channel::{Channel, kill};
pub(crate) use predecessors::Predecessors;
pub use predecessors::{Inheritance, Takeover};
pub(crate) use protocol::{Begun, Open, Request, SOCKET, Terms};
pub use root_socket::RootSocket;
