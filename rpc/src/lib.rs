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
//! Every call ends exactly once, with its own reply or with an [`Error`]. None is ever sent twice.

#![forbid(unsafe_code)]

mod client;
mod clock;
mod error;
#[cfg(fuzzing)]
#[doc(hidden)]
pub mod fuzzing;
mod incoming;
mod method;
mod nesting;
mod outgoing;
mod send;
mod server;
mod shortage;
mod sink;
#[cfg(feature = "tokio")]
pub mod tokio;
mod wire;

pub use client::{Backoff, CallBatch, CallId, Client, ClientOptions};
pub use error::{Error, ErrorKind, Result};
pub use incoming::{Payload, PayloadRef};
pub use method::Method;
pub use outgoing::{Body, InPlace, Request, Response};
pub use ringway;
pub use server::{Answer, Call, CallRef, Responder, Router, Server, ServerOptions};
