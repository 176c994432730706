//! What a back end hands to `conn` after the handshake.

use std::sync::Arc;

use super::common::CommonState;
use super::dispatch::{AnyRecvBackend, AnySendBackend};
use super::info::Info;
use super::traits::Driver;
use crate::sys::linux::pages::{RecvRing, SendRing};

/// One end of a connection whose handshake has just finished.
pub(crate) struct ConnParts {
    pub(crate) common: Arc<CommonState>,
    pub(crate) info: Info,
    pub(crate) driver: Arc<dyn Driver>,
    pub(crate) send_backend: AnySendBackend,
    /// Where outgoing frames are built.
    pub(crate) send_ring: SendRing,
    pub(crate) recv_backend: AnyRecvBackend,
    /// Where incoming frames are read.
    pub(crate) recv_ring: RecvRing,
    /// Whether the peer can write `recv_ring` at any time.
    pub(crate) is_recv_ring_peer_writable: bool,
}
