//! A pool's buffers: writable ones, and read-only ones for many peers.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use ringway::{Buf, Returned, SharedBuf};

use crate::arguments::{new_handle, output, required, take, take_on_success};
use crate::boundary::{self, Failure, Result, call, get};
use crate::bytes::ringway_bytes;
use crate::result::ringway_result;
use crate::timeout::{Timeout, ringway_duration};

/// A writable buffer of a pool.
#[derive(Debug)]
pub struct ringway_buf(pub(crate) Buf);

/// A read-only view of a buffer, which can be sent many times and to many peers.
#[derive(Debug)]
pub struct ringway_shared_buf(pub(crate) SharedBuf);

/// Gives the argument `buf` to `call`, and leaves it with the caller if that fails.
pub(crate) fn give_buf(
    buf: Option<&mut Option<Box<ringway_buf>>>,
    call: impl FnOnce(Buf) -> ringway::Result<(), Returned<Buf>>,
) -> Result {
    take_on_success(buf, "buf", |buf| {
        call(buf.0)
            .map_err(Returned::into_parts)
            .map_err(|(error, buf)| (error.into(), ringway_buf(buf)))
    })
}

/// The buffer's first byte.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_buf_data(buf: Option<&mut ringway_buf>) -> *mut c_void {
    get(|| Ok(required(buf, "buf")?.0.as_mut_ptr().cast()))
}

/// The number of bytes that a send takes from it.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_buf_len(buf: Option<&ringway_buf>) -> usize {
    get(|| Ok(required(buf, "buf")?.0.len()))
}

/// The most bytes that it can hold.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_buf_capacity(buf: Option<&ringway_buf>) -> usize {
    get(|| Ok(required(buf, "buf")?.0.capacity()))
}

/// Sets the length, up to the capacity, and writes nothing.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_buf_set_len(buf: Option<&mut ringway_buf>, len: usize) -> ringway_result {
    call(|| {
        let buf = &mut required(buf, "buf")?.0;
        let capacity = buf.capacity();
        if len > capacity {
            return Err(Failure::invalid(format_args!(
                "{len} bytes do not fit in a buffer of {capacity}"
            )));
        }
        buf.set_len(len);
        Ok(())
    })
}

/// Makes the buffer read-only with no copy, and uses it up.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_buf_freeze(
    buf: Option<&mut Option<Box<ringway_buf>>>,
    shared: Option<&mut MaybeUninit<*mut ringway_shared_buf>>,
) -> ringway_result {
    call(|| {
        let shared = output(shared, "shared")?;
        *shared = new_handle(ringway_shared_buf(take(buf, "buf")?.0.freeze()));
        Ok(())
    })
}

/// Gives the buffer back to its pool.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_buf_free(buf: Option<Box<ringway_buf>>) {
    boundary::free(buf);
}

/// The view's bytes.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_shared_buf_bytes(shared: Option<&ringway_shared_buf>) -> ringway_bytes {
    get(|| Ok(required(shared, "shared")?.0[..].into()))
}

/// Makes another view, of the `len` bytes at `offset` in this one.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_shared_buf_slice(
    shared: Option<&ringway_shared_buf>,
    offset: usize,
    len: usize,
    slice: Option<&mut MaybeUninit<*mut ringway_shared_buf>>,
) -> ringway_result {
    call(|| {
        let slice = output(slice, "slice")?;
        let shared = &required(shared, "shared")?.0;
        let Some(end) = offset.checked_add(len).filter(|&end| end <= shared.len()) else {
            return Err(Failure::invalid(format_args!(
                "{len} bytes at {offset} leave a view of {} bytes",
                shared.len()
            )));
        };
        *slice = new_handle(ringway_shared_buf(shared.slice(offset..end)));
        Ok(())
    })
}

/// Waits until every peer has released the buffer, and gives all of it back, writable again. It gives
/// `RINGWAY_IN_USE` if you hold another view. It uses up this view only if it succeeds.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_shared_buf_reclaim(
    shared: Option<&mut Option<Box<ringway_shared_buf>>>,
    timeout: ringway_duration,
    buf: Option<&mut MaybeUninit<*mut ringway_buf>>,
) -> ringway_result {
    call(|| {
        let buf = output(buf, "buf")?;
        let timeout = Timeout::new(timeout)?;
        let reclaimed = take_on_success(shared, "shared", |shared| {
            let reclaimed = match timeout.limit() {
                Some(time) => shared.0.reclaim_timeout(time),
                None => shared.0.reclaim(),
            };
            reclaimed
                .map_err(Returned::into_parts)
                .map_err(|(error, shared)| (timeout.failure(error), ringway_shared_buf(shared)))
        })?;
        *buf = new_handle(ringway_buf(reclaimed));
        Ok(())
    })
}

/// Frees this view. The buffer goes back to its pool when no view and no peer has it.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_shared_buf_free(shared: Option<Box<ringway_shared_buf>>) {
    boundary::free(shared);
}
