//! Views of a [`Mapping`](super::mapping::Mapping). Each keeps the mapping alive, and its type says
//! who may touch the bytes.
//!
//! | View | `Clone` | Access | Used for |
//! |---|---|---|---|
//! | [`Pages`] | yes | none: an address and a length | memory regions, work requests, socket writes |
//! | [`OwnedPages`] | no | `&[u8]` and `&mut [u8]` | pool blocks |
//! | [`ClaimablePages`] | no | none: it hands out disjoint `OwnedPages` | pool chunks |
//! | [`PeerPages`] | yes | `&[u8]` and copies | memory that only a peer or a device writes |
//! | [`SendRing`] | no | as `OwnedPages`, and stores of frame headers | outgoing frames |
//! | [`RecvRing`] | no | as `PeerPages`, and loads of frame headers | incoming frames |
//! | [`RecvRingKey`] | no | `&[u8]`; with its `RecvRing`, `&mut [u8]` | TCP's receive buffer |
//! | [`SharedWords`] | yes | atomics and futexes | shared memory's control page |
//!
//! # What is guaranteed
//!
//! Whatever offsets safe code passes, no access leaves its view, no atomic is misaligned, nothing
//! writes a read-only mapping, and no other reference covers the addresses of a `&mut [u8]`. This holds
//! because the first view of a mapping consumes it, and a view that gives access is made only by
//! consuming another or by a checked claim.
//!
//! # What is trusted
//!
//! - A peer or a device leaves the bytes of a `PeerPages` or `RecvRing` alone while they are borrowed.
//!   The ring's cursors and the release of descriptors tell it when it may write. The bytes of an
//!   untrusted peer are never borrowed: they are read with `copy_out`. When both ends of a connection
//!   are in one process, each has its own mapping of the file, and is a peer to the other.
//! - Where the kernel cannot seal a file against writes, a peer leaves our own shared mappings alone. An
//!   untrusted peer gets no connection there.
//! - On RDMA the receive memory is such a view. The protocol core, and not a type, keeps the reader away
//!   from the bytes of a posted receive and from ring bytes that the peer has credit for. The buffer of an
//!   RDMA read is an `OwnedPages`, which `sys::verbs::read_buffers` holds until the completion.
//! - The kernel or a device may *read* a `Pages` at any time: a concurrent write changes only which
//!   bytes are sent.
//! - A forked child still shares its parent's shared mappings, and is a peer too. Owners call
//!   `unshare_after_fork` before the child writes.

mod claimable;
mod owned;
mod peer;
mod range;
mod ring;
mod words;

pub(crate) use claimable::ClaimablePages;
pub(crate) use owned::OwnedPages;
pub(crate) use peer::{PeerPages, WeakPeerPages};
pub(crate) use range::{CACHE_LINE, Pages, WRITE_AHEAD};
pub(crate) use ring::{RecvRing, RecvRingKey, SendRing};
pub(crate) use words::SharedWords;
