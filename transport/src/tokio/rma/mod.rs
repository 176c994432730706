//! One-sided access for tasks. Regions, layouts and the rules are those of [`ringway::rma`](crate::rma).
//!
//! The endpoint's thread does the waiting and all of a long copy but its start, and wakes the tasks. The `async`
//! calls register a large region on the runtime's blocking threads. [`Region::new`](crate::rma::Region::new)
//! takes time in proportion to its size too, so make a large region before the runtime is busy, or on such a
//! thread.
//!
//! ```
//! use ringway::rma::{Access, Layout, Region};
//! use ringway::tokio::{Connection, rma::Endpoint};
//!
//! # let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
//! # runtime.block_on(async {
//! let (a, b) = Connection::pair("tcp://127.0.0.1:0").await?;
//! let (owner, writer) = (Endpoint::new(a)?, Endpoint::new(b)?);
//! let (inbox, source) = (Region::new(4096)?, Region::new(4096)?);
//! let grant = owner.grant("inbox", &inbox, 0..5, Access::ReadWrite).await?;
//!
//! source.write_at(0, b"hello")?;
//! let remote = writer.remote("inbox").await?;
//! writer.write(&remote, remote.layout(), &source, &Layout::from(0..5)).await?.wait().await?;
//!
//! grant.revoke().await?;
//! assert_eq!(&inbox.lock(0..5)?[..], b"hello");
//! # Ok::<(), ringway::Error>(())
//! # }).unwrap();
//! ```

mod endpoint;
mod handles;
mod wait;

pub use endpoint::Endpoint;
pub use handles::{Grant, Transfer};
