//! Async counterparts of the blocking types, for the tokio runtime. They need the `tokio` feature.
//!
//! The calls have the same names and the same contract, and each says what cancelling it does. They
//! need a runtime with I/O enabled, and those with a timeout need its timers too. A task that is
//! flooded with messages yields to other tasks, as with tokio's own sockets.
//!
//! The halves are a `Stream` and a `Sink`. A whole connection is neither, so that its `split` is never
//! mistaken for that of `futures`.
//!
//! The `async` calls grow a pool and register large chunks on the runtime's blocking threads, and copy
//! a long message in steps. The `try_` calls, `poll_send` and a `Sink` do all that in place, though a
//! `try_` receive first finds such a message `Empty` once, as if it were still arriving. Allocate
//! buffers with [`alloc`], and reclaim shared ones with [`reclaim`].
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

// These two must come first, since `connection` uses their macros.
#[macro_use]
mod receiver;
#[macro_use]
mod sender;

mod batch;
mod connect;
mod connection;
mod inbound;
mod listener;
mod memory;
mod outbound;
mod registered;
mod retry_timer;
pub mod rma;
mod runtime;
mod runtime_poller;
mod sink;
mod stream;
mod task_waiter;
mod writer;

pub use batch::Batch;
pub use connection::Connection;
pub use listener::{Listener, Request};
pub use memory::{alloc, reclaim};
pub use receiver::{ReceiveHalf, Receiver};
pub use sender::{SendHalf, Sender};
pub use stream::ByteStream;
pub use writer::MessageWriter;
