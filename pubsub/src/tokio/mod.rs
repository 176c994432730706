//! The publisher and the subscriber for tokio. They work with the blocking ones, and take the same settings.
//!
//! ```
//! use ringway_pubsub::Delivery;
//! use ringway_pubsub::tokio::{Publisher, Subscriber};
//!
//! # tokio::runtime::Runtime::new().unwrap().block_on(async {
//! let mut publisher = Publisher::bind("shm://").await?;
//! let mut subscriber = Subscriber::connect(publisher.local_addr(), "", Delivery::Lossless).await?;
//! publisher.publish("greetings", b"hello").await?;
//! assert_eq!(&subscriber.recv().await?.unwrap()[..], b"hello");
//! publisher.close().await
//! # }).unwrap();
//! ```

mod publisher;
mod subscriber;

use ringway::{Error, ErrorKind, Result};

pub use self::publisher::Publisher;
pub use self::subscriber::Subscriber;

/// Runs a call that blocks on one of the runtime's threads for such calls.
async fn unblock<T: Send + 'static>(
    call: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(call)
        .await
        .unwrap_or_else(|error| Err(Error::new(ErrorKind::Other, error)))
}
