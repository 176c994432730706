//! Regions, and the guards that hold their bytes.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use ringway::ForkGuard;
use ringway::rma::{Guard, Region, SharedGuard};

use super::layout::ringway_range;
use crate::arguments::{self, new_handle, output, required};
use crate::boundary::{self, call, get};
use crate::owner::{Owner, ringway_release_fn};
use crate::result::ringway_result;

/// Memory for one-sided access. Guards, transfers and grants hold the bytes that they use, and a call
/// that meets a hold in its way gives `RINGWAY_IN_USE`.
#[derive(Debug)]
pub struct ringway_region(pub(crate) Region);

/// Holds some bytes of a region until it is freed.
#[derive(Debug)]
pub struct ringway_guard {
    hold: Hold,
    fork_guard: ForkGuard,
}

#[derive(Debug)]
enum Hold {
    Exclusive(Guard),
    Shared(SharedGuard),
}

impl ringway_guard {
    fn new_handle(hold: Hold) -> *mut Self {
        new_handle(Self { hold, fork_guard: ForkGuard::new() })
    }
}

/// Allocates `len` bytes of zeros, aligned to a page.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_region_new(
    len: usize,
    region: Option<&mut MaybeUninit<*mut ringway_region>>,
) -> ringway_result {
    call(|| {
        let region = output(region, "region")?;
        *region = new_handle(ringway_region(Region::new(len)?));
        Ok(())
    })
}

/// Makes a region of memory of your own. Until `release` is called, the memory must stay valid and be
/// used only through the region. `release` may be NULL for memory that is never freed. It is not
/// called if this call fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_region_register(
    data: *mut c_void,
    len: usize,
    release: ringway_release_fn,
    context: *mut c_void,
    region: Option<&mut MaybeUninit<*mut ringway_region>>,
) -> ringway_result {
    call(|| {
        let region = output(region, "region")?;
        let memory = arguments::memory(data.cast(), len, "data")?;
        // SAFETY: the header asks the same of the caller.
        let registered = unsafe { Region::register(memory, Owner::new(release, context)) };
        *region = new_handle(ringway_region(registered));
        Ok(())
    })
}

/// Like `ringway_region_register`, for memory that nobody writes until `release` is called.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_region_register_read_only(
    data: *const c_void,
    len: usize,
    release: ringway_release_fn,
    context: *mut c_void,
    region: Option<&mut MaybeUninit<*mut ringway_region>>,
) -> ringway_result {
    call(|| {
        let region = output(region, "region")?;
        let memory = arguments::memory(data.cast_mut().cast(), len, "data")?;
        // SAFETY: the header asks the same of the caller.
        let registered =
            unsafe { Region::register_read_only(memory, Owner::new(release, context)) };
        *region = new_handle(ringway_region(registered));
        Ok(())
    })
}

/// The number of bytes.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_region_len(region: Option<&ringway_region>) -> usize {
    get(|| Ok(required(region, "region")?.0.len()))
}

/// The first byte. Access through it holds nothing, so keep clear of guards and transfers yourself.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_region_data(region: Option<&ringway_region>) -> *mut c_void {
    get(|| Ok(required(region, "region")?.0.as_ptr().cast()))
}

/// Holds the `len` bytes at `offset`, to read and write in place. Nothing else may hold any of them.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_region_lock(
    region: Option<&ringway_region>,
    offset: usize,
    len: usize,
    guard: Option<&mut MaybeUninit<*mut ringway_guard>>,
) -> ringway_result {
    call(|| {
        let guard = output(guard, "guard")?;
        let locked =
            required(region, "region")?.0.lock(ringway_range { offset, len }.checked()?)?;
        *guard = ringway_guard::new_handle(Hold::Exclusive(locked));
        Ok(())
    })
}

/// Holds the `len` bytes at `offset`, only to read them. Nothing that may write may hold any of them.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_region_lock_shared(
    region: Option<&ringway_region>,
    offset: usize,
    len: usize,
    guard: Option<&mut MaybeUninit<*mut ringway_guard>>,
) -> ringway_result {
    call(|| {
        let guard = output(guard, "guard")?;
        let locked =
            required(region, "region")?.0.lock_shared(ringway_range { offset, len }.checked()?)?;
        *guard = ringway_guard::new_handle(Hold::Shared(locked));
        Ok(())
    })
}

/// Copies the `len` bytes at `offset` to `buffer`, even if they are granted.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_region_read_at(
    region: Option<&ringway_region>,
    offset: usize,
    buffer: *mut c_void,
    len: usize,
) -> ringway_result {
    call(|| {
        // SAFETY: the header's rule for pointers.
        let buffer = unsafe { arguments::array_mut(buffer.cast(), len, "buffer") }?;
        Ok(required(region, "region")?.0.read_at(offset, buffer)?)
    })
}

/// Copies `data` to the `len` bytes at `offset`, even if they are granted.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_region_write_at(
    region: Option<&ringway_region>,
    offset: usize,
    data: *const c_void,
    len: usize,
) -> ringway_result {
    call(|| {
        // SAFETY: the header's rule for pointers.
        let data = unsafe { arguments::bytes(data, len, "data") }?;
        Ok(required(region, "region")?.0.write_at(offset, data)?)
    })
}

/// Frees this handle. The memory lasts until its last guard, transfer and grant have gone too.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_region_free(region: Option<Box<ringway_region>>) {
    boundary::free(region);
}

/// The first of the held bytes. Those of `ringway_region_lock_shared` must not be written. In a
/// forked child it gives NULL.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_guard_data(guard: Option<&mut ringway_guard>) -> *mut c_void {
    get(|| {
        let guard = required(guard, "guard")?;
        guard.fork_guard.check()?;
        match &mut guard.hold {
            Hold::Exclusive(guard) => Ok(guard.as_mut_ptr().cast()),
            Hold::Shared(guard) => Ok(guard.as_ptr().cast_mut().cast()),
        }
    })
}

/// Lets go of the bytes.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_guard_free(guard: Option<Box<ringway_guard>>) {
    boundary::free(guard);
}
