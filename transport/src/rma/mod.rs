//! One-sided access: read and write scattered pages of a peer's memory, on every back end.
//!
//! Each end turns an ordinary connection into an [`Endpoint`]. Either may then grant parts of a [`Region`],
//! and the other reads or writes them with no call by the owner's application.
//!
//! ```
//! use ringway::Connection;
//! use ringway::rma::{Access, Endpoint, Layout, Region};
//!
//! let (a, b) = Connection::pair("shm://")?;
//! let (owner, reader) = (Endpoint::new(a)?, Endpoint::new(b)?);
//!
//! let arena = Region::new(1 << 20)?;
//! arena.lock(9 * 4096..10 * 4096)?.fill(7);
//! let grant = owner.grant("kv", &arena, 0..arena.len(), Access::Read)?;
//!
//! let kv = reader.remote("kv")?;
//! let mine = Region::new(64 << 10)?;
//! let (there, here) = (Layout::pages(4096, &[9, 2, 200]), Layout::pages(4096, &[0, 1, 2]));
//! reader.read(&kv, &there, &mine, &here)?.wait()?;
//! reader.notify(b"request 7")?;
//! assert_eq!(mine.lock(0..4096)?[..], [7; 4096]);
//!
//! assert_eq!(owner.recv_notice()?.unwrap(), b"request 7");
//! grant.revoke()?;
//! arena.lock(..)?.fill(0);
//! # Ok::<(), ringway::Error>(())
//! ```
//!
//! # The rules
//!
//! 1. Neither application has to make a call for its peer's transfer, grant or revocation, and unread notices
//!    hold up none of them.
//! 2. A transfer holds its local bytes until it has completed or can no longer touch them, even if it is
//!    dropped or a wait for it times out. [`Region::lock`] refuses bytes that anything else holds.
//! 3. Granted bytes stay held until the peer has acknowledged the revocation, or can no longer reach them.
//! 4. A notice arrives once, in order, and after every transfer that was started before it has taken effect.
//! 5. Ranges and rights are checked before anything moves, so a mistake fails that call alone.
//!
//! Transfers that are in flight together take effect in any order.
//!
//! # Trust
//!
//! On RDMA, and for a region of [`Region::new`] on shared memory, **a grant trusts the peer with the whole
//! region**, at that grant's rights, for as long as the region and the connection live. The peer's library
//! keeps to the granted bytes, and nothing else makes it. Everywhere else the owner checks each request, as it
//! does on shared memory with [`Config::untrusted`](crate::Config::untrusted).

mod direct;
mod endpoint;
mod engine;
mod grant;
mod guard;
mod owner;
mod pollable;
mod region;
pub(crate) mod shared;
mod stream;
mod thread;
mod transfer;
mod watchers;

pub use endpoint::Endpoint;
pub use engine::Remote;
pub use grant::Grant;
pub use guard::{Guard, SharedGuard};
pub use region::{Access, Region};
#[cfg(feature = "tokio")]
pub(crate) use stream::Halves;
#[cfg(feature = "tokio")]
pub(crate) use thread::Stall;
pub use transfer::Transfer;

pub use crate::sys::region::Layout;
