//! The threads that carry traffic. Each has a runtime to itself, so a connection and its upstream
//! stay on one thread, and no request pays for work stealing.

use std::{io, num::NonZero, thread};

use tokio::runtime::{Builder, Handle};

use crate::node::memory;

/// One for each core. They last as long as the process.
pub(crate) fn start() -> io::Result<Vec<Handle>> {
    let one = |number| {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let handle = runtime.handle().clone();
        thread::Builder::new()
            .name(format!("traffic-{number}"))
            .spawn(move || runtime.block_on(memory::give_back()))?;
        Ok(handle)
    };
    (0..thread::available_parallelism().map_or(1, NonZero::get)).map(one).collect()
}
