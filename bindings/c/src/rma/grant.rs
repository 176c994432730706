//! Grants, as their owner and as the peer sees them.

use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::ptr;

use ringway::rma::{Access, Grant, Remote};

use super::endpoint::ringway_endpoint;
use super::layout::ringway_layout;
use super::region::ringway_region;
use crate::arguments::{self, new_handle, output, required};
use crate::boundary::{self, Failure, call, get};
use crate::result::ringway_result;
use crate::timeout::{Timeout, ringway_duration};

/// What a grant lets the peer do: one of `RINGWAY_ACCESS_...`.
pub type ringway_access = u32;
/// It may read.
pub const RINGWAY_ACCESS_READ: ringway_access = 1;
/// It may read and write.
pub const RINGWAY_ACCESS_READ_WRITE: ringway_access = 2;

/// Bytes that the peer may use until they are revoked.
#[derive(Debug)]
pub struct ringway_grant(Grant);

/// Bytes that the peer has granted.
#[derive(Debug)]
pub struct ringway_remote {
    pub(crate) remote: Remote,
    layout: ringway_layout,
}

/// Lets the peer use the bytes at `layout` in `region`, which it finds under `name`, and never waits.
/// On RDMA and shared memory this trusts the peer with the whole region.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_endpoint_grant(
    endpoint: Option<&ringway_endpoint>,
    name: *const c_char,
    region: Option<&ringway_region>,
    layout: Option<&ringway_layout>,
    access: ringway_access,
    grant: Option<&mut MaybeUninit<*mut ringway_grant>>,
) -> ringway_result {
    call(|| {
        let grant = output(grant, "grant")?;
        let endpoint = &required(endpoint, "endpoint")?.endpoint;
        // SAFETY: the header's rule for pointers.
        let name = unsafe { arguments::text(name, "name") }?;
        let region = &required(region, "region")?.0;
        let layout = &required(layout, "layout")?.0;
        let access = match access {
            RINGWAY_ACCESS_READ => Access::Read,
            RINGWAY_ACCESS_READ_WRITE => Access::ReadWrite,
            _ => return Err(Failure::unknown("ringway_access", access)),
        };
        *grant = new_handle(ringway_grant(endpoint.grant(name, region, layout, access)?));
        Ok(())
    })
}

/// Revokes the grant, and waits until its bytes are no longer held. After a timeout the revocation
/// goes on, and this may be called again.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_grant_revoke(
    grant: Option<&ringway_grant>,
    timeout: ringway_duration,
) -> ringway_result {
    call(|| {
        let grant = &required(grant, "grant")?.0;
        match Timeout::new(timeout)? {
            Timeout::Zero => grant.try_revoke()?.then_some(()).ok_or(Failure::WouldBlock),
            Timeout::After(time) => Ok(grant.revoke_timeout(time)?),
            Timeout::Never => Ok(grant.revoke()?),
        }
    })
}

/// Begins the revocation, and never waits. The bytes stay held until it has completed.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_grant_free(grant: Option<Box<ringway_grant>>) {
    boundary::free(grant);
}

/// Waits until the peer has a grant called `name`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_endpoint_remote(
    endpoint: Option<&ringway_endpoint>,
    name: *const c_char,
    timeout: ringway_duration,
    remote: Option<&mut MaybeUninit<*mut ringway_remote>>,
) -> ringway_result {
    call(|| {
        let handle = output(remote, "remote")?;
        let endpoint = &required(endpoint, "endpoint")?.endpoint;
        // SAFETY: the header's rule for pointers.
        let name = unsafe { arguments::text(name, "name") }?;
        let remote = match Timeout::new(timeout)? {
            Timeout::Zero => endpoint.try_remote(name)?.ok_or(Failure::WouldBlock)?,
            Timeout::After(time) => endpoint.remote_timeout(name, time)?,
            Timeout::Never => endpoint.remote(name)?,
        };
        *handle =
            new_handle(ringway_remote { layout: ringway_layout(remote.layout().clone()), remote });
        Ok(())
    })
}

/// What the grant allows.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_remote_access(remote: Option<&ringway_remote>) -> ringway_access {
    get(|| match required(remote, "remote")?.remote.access() {
        Access::Read => Ok(RINGWAY_ACCESS_READ),
        Access::ReadWrite => Ok(RINGWAY_ACCESS_READ_WRITE),
        other => Err(Failure::unavailable(format_args!("{other:?} has no number in C"))),
    })
}

/// The granted bytes, counted from the start of the peer's region.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_remote_layout(remote: Option<&ringway_remote>) -> *const ringway_layout {
    get(|| Ok(ptr::from_ref(&required(remote, "remote")?.layout)))
}

/// Frees this handle. The grant stays.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_remote_free(remote: Option<Box<ringway_remote>>) {
    boundary::free(remote);
}
