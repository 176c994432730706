//! The objects of libibverbs and librdmacm, as owned types. A child keeps its parents alive, with one
//! exception: a protection domain does not keep its device's context open. See [`memory`].
//!
//! Invariant: memory that a posted work request names stays mapped until the request has completed or
//! its queue pair is destroyed, and no `&mut [u8]` covers memory that the device may write.
//! [`work_queues`] keeps that for a connection's fixed memory, [`read_buffers`] for the buffers of large
//! messages, and [`chains`] for the regions of one-sided transfers.

pub(crate) mod chains;
pub(crate) mod channel;
pub(crate) mod cm;
pub(crate) mod completion;
pub(crate) mod cq;
pub(crate) mod device;
mod handle;
pub(crate) mod memory;
pub(crate) mod qp;
pub(crate) mod read_buffers;
pub(crate) mod removal;
#[cfg(test)]
mod tests;
pub(crate) mod work_queues;
