//! Zero-copy message passing over RDMA, shared memory and TCP, behind one safe API.

mod address;
mod api;
mod config;
mod conn;
mod error;
pub mod fabric;
mod link;
mod os;
mod patience;
mod pool;
mod service;
mod stats;
mod wire;

pub use address::{Address, Backend};
#[cfg(feature = "tokio")]
pub use api::tokio;
pub use api::{
    Batch, Connecting, Connection, Listener, Message, MessageRef, MessageWriter, Pollable, Preview,
    ReceiveHalf, Receiver, Request, SendHalf, Sender, Slot,
};
pub use api::{ByteReader, ByteStream, ByteWriter, Key, Poller, Ready, Waker, reactor};
pub use config::{Config, Wait};
pub use conn::{Interest, Ticket, TryRecv};
pub use error::{Error, ErrorKind, Refused, Result};
pub use link::{Info, RdmaInfo};
pub use pool::{Buf, Pool, SharedBuf};
pub use stats::{PoolStats, Stats};
pub use wire::descriptor::MAX_HEADER;
pub use wire::handshake::{MAX_REPLY_DATA, MAX_REQUEST_DATA, RdmaMode};
