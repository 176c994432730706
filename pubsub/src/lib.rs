//! Publish and subscribe over [Ringway](ringway): RDMA, shared memory and TCP.
//!
//! ```
//! use ringway_pubsub::{Delivery, Publisher, Subscriber};
//!
//! let mut publisher = Publisher::bind("shm://")?;
//! let mut subscriber = Subscriber::connect(publisher.local_addr(), "frames/", Delivery::Latest)?;
//!
//! publisher.publish("frames/left", b"old")?;
//! publisher.publish("frames/left", b"new")?;
//! publisher.publish("status", b"not subscribed to")?;
//! publisher.close()?;
//!
//! let sample = subscriber.recv()?.unwrap();
//! assert_eq!((sample.topic(), &sample[..], sample.missed()), ("frames/left", &b"new"[..], 1));
//! assert!(subscriber.recv()?.is_none());
//! # Ok::<(), ringway_pubsub::Error>(())
//! ```
//!
//! 1. Each subscriber chooses its [`Delivery`]. Only a lossless one can slow the publisher. For the others,
//!    what is dropped is the oldest, and [`Sample::missed`] counts it.
//! 2. When `connect` returns, the subscriber gets the [history](PublisherOptions::history) and then everything
//!    that is published afterwards, with no gap and nothing twice.
//! 3. Joining, the history and the last sample to a slow subscriber need no further call by the publisher.
//!
//! The subscribers of one publisher must trust each other. Any of them may ask for any topic, and on shared
//! memory and RDMA each can read all of the publisher's [pool](Publisher::pool).
//!
//! The `tokio` feature adds the async types in the module `tokio`. They work with the blocking ones.

#![forbid(unsafe_code)]

mod deadline;
mod delivery;
#[cfg(fuzzing)]
#[doc(hidden)]
pub mod fuzzing;
mod handshake;
mod publisher;
mod queue;
mod record;
mod sample;
mod subscriber;
mod text;
#[cfg(feature = "tokio")]
pub mod tokio;

pub use delivery::Delivery;
pub use publisher::{Monitor, Publisher, PublisherOptions, SubscriberStatus};
pub use ringway::{self, Error, ErrorKind, Result, TryRecv};
pub use sample::Sample;
pub use subscriber::{Subscriber, SubscriberOptions};
pub use text::{MAX_TOPIC, check_topic};

/// The longest sample, which is the default of `Config::max_message_size`.
const MAX_SAMPLE: usize = 1 << 30;

fn invalid_input(text: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidInput, text)
}
