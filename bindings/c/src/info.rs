//! What the two ends of a connection agreed on.

use std::ffi::{CString, c_char};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::Arc;

use ringway::{Backend, Credentials, Info};

use crate::arguments::{self, output, required};
use crate::boundary::{Failure, Result, call, get};
use crate::bytes::{c_string, ringway_bytes};
use crate::config::network::{
    RINGWAY_BACKEND_RDMA, RINGWAY_BACKEND_SHM, RINGWAY_BACKEND_TCP, ringway_backend,
};
use crate::result::ringway_result;

/// What the two ends agreed on. It is borrowed from a connection or an endpoint, and never changes,
/// so any thread may read it while that handle lives.
#[derive(Debug)]
pub struct ringway_info {
    pub(crate) info: Info,
    local_addr: CString,
    peer_addr: CString,
    rdma_device: Option<CString>,
    passed_over: Vec<CString>,
}

impl ringway_info {
    /// It lies apart from its handle, since C reads it during calls that borrow that handle.
    pub(crate) fn new(info: &Info) -> Arc<Self> {
        Arc::new(Self {
            info: info.clone(),
            local_addr: c_string(&info.local_addr),
            peer_addr: c_string(&info.peer_addr),
            rdma_device: info.rdma.as_ref().map(|rdma| c_string(&rdma.device)),
            passed_over: info.passed_over.iter().map(c_string).collect(),
        })
    }
}

/// What carries the messages.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_info_backend(info: Option<&ringway_info>) -> ringway_backend {
    get(|| match required(info, "info")?.info.backend {
        Backend::Shm => Ok(RINGWAY_BACKEND_SHM),
        Backend::Rdma => Ok(RINGWAY_BACKEND_RDMA),
        Backend::Tcp => Ok(RINGWAY_BACKEND_TCP),
        other => Err(Failure::unavailable(format_args!("{other} has no number in C"))),
    })
}

/// This end's address. On shared memory both ends have the listener's.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_info_local_addr(info: Option<&ringway_info>) -> *const c_char {
    get(|| Ok(required(info, "info")?.local_addr.as_ptr()))
}

/// The other end's address, which proves no identity.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_info_peer_addr(info: Option<&ringway_info>) -> *const c_char {
    get(|| Ok(required(info, "info")?.peer_addr.as_ptr()))
}

/// The client's user data, or the listener's reply.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_info_peer_data(info: Option<&ringway_info>) -> ringway_bytes {
    get(|| Ok(required(info, "info")?.info.peer_data[..].into()))
}

/// The bytes in each direction's ring.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_info_ring_size(info: Option<&ringway_info>) -> usize {
    get(|| Ok(required(info, "info")?.info.ring_size))
}

/// The longest message that travels in the ring.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_info_max_ring_message_size(info: Option<&ringway_info>) -> usize {
    get(|| Ok(required(info, "info")?.info.max_ring_message_size))
}

/// The longest message.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_info_max_message_size(info: Option<&ringway_info>) -> usize {
    get(|| Ok(required(info, "info")?.info.max_message_size))
}

/// The most bytes of pool buffers that may be in flight at once.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_info_max_in_flight(info: Option<&ringway_info>) -> usize {
    get(|| Ok(required(info, "info")?.info.max_in_flight))
}

/// The name of the RDMA device, or NULL on another back end.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_info_rdma_device(info: Option<&ringway_info>) -> *const c_char {
    get(|| {
        Ok(required(info, "info")?.rdma_device.as_ref().map_or(ptr::null(), |name| name.as_ptr()))
    })
}

/// With `auto://`, a better back end that was not used, and why. They count from 0, best first, and
/// after the last this gives NULL.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_info_passed_over(
    info: Option<&ringway_info>,
    index: usize,
) -> *const c_char {
    get(|| {
        Ok(required(info, "info")?.passed_over.get(index).map_or(ptr::null(), |text| text.as_ptr()))
    })
}

/// The peer's value for a feature. It gives `RINGWAY_UNAVAILABLE` unless both ends offered it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_info_peer_feature(
    info: Option<&ringway_info>,
    name: *const c_char,
    value: Option<&mut MaybeUninit<ringway_bytes>>,
) -> ringway_result {
    call(|| {
        let value = output(value, "value")?;
        // SAFETY: the header's rule for pointers.
        let name = unsafe { arguments::text(name, "name") }?;
        let Some(found) = required(info, "info")?.info.peer_feature(name) else {
            return Err(Failure::unavailable(format_args!(
                "not both ends offer the feature {name:?}"
            )));
        };
        *value = found.into();
        Ok(())
    })
}

/// Who the peer is on shared memory, and `RINGWAY_UNAVAILABLE` elsewhere. Any output may be NULL.
/// The user and the group are `UINT32_MAX` after a failure, and the process is 0 if it is not known.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_info_peer_credentials(
    info: Option<&ringway_info>,
    uid: Option<&mut MaybeUninit<u32>>,
    gid: Option<&mut MaybeUninit<u32>>,
    pid: Option<&mut MaybeUninit<u32>>,
) -> ringway_result {
    call(|| {
        let credentials = required(info, "info").map(|info| info.info.peer_credentials);
        write_credentials(credentials, uid, gid, pid)
    })
}

pub(crate) fn write_credentials(
    credentials: Result<Option<Credentials>>,
    uid: Option<&mut MaybeUninit<u32>>,
    gid: Option<&mut MaybeUninit<u32>>,
    pid: Option<&mut MaybeUninit<u32>>,
) -> Result {
    let credentials = credentials.and_then(|credentials| {
        credentials.ok_or_else(|| Failure::unavailable("only a shared-memory peer has credentials"))
    });
    let values = match &credentials {
        Ok(peer) => [peer.uid, peer.gid, peer.pid.unwrap_or(0)],
        // Not zeros, which a caller that ignores the result would take for root.
        Err(_) => [u32::MAX, u32::MAX, 0],
    };
    for (output, value) in [uid, gid, pid].into_iter().zip(values) {
        if let Some(output) = output {
            output.write(value);
        }
    }
    credentials.map(drop)
}

/// A certificate of the chain that the peer proved over TLS, in DER. Its own has the index 0, and
/// after the last this gives no bytes.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_info_peer_certificate(
    info: Option<&ringway_info>,
    index: usize,
) -> ringway_bytes {
    get(|| Ok(certificate_at(&required(info, "info")?.info.peer_certificates, index)))
}

pub(crate) fn certificate_at(chain: &[Vec<u8>], index: usize) -> ringway_bytes {
    chain.get(index).map(|certificate| certificate[..].into()).unwrap_or_default()
}
