//! What the C functions share: taking the lock, and reporting results as C does.

use std::sync::MutexGuard;
use std::time::{Duration, Instant};

use libc::c_int;

use crate::raw::{Handle, VerbResult};
use crate::world::{World, world};

/// How long a destroy waits for another thread to acknowledge an event, before that counts as a
/// hang.
const ACK_TIMEOUT: Duration = Duration::from_secs(10);

/// Runs a verb. If the verb fails, sets `errno` after the lock is released, since unlocking could
/// change `errno`.
pub(super) fn call<T>(verb: impl FnOnce(&mut World) -> VerbResult<T>) -> VerbResult<T> {
    let result = verb(&mut world());
    with_errno(result)
}

/// Like `call`, for a verb that first waits until the events of `object` are acknowledged.
pub(super) fn call_once_acked(
    object: Handle,
    verb: impl FnOnce(&mut World) -> VerbResult,
) -> VerbResult {
    let result = verb(&mut world_once_acked(object));
    with_errno(result)
}

fn world_once_acked(object: Handle) -> MutexGuard<'static, World> {
    let start = Instant::now();
    loop {
        let world = world();
        if !world.event_held_elsewhere(object) || start.elapsed() > ACK_TIMEOUT {
            return world;
        }
        drop(world);
        std::thread::sleep(Duration::from_micros(100));
    }
}

/// An error of 0 leaves `errno` as it was, as some providers do.
pub(super) fn with_errno<T>(result: VerbResult<T>) -> VerbResult<T> {
    if let Err(errno @ 1..) = result {
        // SAFETY: the location is this thread's own.
        unsafe { *libc::__errno_location() = errno };
    }
    result
}

pub(super) fn errno_or_zero(result: VerbResult) -> c_int {
    result.err().unwrap_or(0)
}

pub(super) fn minus_one_or_zero(result: VerbResult) -> c_int {
    result.map_or(-1, |()| 0)
}

pub(super) fn pointer_or_null<T>(result: VerbResult<Handle>) -> *mut T {
    result.unwrap_or(0) as *mut T
}

/// Returns a device list, and its length through `count`.
///
/// # Safety
///
/// `count` is null or writable.
pub(super) unsafe fn list_or_null<T>(
    result: VerbResult<(Handle, usize)>,
    count: *mut c_int,
) -> *mut T {
    let (list, length) = result.unwrap_or((0, 0));
    if !count.is_null() {
        // SAFETY: `count` is not null, so it is writable.
        unsafe { count.write(length as c_int) };
    }
    list as *mut T
}

/// A C array, whose pointer may be anything if it is empty.
///
/// # Safety
///
/// `start` points to `length` values that outlive the slice.
pub(super) unsafe fn array<'a, T>(start: *const T, length: usize) -> &'a [T] {
    // SAFETY: the caller guarantees `length` values at `start`.
    if length == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, length) } }
}
