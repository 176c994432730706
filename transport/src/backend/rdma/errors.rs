//! The errors for failed verbs and failed completions.

use std::fmt::Display;
use std::io;

use ringway_verbs_sys as ffi;

use crate::error::{Error, ErrorKind};
use crate::sys::verbs::completion::WorkCompletion;

pub(crate) fn device_removed() -> Error {
    Error::new(ErrorKind::DeviceRemoved, "the RDMA device was removed")
}

pub(super) fn peer_lost(how: impl Display) -> Error {
    Error::new(ErrorKind::PeerLost, format_args!("the peer is lost: {how}"))
}

/// The error of a verb that fails on a device that worked before.
#[cold]
pub(crate) fn verb_failed(action: &str, cause: io::Error) -> Error {
    match cause.raw_os_error() {
        Some(libc::EIO | libc::ENODEV) => device_removed(),
        // The kernel takes commands on an rdma_cm channel only under the credentials that opened it.
        Some(libc::EACCES) => {
            let advice = "the process has changed its user or groups since it made this RDMA handle, \
                and the kernel does not let the handle go on; call setuid first, and then bind or connect";
            Error::os(action, cause).with_advice(ErrorKind::PermissionDenied, advice)
        }
        _ => Error::os(action, cause),
    }
}

/// The error of a failed verb that ends an open connection. Its kind is never `ResourceLimit`, which
/// would tell a receiver to try again.
#[cold]
pub(super) fn fatal_verb_error(action: &str, cause: io::Error) -> Error {
    match verb_failed(action, cause) {
        error if error.kind() == ErrorKind::ResourceLimit => {
            error.with_advice(ErrorKind::Other, "the connection has ended")
        }
        error => error,
    }
}

/// Whether the peer's device has refused the request. A key that is no longer valid gives the first
/// status for an RDMA read or write, and one of the others for a send.
pub(super) fn is_remote_error(completion: &WorkCompletion) -> bool {
    matches!(
        completion.status(),
        ffi::IBV_WC_REM_ACCESS_ERR | ffi::IBV_WC_REM_OP_ERR | ffi::IBV_WC_REM_INV_REQ_ERR
    )
}

#[cold]
pub(super) fn completion_error(completion: &WorkCompletion) -> Error {
    let status = completion.status_text();
    match completion.status() {
        ffi::IBV_WC_RETRY_EXC_ERR => {
            peer_lost(format_args!("its host or the link to it is dead ({status})"))
        }
        ffi::IBV_WC_WR_FLUSH_ERR => peer_lost(format_args!("the queue pair has failed ({status})")),
        ffi::IBV_WC_REM_ACCESS_ERR => {
            Error::protocol(format_args!("a key or an address that is not valid ({status})"))
        }
        // Intel's cards call a fault of one queue pair fatal. A removal is reported by rdma_cm.
        ffi::IBV_WC_LOC_PROT_ERR | ffi::IBV_WC_GENERAL_ERR | ffi::IBV_WC_FATAL_ERR => {
            Error::new(ErrorKind::Other, format_args!("the device reports: {status}"))
        }
        _ => Error::protocol(format_args!(
            "or expected something that the device refuses ({status})"
        )),
    }
}
