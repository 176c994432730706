//! The memory that one end registers for as long as it lives: its rings, or its receive buffers.

use std::sync::Arc;

use super::proto::Sizes;
use crate::backend::MAX_ABORT_REASON;
use crate::config::Config;
use crate::error::Result;
use crate::pool::{DomainRef, Pool, retry_on_locked_memory_shortage, retry_on_memory_shortage};
use crate::sys::linux::mapping::Mapping;
use crate::sys::linux::pages::{OwnedPages, Pages, PeerPages};
use crate::sys::verbs::device::DeviceContext;
use crate::sys::verbs::memory::{Access, MemoryRegion, ProtectionDomain, WriteOrder};
use crate::sys::verbs::work_queues::{AbortBuffers, BounceBuffer, QueueMemory};

/// Joins the protection domain of `pool` on `device`, as [`DomainRef::join`] does.
///
/// Relaxed ordering is safe since the reader looks only at bytes that a completion has announced, and the
/// peer writes no byte again before it has credit for it.
pub(super) fn join_domain(
    pool: &Pool,
    device: &DeviceContext,
    config: &Config,
) -> Result<(DomainRef, Arc<ProtectionDomain>)> {
    let order = if config.relaxed_ordering { WriteOrder::Relaxed } else { WriteOrder::Strict };
    DomainRef::join(pool, device, order)
}

/// Maps and registers the receive memory, and the send ring with the bounce buffer and the abort buffers behind it. Returns
/// those, and the right to write the send ring.
pub(super) fn register_memory(
    domain: &Arc<ProtectionDomain>,
    sizes: Sizes,
) -> Result<(QueueMemory, OwnedPages)> {
    let map = |len| retry_on_memory_shortage(|| Mapping::private(Pages::ring_mapping_len(len)));
    let register =
        |pages| retry_on_locked_memory_shortage(|| MemoryRegion::new(domain, pages, Access::Local));

    let recv_pages = PeerPages::new(map(sizes.recv_memory_len())?);
    let recv_mr = if sizes.recv_ring_len > 0 {
        retry_on_locked_memory_shortage(|| MemoryRegion::for_peer_writes(domain, &recv_pages))?
    } else {
        register(recv_pages.pages())?
    };

    let send_len = send_memory_len(sizes);
    let send_pages = OwnedPages::new(map(send_len)?);
    let send_mr = register(send_pages.pages())?;
    let (send_ring, rest) =
        send_pages.into_part(Pages::ring_range(send_len)).split_at(sizes.send_ring_len);
    let (bounce_buffer, abort_buffers) = rest.split_at(sizes.bounce_buffer_len);

    let memory = QueueMemory {
        send_ring: send_ring.pages().clone(),
        bounce_buffer: BounceBuffer::new(bounce_buffer),
        abort_buffers: AbortBuffers::new(abort_buffers),
        send_mr,
        recv_memory: recv_pages.part(Pages::ring_range(sizes.recv_memory_len())),
        recv_buffer_len: sizes.recv_buffer_len,
        recv_mr,
    };
    Ok((memory, send_ring))
}

/// The abort buffers fit in the page that a ring's mapping leaves partly unused, so they lock no more memory.
fn send_memory_len(sizes: Sizes) -> usize {
    sizes.send_ring_len + sizes.bounce_buffer_len + 2 * MAX_ABORT_REASON
}

/// How many bytes `register_memory` locks.
pub(super) fn locked_bytes(sizes: Sizes) -> usize {
    let locked = |len| Pages::ring_mapping_len(len).next_multiple_of(rustix::param::page_size());
    locked(send_memory_len(sizes)) + locked(sizes.recv_memory_len())
}
