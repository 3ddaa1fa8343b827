//! Reading a stream without holding a buffer while it is silent.

use std::future::poll_fn;
use std::io;
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::task::{Poll, ready};

use tokio::io::{AsyncRead, ReadBuf};

/// A pipe's default capacity, so one read empties it.
pub(crate) const SIZE: usize = 64 << 10;

/// Returns `None` at the end. Cancel safe.
pub(crate) async fn read(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Option<Vec<u8>>> {
    poll_fn(|cx| {
        // On the stack, so that a brief read leaves no hole in the heap.
        let mut space = [MaybeUninit::uninit(); SIZE];
        let mut chunk = ReadBuf::uninit(&mut space);
        ready!(Pin::new(&mut *from).poll_read(cx, &mut chunk))?;
        let chunk = chunk.filled();
        Poll::Ready(Ok((!chunk.is_empty()).then(|| chunk.to_vec())))
    })
    .await
}
