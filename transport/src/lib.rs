//! Zero-copy message passing over RDMA, shared memory and TCP, behind one safe API.
//!
//! ```
//! use ringway::Connection;
//!
//! // Between processes: `Listener::bind(address)?.accept()` and `Connection::connect(address)`.
//! let (mut a, mut b) = Connection::pair("shm://")?;
//!
//! a.send(b"hello")?; // one copy
//! let mut slot = a.reserve(5)?; // no copy: built in the ring
//! slot.copy_from_slice(b"world");
//! slot.send()?;
//! let mut buf = a.pool().alloc(1 << 20)?; // no copy: large messages go by reference
//! buf.fill(7);
//! a.send_buf(buf)?;
//! a.finish()?;
//!
//! let mut lengths = Vec::new();
//! while let Some(message) = b.recv_ref()? {
//!     lengths.push(message.len());
//! }
//! assert_eq!(lengths, [5, 5, 1 << 20]);
//! # Ok::<(), ringway::Error>(())
//! ```
//!
//! Messages arrive whole, once and in order, or the connection ends with an [`Error`]. A slow reader
//! slows its own sender, and nothing is dropped. Only `auto://` chooses a back end, and it says why.
//!
//! # Trust
//!
//! Whatever a peer writes, the library neither panics nor reads out of bounds. But a message that
//! is received zero-copy lies in memory that the peer can write, and **reading it there assumes
//! that the peer does not change it**. For any other peer, set [`Config::untrusted`]. A peer can
//! also read its connection's [`Pool`].
//!
//! # Where to look
//!
//! | For | See |
//! |---|---|
//! | Connecting | [`Address`], [`Listener`], [`Connection`], [`Config`], [`Connecting`] |
//! | Who may connect, and who has | [`Config::secret`], [`Credentials`], the module `tls` |
//! | Ending a blocked call | [`Interrupter`] |
//! | Many small messages | [`Batch`], [`Connection::drain`] |
//! | Building in place | [`Slot`], [`MessageWriter`] |
//! | Large messages, and one for many peers | [`Pool`], [`Buf`], [`SharedBuf`], [`Connection::land_in`] |
//! | Reading and writing pages of a peer's memory | [`rma`] |
//! | Many connections | [`Poller`], [`reactor`], or [`Pollable`] for a loop of your own |
//! | `Read` and `Write` | [`ByteStream`] |
//! | What was chosen, and what happened | [`Info`], [`Stats`], [`monitor`], [`ping()`], [`fabric`] |
//!
//! Sending, receiving, accepting and allocating each have a `try_` form that never waits, and a
//! `_timeout` form.
//!
//! # Features
//!
//! - `tokio`: the module `ringway::tokio`, with async counterparts of the blocking types.
//! - `tls`: the module `ringway::tls`, for `tls://` addresses.
//! - `bytes`: `Bytes::from(message)`, with no copy.

#![deny(unsafe_code)]

mod address;
mod api;
mod backend;
mod background;
mod completions;
mod config;
mod conn;
mod error;
pub mod fabric;
#[cfg(fuzzing)]
#[doc(hidden)]
pub mod fuzzing;
#[cfg(doctest)]
mod misuse;
pub mod monitor;
mod ping;
mod poll;
mod pool;
pub mod reactor;
pub mod rma;
mod setup;
mod stats;
#[allow(unsafe_code)]
mod sys;
mod timeout;
#[cfg(feature = "tls")]
pub mod tls;
#[cfg(feature = "tokio")]
pub mod tokio;
mod wire;

pub use address::{Address, Backend};
pub use api::{
    Batch, Connecting, Connection, Interrupter, Listener, Message, MessageRef, MessageWriter,
    Preview, ReceiveHalf, Receiver, Request, SendHalf, Sender, Slot,
};
pub use api::{ByteReader, ByteStream, ByteWriter, ForkGuard};
pub use backend::{Credentials, Info, RdmaInfo};
pub use background::prepare_exit;
pub use config::{Config, Wait};
pub use conn::{Interest, Ticket, TryRecv};
pub use error::{Error, ErrorKind, Result, Returned};
pub use ping::{ping, ping_with};
pub use poll::{Key, Pollable, Poller, Ready, Waker, WatchedFd};
pub use pool::{Buf, Pool, SharedBuf};
pub use setup::PingReply;
pub use stats::{PoolStats, Stats};
pub use wire::descriptor::MAX_HEADER;
pub use wire::handshake::{MAX_REPLY_DATA, MAX_REQUEST_DATA, MAX_USER_DATA, RdmaMode};
pub use wire::health::Health;
pub use wire::offer::PassedOver;
