//! The bytes of a received message that does not borrow the ring.

use smallvec::SmallVec;

use crate::backend::{Fetched, PeerBuf};
use crate::pool::{Buf, Pool};

/// Bytes that are aligned to 16. Up to `16 * N` of them need no allocation.
pub(crate) struct AlignedBytes<const N: usize> {
    words: SmallVec<[u128; N]>,
    len: usize,
}

const _: () = assert!(align_of::<u128>() == 16);

impl<const N: usize> AlignedBytes<N> {
    #[inline]
    pub(super) fn empty() -> Self {
        Self::filled(0, |_| {})
    }

    /// Makes `len` bytes, which `fill` writes.
    #[inline]
    pub(crate) fn filled(len: usize, fill: impl FnOnce(&mut [u8])) -> Self {
        let count = len.div_ceil(16);
        let mut words = if count <= N {
            SmallVec::from_buf_and_len([0; N], count)
        } else {
            SmallVec::from_vec(vec![0; count])
        };
        fill(&mut bytemuck::cast_slice_mut(&mut words)[..len]);
        Self { words, len }
    }

    #[inline]
    pub(crate) fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.words)[..self.len]
    }
}

/// The header that was sent beside a large payload.
pub(crate) type HeaderBytes = AlignedBytes<4>;

pub(crate) enum Body {
    /// Copied out of the ring. Two cache lines cover most small messages.
    Copied(AlignedBytes<8>),
    /// In a buffer of our pool.
    Owned(HeaderBytes, Buf),
    /// In the pool of a shared-memory peer.
    Peer(HeaderBytes, PeerBuf),
}

impl Body {
    #[inline]
    pub(crate) fn copy_of(bytes: &[u8]) -> Self {
        Self::Copied(AlignedBytes::filled(bytes.len(), |to| to.copy_from_slice(bytes)))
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
            Self::Copied(bytes) => bytes.bytes(),
            Self::Owned(_, buf) => buf,
            Self::Peer(_, peer_buf) => peer_buf.bytes(),
        }
    }

    pub(crate) fn header(&self) -> &[u8] {
        match self {
            Self::Copied(_) => &[],
            Self::Owned(header, _) | Self::Peer(header, _) => header.bytes(),
        }
    }

    /// Returns the same message with its payload copied into `buf`, which must have the same length.
    pub(super) fn copy_into(self, mut buf: Buf) -> Self {
        buf.copy_from_slice(self.payload());
        match self {
            Self::Copied(_) => Self::Owned(HeaderBytes::empty(), buf),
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
