//! The types through which `conn` calls whichever back end a connection has.

use ringway_ring::Writer;

use super::coalesce::Transmit;
use super::one_sided::OneSidedPort;
use super::traits::{RecvBackend, SendBackend};
use super::{rdma, shm, tcp};
use crate::address::Backend;
use crate::error::Result;
use crate::sys::linux::pages::SendRing;

/// The sending half of any back end. It is an enum, so that the calls on the hot path can be
/// inlined. With a tag of its own, telling the variants apart takes one comparison.
#[repr(u8)]
pub(crate) enum AnySendBackend {
    Shm(shm::ShmSend),
    Tcp(tcp::TcpSend),
    Rdma(rdma::RdmaSend),
}

impl AnySendBackend {
    #[inline]
    pub(crate) fn get(&mut self) -> &mut dyn SendBackend {
        match self {
            Self::Shm(send_backend) => send_backend,
            Self::Tcp(send_backend) => send_backend,
            Self::Rdma(send_backend) => send_backend,
        }
    }

    pub(crate) fn get_ref(&self) -> &dyn SendBackend {
        match self {
            Self::Shm(send_backend) => send_backend,
            Self::Tcp(send_backend) => send_backend,
            Self::Rdma(send_backend) => send_backend,
        }
    }

    pub(crate) fn one_sided_port(&self) -> Result<OneSidedPort> {
        Ok(match self {
            Self::Shm(send_backend) => OneSidedPort::Shm(send_backend.port()),
            Self::Tcp(send_backend) => OneSidedPort::Tcp(send_backend.port()),
            Self::Rdma(send_backend) => OneSidedPort::Rdma(send_backend.port()?),
        })
    }

    /// `Properties::has_shared_rings` for the hot path. Each arm is a constant, so no table is read.
    #[inline(always)]
    pub(crate) fn has_shared_rings(&self) -> bool {
        match self {
            Self::Shm(_) => Backend::Shm.properties().has_shared_rings,
            Self::Tcp(_) => Backend::Tcp.properties().has_shared_rings,
            Self::Rdma(_) => Backend::Rdma.properties().has_shared_rings,
        }
    }

    /// Whether the peer's receiver is known to have stopped. Only shared memory has a flag that is
    /// cheap enough to read here.
    #[inline]
    pub(crate) fn has_peer_stopped(&self) -> bool {
        matches!(self, Self::Shm(send_backend) if send_backend.has_peer_stopped())
    }

    /// A hint that a frame of `size` bytes comes next.
    #[inline(always)]
    pub(crate) fn prefetch_frame(&self, writer: &Writer, ring: &SendRing, size: usize) {
        if let Self::Shm(send_backend) = self {
            send_backend.prefetch_frame(writer, ring, size);
        }
    }

    /// [`SendBackend::flush`] with no virtual call.
    #[inline(always)]
    pub(crate) fn flush(
        &mut self,
        writer: &mut Writer,
        ring: &mut SendRing,
        when: Transmit,
    ) -> Result<()> {
        match self {
            Self::Shm(send_backend) => send_backend.flush(writer, ring, when),
            Self::Tcp(send_backend) => send_backend.flush(writer, ring, when),
            Self::Rdma(send_backend) => send_backend.flush(writer, ring, when),
        }
    }
}

/// The receiving half of any back end.
pub(crate) type AnyRecvBackend = Box<dyn RecvBackend + Send + Sync>;
