//! The bytes of a received message that does not borrow the ring.

use super::recycled::RecycledBytes;
use crate::backend::{Fetched, PeerBuf};
use crate::pool::{Buf, Pool};

/// The longest copy that needs no allocation. Two cache lines cover most small messages.
const INLINE_LEN: usize = 128;

const _: () = assert!(align_of::<u128>() == 16);

/// The header that was sent beside a large payload.
pub(crate) type HeaderBytes = RecycledBytes;

/// Measured: if this grows beyond `Inline`, it is moved by calls to `memcpy`, and an owned receive takes half
/// as long again.
pub(crate) enum Body {
    /// A short copy out of the ring: its length and its bytes.
    Inline(usize, [u128; INLINE_LEN / 16]),
    /// A longer copy out of the ring.
    Heap(RecycledBytes),
    /// In a buffer of our pool.
    Owned(HeaderBytes, Buf),
    /// In the pool of a shared-memory peer.
    Peer(HeaderBytes, PeerBuf),
}

impl Body {
    /// Makes a message of `len` bytes, all of which `fill` writes.
    #[inline(always)]
    pub(super) fn filled(len: usize, fill: impl FnOnce(&mut [u8])) -> Self {
        if len > INLINE_LEN {
            return Self::Heap(RecycledBytes::filled(len, fill));
        }
        let mut words = [0; INLINE_LEN / 16];
        fill(&mut bytemuck::cast_slice_mut(&mut words)[..len]);
        Self::Inline(len, words)
    }

    pub(super) fn new(header: HeaderBytes, fetched: Fetched) -> Self {
        match fetched {
            Fetched::Owned { buf, .. } => Self::Owned(header, buf),
            Fetched::Peer(peer_buf) => Self::Peer(header, peer_buf),
        }
    }

    #[inline]
    pub(crate) fn payload(&self) -> &[u8] {
        match self {
            Self::Inline(len, words) => &bytemuck::cast_slice(words)[..*len],
            Self::Heap(bytes) => bytes.bytes(),
            Self::Owned(_, buf) => buf,
            Self::Peer(_, peer_buf) => peer_buf.bytes(),
        }
    }

    pub(crate) fn header(&self) -> &[u8] {
        match self {
            Self::Inline(..) | Self::Heap(_) => &[],
            Self::Owned(header, _) | Self::Peer(header, _) => header.bytes(),
        }
    }

    /// Returns the same message with its payload copied into `buf`, which must have the same length.
    pub(super) fn copy_into(self, mut buf: Buf) -> Self {
        buf.copy_from_slice(self.payload());
        match self {
            Self::Inline(..) | Self::Heap(_) => Self::Owned(HeaderBytes::default(), buf),
            Self::Owned(header, _) | Self::Peer(header, _) => Self::Owned(header, buf),
        }
    }

    /// Allocates a buffer for `copy_into`, if the application holds so many of the peer's buffers that
    /// keeping this one too would starve the sender.
    pub(super) fn alloc_if_over_hold_limit(&self, pool: &Pool) -> Option<Buf> {
        let Self::Peer(_, peer_buf) = self else { return None };
        if !peer_buf.is_over_hold_limit() {
            return None;
        }
        // If there is no memory at all, a stalled sender is better than a lost message.
        pool.alloc_for_recv(peer_buf.bytes().len()).ok()
    }
}
