//! Remote procedure calls over [Ringway](ringway): RDMA, shared memory and TCP.
//!
//! ```
//! use ringway_rpc::{Client, Error, ErrorKind, Method, Router, Server};
//!
//! const DIVIDE: Method<(i64, i64), i64> = Method::new(1);
//!
//! let router = Router::new().typed(DIVIDE, |(a, b)| {
//!     a.checked_div(b).ok_or_else(|| Error::application(22, "cannot divide"))
//! });
//! let server = Server::bind("shm://", router)?;
//!
//! let mut client = Client::connect(server.local_addr())?;
//! assert_eq!(client.invoke(DIVIDE, &(42, 6))?, 7);
//! assert_eq!(client.invoke(DIVIDE, &(1, 0)).unwrap_err().kind(), ErrorKind::Application);
//! server.shutdown()?;
//! # Ok::<(), Error>(())
//! ```
//!
//! [`Client`] blocks and pipelines, and [`Server`] runs handlers to completion on pinned threads. The
//! `tokio` feature adds an async pair in the module `tokio`. Either client works with either server.
//!
//! [`service!`] declares a whole service, and gives a typed client and a trait to implement. A call can also
//! have a stream in each direction; see [`Client::open`].
//!
//! Every call ends exactly once, with its own reply or with an [`Error`]. None is ever sent twice.

#![forbid(unsafe_code)]

mod client;
mod clock;
mod codec;
mod error;
mod feature;
#[cfg(fuzzing)]
#[doc(hidden)]
pub mod fuzzing;
mod incoming;
mod metadata;
mod method;
mod outgoing;
mod send;
mod server;
mod service;
mod shedding;
mod shortage;
mod sink;
mod stream;
mod time_slice;
#[cfg(feature = "tokio")]
pub mod tokio;
mod trace;
mod wire;

pub use client::{Backoff, CallBatch, CallId, Client, ClientOptions, ClientStream, Wakeup};
#[cfg(feature = "prost")]
pub use codec::Protobuf;
pub use codec::{Codec, Postcard};
pub use error::{Error, ErrorKind, Result};
pub use incoming::{Payload, PayloadRef};
pub use metadata::Metadata;
pub use method::Method;
pub use outgoing::{Body, InPlace, Request, Response};
pub use ringway;
pub use server::{
    Answer, Call, CallRef, Monitor, Peer, Responder, Router, Server, ServerOptions, ServerStats,
};
#[doc(hidden)]
pub use service::macro_support as __macro_support;
pub use service::{Argument, Context, Reply, Service};
pub use stream::{StreamReceiver, StreamSender};

/// Locks a mutex whose data no panic can leave half changed.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
