//! Looking at a client before answering it.

use std::ffi::{CString, c_char, c_void};
use std::mem::MaybeUninit;

use ringway::Request;

use crate::arguments::{self, new_handle, output, required, take};
use crate::boundary::{self, call, get};
use crate::bytes::{c_string, ringway_bytes};
use crate::config::ringway_config;
use crate::connection::ringway_connection;
use crate::info::{certificate_at, write_credentials};
use crate::result::ringway_result;

/// A client that waits for its answer. No call on it waits.
#[derive(Debug)]
pub struct ringway_request {
    request: Request,
    peer_addr: CString,
}

impl ringway_request {
    pub(crate) fn new_handle(request: Request) -> *mut Self {
        new_handle(Self { peer_addr: c_string(request.peer_addr()), request })
    }
}

/// The bytes that the client set with `ringway_config_user_data`.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_request_user_data(request: Option<&ringway_request>) -> ringway_bytes {
    get(|| Ok(required(request, "request")?.request.user_data().into()))
}

/// The client's address.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_request_peer_addr(request: Option<&ringway_request>) -> *const c_char {
    get(|| Ok(required(request, "request")?.peer_addr.as_ptr()))
}

/// As `ringway_info_peer_credentials`.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_request_peer_credentials(
    request: Option<&ringway_request>,
    uid: Option<&mut MaybeUninit<u32>>,
    gid: Option<&mut MaybeUninit<u32>>,
    pid: Option<&mut MaybeUninit<u32>>,
) -> ringway_result {
    call(|| {
        let credentials =
            required(request, "request").map(|request| request.request.peer_credentials());
        write_credentials(credentials, uid, gid, pid)
    })
}

/// As `ringway_info_peer_certificate`.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_request_peer_certificate(
    request: Option<&ringway_request>,
    index: usize,
) -> ringway_bytes {
    get(|| Ok(certificate_at(required(request, "request")?.request.peer_certificates(), index)))
}

/// Accepts the client, which finds `reply` in `ringway_info_peer_data`. `config` may be NULL for the
/// listener's settings. It uses up the request, even if the client has gone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_request_accept(
    request: Option<&mut Option<Box<ringway_request>>>,
    config: Option<&ringway_config>,
    reply: *const c_void,
    len: usize,
    connection: Option<&mut MaybeUninit<*mut ringway_connection>>,
) -> ringway_result {
    call(|| {
        let connection = output(connection, "connection")?;
        // SAFETY: the header's rule for pointers. The copy is for a reply that the request has lent.
        let reply = unsafe { arguments::bytes(reply, len, "reply") }?.to_vec();
        let mut request = take(request, "request")?.request;
        if let Some(config) = config {
            request = request.config(&config.0);
        }
        *connection = ringway_connection::new_handle(request.accept_with(&reply)?);
        Ok(())
    })
}

/// Rejects the client, which finds `reason` in `ringway_last_error_rejection`. It uses up the request.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_request_reject(
    request: Option<&mut Option<Box<ringway_request>>>,
    reason: *const c_void,
    len: usize,
) -> ringway_result {
    call(|| {
        // SAFETY: the header's rule for pointers. The copy is for a reason that the request has lent.
        let reason = unsafe { arguments::bytes(reason, len, "reason") }?.to_vec();
        Ok(take(request, "request")?.request.reject(&reason)?)
    })
}

/// Refuses the client, with no reason.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_request_free(request: Option<Box<ringway_request>>) {
    boundary::free(request);
}
