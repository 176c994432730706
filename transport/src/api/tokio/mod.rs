//! Async twins of the blocking types, for the tokio runtime. They need the `tokio` feature.
//!
//! The calls have the same names and the same contract, and each says what cancelling it does. They
//! need a runtime with I/O enabled, and those with a timeout need its timers too. A task that is
//! flooded yields to the others, as with tokio's own sockets.
//!
//! The halves are a `Stream` and a `Sink`. A whole connection is neither, so that its `split` is never
//! mistaken for that of `futures`.
//!
//! Copying, growing a pool inside a send or a receive, and registering memory with a device run on the
//! calling thread. Take very large buffers with [`alloc`].
//!
//! A half that has to wait first spins, as [`Wait`](crate::Wait) says, and lets other tasks run about
//! every microsecond meanwhile. On TCP it never spins.
//!
//! ```
//! use ringway::tokio::{Connection, Listener};
//!
//! # let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
//! # runtime.block_on(async {
//! let listener = Listener::bind("shm://").await?;
//! let address = listener.local_addr();
//! tokio::spawn(async move {
//!     let (mut tx, mut rx) = listener.accept().await?.into_split();
//!     while let Some(message) = rx.recv_ref().await? {
//!         tx.send(&message).await?;
//!     }
//!     tx.close().await
//! });
//!
//! let mut conn = Connection::connect(address).await?;
//! conn.send(b"hello").await?;
//! assert_eq!(&conn.recv().await?.unwrap()[..], b"hello");
//! conn.close().await
//! # }).unwrap();
//! ```

// In this order: `connection` uses the macros of these two.
#[macro_use]
mod receiver;
#[macro_use]
mod sender;

mod batch;
mod connection;
mod gate;
mod listener;
mod outbound;
mod stream;

use std::time::Duration;

pub use batch::Batch;
pub use connection::Connection;
pub use listener::{Listener, Request};
pub use receiver::{ReceiveHalf, Receiver};
pub use sender::{SendHalf, Sender};
pub use stream::ByteStream;
use tokio::task::JoinError;

use crate::error::{Error, ErrorKind, Result};
use crate::pool::{Buf, Pool};

/// Growing a pool by this much takes about a millisecond, which is too long for a task's turn.
const SLOW_TO_MAP: usize = 4 << 20;
/// The longest that a blocking thread outlives a cancelled wait for memory. It is over the time after
/// which a pool gives up on buffers that a peer keeps.
const MEMORY_WAIT: Duration = Duration::from_secs(2);

/// [`Pool::alloc`] for tasks: it waits for buffers in flight, and maps large ones, off the runtime.
/// Cancel safe.
///
/// # Errors
/// As for `Pool::alloc`.
pub async fn alloc(pool: &Pool, len: usize) -> Result<Buf> {
    if let Some(buf) = (len < SLOW_TO_MAP).then(|| pool.try_alloc(len).ok()).flatten() {
        return Ok(buf);
    }
    loop {
        let pool = pool.clone();
        let waited = tokio::task::spawn_blocking(move || wait_for_memory(&pool, len)).await;
        if let Some(buf) = waited.outcome()? {
            return Ok(buf);
        }
    }
}

/// Blocks for a bounded time. `None` means that it is worth asking again.
fn wait_for_memory(pool: &Pool, len: usize) -> Result<Option<Buf>> {
    match pool.alloc_timeout(len, MEMORY_WAIT) {
        Err(error) if error.kind() == ErrorKind::TimedOut => Ok(None),
        found => found.map(Some),
    }
}

async fn within<T>(timeout: Duration, call: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(timeout, call).await.unwrap_or(Err(Error::TIMED_OUT))
}

/// What a blocking thread gave back.
trait Blocked<T> {
    fn outcome(self) -> Result<T>;
}

impl<T> Blocked<T> for Result<Result<T>, JoinError> {
    fn outcome(self) -> Result<T> {
        self.unwrap_or_else(|cause| Err(Error::new(ErrorKind::Other, cause)))
    }
}
