//! RDMA verbs over one reliable connection.
//!
//! Frames are built in a registered send ring, and each flush posts one work request: an RDMA write to the
//! same offsets of the peer's ring, or in send/receive mode a send into one of its receive buffers. The
//! request's immediate returns credits. The receiver reads only what completions have announced, and
//! fetches large payloads by RDMA read.
//!
//! | File | Its job |
//! |---|---|
//! | `proto/` | The protocol: windows, credits and reads. It decides what to post, and how a credit is returned |
//! | `send_side`, `recv_side` | Post what the protocol returns, and pass completions to it |
//! | `driver` | Polls and arms the completion queue, and wakes the halves |
//! | `send`, `recv` | The `SendBackend` and the `RecvBackend` |
//! | `port` | Posts the RDMA reads and writes of one-sided access |
//! | `abort` | Gets an abort's reason to the peer before the teardown |
//! | `cm_events` | Reads the rdma_cm channel that all connections share |
//! | `monitor` | The background thread's part: acting on those events, probes and teardown |
//! | `endpoint`, `path`, `queue_pair`, `resources` | Choose the device, and make the verbs objects |
//! | `limits`, `memory` | Fit an offer to the device; map and register the rings |
//!
//! `RdmaDriver::poll` has `LockedCq::reap` poll the completion queue. `RecvSide::handle_completions` then
//! handles the failed completions, and passes the others to the protocol's `CompletionHandler`.

mod abort;
mod cm_events;
mod driver;
pub(crate) mod endpoint;
mod errors;
mod limits;
mod memory;
mod monitor;
pub(crate) mod path;
mod payload_buffers;
mod port;
mod proto;
mod queue_pair;
mod recv;
mod recv_side;
mod resources;
mod send;
mod send_side;

pub(crate) use errors::{device_removed, verb_failed};
pub(crate) use port::RdmaPort;
pub(crate) use send::RdmaSend;
