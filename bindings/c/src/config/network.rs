//! The settings for the back end, the path and the RDMA device.

use std::ffi::c_char;

use ringway::fabric::RoceVersion;
use ringway::{Backend, RdmaMode};

use super::{ringway_config, set};
use crate::arguments;
use crate::boundary::Failure;
use crate::result::ringway_result;

/// What carries the messages: one of `RINGWAY_BACKEND_...`.
pub type ringway_backend = u32;
/// Shared memory.
pub const RINGWAY_BACKEND_SHM: ringway_backend = 1;
/// RDMA.
pub const RINGWAY_BACKEND_RDMA: ringway_backend = 2;
/// TCP, with or without TLS.
pub const RINGWAY_BACKEND_TCP: ringway_backend = 3;

/// How small messages move on RDMA: one of `RINGWAY_RDMA_MODE_...`.
pub type ringway_rdma_mode = u32;
/// They are written into the peer's ring. This is the default.
pub const RINGWAY_RDMA_MODE_WRITE_RING: ringway_rdma_mode = 1;
/// They arrive in posted receive buffers, and no memory is open to remote writes.
pub const RINGWAY_RDMA_MODE_SEND_RECEIVE: ringway_rdma_mode = 2;

/// A version of RoCE: one of `RINGWAY_ROCE_...`.
pub type ringway_roce_version = u32;
/// Directly over Ethernet.
pub const RINGWAY_ROCE_V1: ringway_roce_version = 1;
/// Over UDP.
pub const RINGWAY_ROCE_V2: ringway_roce_version = 2;

/// The slowest back end to use. From the best down: shared memory, RDMA, and TCP, the default.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_config_min_backend(
    config: Option<&mut ringway_config>,
    backend: ringway_backend,
) -> ringway_result {
    set(config, |config| {
        let backend = match backend {
            RINGWAY_BACKEND_SHM => Backend::Shm,
            RINGWAY_BACKEND_RDMA => Backend::Rdma,
            RINGWAY_BACKEND_TCP => Backend::Tcp,
            _ => return Err(Failure::unknown("ringway_backend", backend)),
        };
        Ok(config.min_backend(backend))
    })
}

/// The local IP address to connect from, on RDMA and TCP, such as "192.0.2.1".
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_config_source(
    config: Option<&mut ringway_config>,
    address: *const c_char,
) -> ringway_result {
    set(config, |config| {
        // SAFETY: the header's rule for pointers.
        let address = unsafe { arguments::text(address, "address") }?;
        let source = address
            .parse()
            .map_err(|_| Failure::invalid(format_args!("{address:?} is not an IP address")))?;
        Ok(config.source(source))
    })
}

/// The traffic-class byte of outgoing packets, on RDMA and TCP.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_config_traffic_class(
    config: Option<&mut ringway_config>,
    traffic_class: u8,
) -> ringway_result {
    set(config, |config| Ok(config.traffic_class(traffic_class)))
}

/// RDMA: how small messages move.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_config_rdma_mode(
    config: Option<&mut ringway_config>,
    mode: ringway_rdma_mode,
) -> ringway_result {
    set(config, |config| {
        let mode = match mode {
            RINGWAY_RDMA_MODE_WRITE_RING => RdmaMode::WriteRing,
            RINGWAY_RDMA_MODE_SEND_RECEIVE => RdmaMode::SendReceive,
            _ => return Err(Failure::unknown("ringway_rdma_mode", mode)),
        };
        Ok(config.rdma_mode(mode))
    })
}

/// RDMA: whether the card may write memory with PCIe relaxed ordering. It is on by default.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_config_relaxed_ordering(
    config: Option<&mut ringway_config>,
    enabled: bool,
) -> ringway_result {
    set(config, |config| Ok(config.relaxed_ordering(enabled)))
}

/// RDMA in send/receive mode: the size of each posted receive, a power of two, 4 KiB by default.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_config_receive_buffer_size(
    config: Option<&mut ringway_config>,
    bytes: usize,
) -> ringway_result {
    set(config, |config| Ok(config.receive_buffer_size(bytes)))
}

/// RDMA: the device to use, such as "mlx5_0". By default it follows from the address.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_config_device(
    config: Option<&mut ringway_config>,
    name: *const c_char,
) -> ringway_result {
    set(config, |config| {
        // SAFETY: the header's rule for pointers.
        Ok(config.device(unsafe { arguments::text(name, "name") }?))
    })
}

/// RDMA: connecting fails with `RINGWAY_UNAVAILABLE` unless it uses this version of RoCE.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_config_require_roce_version(
    config: Option<&mut ringway_config>,
    version: ringway_roce_version,
) -> ringway_result {
    set(config, |config| {
        let version = match version {
            RINGWAY_ROCE_V1 => RoceVersion::V1,
            RINGWAY_ROCE_V2 => RoceVersion::V2,
            _ => return Err(Failure::unknown("ringway_roce_version", version)),
        };
        Ok(config.require_roce_version(version))
    })
}

/// RDMA: the completion vector, and so the interrupt, that wakes the connection.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_config_completion_vector(
    config: Option<&mut ringway_config>,
    vector: u32,
) -> ringway_result {
    set(config, |config| Ok(config.completion_vector(vector)))
}
