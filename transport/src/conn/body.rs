//! The bytes of a message that has left the ring.

use smallvec::SmallVec;

use crate::backend::{Fetched, PeerBuf};
use crate::pool::{Buf, Pool};

/// Bytes aligned to 16, the first `16 * N` of them without an allocation.
pub(crate) struct Aligned<const N: usize> {
    words: SmallVec<[u128; N]>,
    len: usize,
}

const _: () = assert!(align_of::<u128>() == 16);

impl<const N: usize> Aligned<N> {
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

pub(crate) type HeaderBytes = Aligned<4>;

pub(crate) enum Body {
    /// Copied out of the ring. Two cache lines cover most small messages.
    Copied(Aligned<8>),
    Landed(HeaderBytes, Buf),
    Lent(HeaderBytes, PeerBuf),
}

impl Body {
    #[inline]
    pub(crate) fn copy_of(bytes: &[u8]) -> Self {
        Self::Copied(Aligned::filled(bytes.len(), |to| to.copy_from_slice(bytes)))
    }

    pub(super) fn new(header: HeaderBytes, fetched: Fetched) -> Self {
        match fetched {
            Fetched::Owned { buf, .. } => Self::Landed(header, buf),
            Fetched::Peer(lease) => Self::Lent(header, lease),
        }
    }

    #[inline]
    pub(crate) fn payload(&self) -> &[u8] {
        match self {
            Self::Copied(bytes) => bytes.bytes(),
            Self::Landed(_, buf) => buf,
            Self::Lent(_, lease) => lease.bytes(),
        }
    }

    pub(crate) fn header(&self) -> &[u8] {
        match self {
            Self::Copied(_) => &[],
            Self::Landed(header, _) | Self::Lent(header, _) => header.bytes(),
        }
    }

    /// The same message, copied into `buf`, which has its length.
    pub(super) fn moved_to(self, mut buf: Buf) -> Self {
        buf.copy_from_slice(self.payload());
        match self {
            Self::Copied(_) => Self::Landed(Aligned::filled(0, |_| {}), buf),
            Self::Landed(header, _) | Self::Lent(header, _) => Self::Landed(header, buf),
        }
    }

    /// A buffer to copy into, if keeping this as it is would starve the sender.
    pub(super) fn refuge(&self, pool: &Pool) -> Option<Buf> {
        let Self::Lent(_, lease) = self else { return None };
        // With no memory at all, a stalled sender is better than a lost message.
        lease.is_over_hold_limit().then(|| pool.alloc_for_recv(lease.bytes().len()).ok())?
    }
}
