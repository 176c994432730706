//! What an end offers and does on one device: its queue depths, read depths and acknowledgement timeout.

use std::time::Duration;

use ringway_ring::CreditLimits;
use ringway_verbs_sys as ffi;

use super::proto::{ReadLimits, Sizes};
use crate::config::Config;
use crate::error::{Error, ErrorContext, ErrorKind, Result};
use crate::sys::verbs::cm::{CmId, CmIdOption, RETRIES, ReadDepths};
use crate::sys::verbs::device::{DeviceContext, INTEL_VENDOR, SOFT_ROCE_VENDOR};
use crate::wire::handshake::Params;

/// The most reads in flight that an end offers in each direction. It is all that a ConnectX allows, and a
/// device sets memory aside for each.
const MAX_READ_DEPTH: i32 = 16;
/// The smallest MTU.
const ONE_PACKET: usize = 256;

/// What one end offers, cut to its device's limits.
#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub(super) params: Params,
    pub(super) reads: ReadDepths,
    vendor: u32,
}

impl Limits {
    pub(super) fn new(device: &DeviceContext, offer: Params) -> Result<Self> {
        let limits = device.attributes()?;
        let params = fit_queues(offer, &limits).ok_or_else(|| {
            let text = format!(
                "the queues of {} are too short: max_qp_wr is {} and max_cqe {}",
                device.name(),
                limits.max_qp_wr,
                limits.max_cqe
            );
            Error::new(ErrorKind::ResourceLimit, text)
        })?;
        let depth = |limit: i32| limit.clamp(0, MAX_READ_DEPTH) as u8;
        let reads = ReadDepths {
            incoming: depth(limits.max_qp_rd_atom),
            outgoing: depth(limits.max_qp_init_rd_atom),
        };
        if !reads.allow_reads() {
            let text = format!("{} has no RDMA reads, which large messages need", device.name());
            return Err(Error::new(ErrorKind::Unavailable, text));
        }
        Ok(Self { params, reads, vendor: limits.vendor_id })
    }

    /// The limits of this end's reads, once the peer of `id` has stated its read depths.
    pub(super) fn agree_on_reads(&self, id: &CmId) -> ReadLimits {
        let peer = id.peer_reads().expect("recorded with the peer's handshake");
        ReadLimits {
            depth: self.reads.outgoing.min(peer.outgoing),
            max_last_len: max_last_read_len(self.vendor),
        }
    }
}

/// Asks the device to give up on a silent peer well within `Config::liveness`.
pub(super) fn set_ack_timeout(id: &CmId, config: &Config) -> Result<()> {
    match id.set(CmIdOption::AckTimeout(ack_timeout(config.liveness))) {
        // Linux before 5.1 lacks the option, and takes the timeout from the path.
        Err(cause) if cause.raw_os_error() == Some(libc::ENOSYS) => Ok(()),
        result => result.cannot("set the ack timeout"),
    }
}

/// Whether `set_ack_timeout` has had no effect on `id`, since its device or the kernel ignores it.
pub(super) fn keeps_own_ack_timeout(id: &CmId, liveness: Duration) -> bool {
    let limits = id.device().and_then(|(device, _)| device.attributes().ok());
    let set_again = id.set(CmIdOption::AckTimeout(ack_timeout(liveness)));
    limits.is_some_and(|limits| limits.vendor_id == INTEL_VENDOR)
        || set_again.is_err_and(|cause| cause.raw_os_error() == Some(libc::ENOSYS))
}

/// `offer` with as many receives as the device's queues can hold, or `None` if that is too few.
fn fit_queues(offer: Params, limits: &ffi::ibv_device_attr) -> Option<Params> {
    let counts = (CreditLimits::MIN_RECEIVES as u16..=offer.receives).rev();
    counts.map(|receives| Params { receives, ..offer }).find(|&params| {
        let sizes = Sizes::new(params);
        sizes.send_depth as i32 <= limits.max_qp_wr
            && sizes.max_completions() as i32 <= limits.max_cqe
    })
}

/// The exponent of the longest acknowledgement timeout whose retries all fit in a quarter of the liveness
/// time. It is only a quarter since a device may wait several times as long as it is asked to. The
/// timeout is kept between 0.13 and 4 s.
fn ack_timeout(liveness: Duration) -> u8 {
    let timeout = liveness / 4 / u32::from(RETRIES + 1);
    (timeout.as_nanos() / 4096).ilog2().clamp(15, 20) as u8
}

/// The most bytes that the last read of a payload may have on this vendor's device.
///
/// When a late acknowledgement interrupts the answer to a read, Soft-RoCE fails the queue pair, yet
/// reports that read as a success (`check_ack` in Linux 6.12's `rxe_comp.c`). A read of one packet
/// cannot be interrupted, and is flushed if the read before it was. So its success proves that the whole
/// payload has arrived.
pub(super) fn max_last_read_len(vendor: u32) -> usize {
    if vendor == SOFT_ROCE_VENDOR { ONE_PACKET } else { usize::MAX }
}
