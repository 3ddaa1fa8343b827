//! The threads that carry traffic. Each has a runtime to itself, so a connection and its upstream
//! stay on one thread, and no request pays for work stealing.

use std::{io, num::NonZero, thread, time::Duration};

use tokio::{
    runtime::{Builder, Handle},
    time::sleep,
};

const LONGEST_PAUSE: Duration = Duration::from_secs(16);

/// One for each core. They last as long as the process.
pub(crate) fn start() -> io::Result<Vec<Handle>> {
    let one = |number| {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let handle = runtime.handle().clone();
        thread::Builder::new()
            .name(format!("traffic-{number}"))
            .spawn(move || runtime.block_on(give_back_memory()))?;
        Ok(handle)
    };
    (0..thread::available_parallelism().map_or(1, NonZero::get)).map(one).collect()
}

/// mimalloc returns freed memory only in the course of later allocations, which an idle server does
/// not make. The first pauses are short, since a start frees the most.
pub(crate) async fn give_back_memory() {
    let mut pause = Duration::from_millis(250);
    loop {
        sleep(pause).await;
        mimalloc::collect(true);
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}
