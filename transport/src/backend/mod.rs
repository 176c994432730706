//! The three back ends, behind one narrow interface.
//!
//! `conn` writes and reads frames through cursors (`Writer` and `Reader`). A back end only moves
//! the *windows* of those cursors, transmits what is flushed, and wakes sleepers. Each back end has
//! a [`SendBackend`] for the sending half, a [`RecvBackend`] for the receiving half, and a
//! [`Driver`] that any thread may call. CONTRIBUTING.md says how to add a back end.

mod coalesce;
mod common;
mod dispatch;
mod in_flight;
mod info;
mod one_sided;
mod params;
mod parts;
mod properties;
pub(crate) mod rdma;
pub(crate) mod shm;
pub(crate) mod tcp;
mod traits;

pub(crate) use coalesce::{ExitProgress, Transmit};
pub(crate) use common::{CommonState, MAX_ABORT_REASON, cut_abort_reason};
pub(crate) use dispatch::{AnyRecvBackend, AnySendBackend};
pub(crate) use in_flight::weight;
pub use info::{Credentials, Info, RdmaInfo};
pub(crate) use one_sided::OneSidedPort;
pub(crate) use parts::ConnParts;
pub(crate) use properties::Properties;
pub(crate) use rdma::RdmaPort;
pub(crate) use shm::{PeerBuf, ShmPort};
pub(crate) use tcp::{TcpPort, end_bursts};
pub(crate) use traits::{
    Driver, Fetched, Parking, RecvBackend, Refill, Registrar, SendBackend, Sleeper,
};
