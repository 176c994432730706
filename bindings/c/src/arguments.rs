//! Checks the arguments that come from C. `name` is always the argument's name in the header.

use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use crate::boundary::{Failure, Result};

#[cold]
fn is_null(name: &str) -> Failure {
    Failure::invalid(format_args!("the argument `{name}` is NULL"))
}

/// An argument that must not be null. The bound keeps the header's promise about threads.
#[inline(always)]
pub(crate) fn required<T: Send>(argument: Option<T>, name: &str) -> Result<T> {
    argument.ok_or_else(|| is_null(name))
}

/// An output that must not be null. It is set to zero or null, which it keeps if the call fails.
#[inline(always)]
pub(crate) fn output<'a, T: Default>(
    output: Option<&'a mut MaybeUninit<T>>,
    name: &str,
) -> Result<&'a mut T> {
    optional_output(output).ok_or_else(|| is_null(name))
}

/// Like [`output`], for one that may be null.
#[inline(always)]
pub(crate) fn optional_output<T: Default>(output: Option<&mut MaybeUninit<T>>) -> Option<&mut T> {
    output.map(|output| output.write(T::default()))
}

/// Makes a handle, which C gives back to a `_free` function.
pub(crate) fn new_handle<T>(value: T) -> *mut T {
    Box::into_raw(Box::new(value))
}

/// Uses up a handle, and sets the caller's pointer to null.
pub(crate) fn take<T: Send>(handle: Option<&mut Option<Box<T>>>, name: &str) -> Result<Box<T>> {
    required(handle.and_then(Option::take), name)
}

/// Like [`take`], unless `call` gives the value back. The handle then stays at its address.
pub(crate) fn take_on_success<T: Send, U>(
    handle: Option<&mut Option<Box<T>>>,
    name: &str,
    call: impl FnOnce(T) -> std::result::Result<U, (Failure, T)>,
) -> Result<U> {
    let handle = required(handle, name)?;
    let mut boxed = required(handle.take(), name)?;
    match call(*boxed) {
        Ok(value) => Ok(value),
        Err((failure, value)) => {
            *boxed = value;
            *handle = Some(boxed);
            Err(failure)
        }
    }
}

/// The memory of an array, which may be null if it is empty.
#[inline(always)]
pub(crate) fn memory<T>(start: *mut T, count: usize, name: &str) -> Result<NonNull<[T]>> {
    if count > isize::MAX as usize / size_of::<T>() {
        return Err(is_too_long(name, count));
    }
    let start = match NonNull::new(start) {
        Some(start) => start,
        None if count == 0 => NonNull::dangling(),
        None => return Err(is_null(name)),
    };
    Ok(NonNull::slice_from_raw_parts(start, count))
}

#[cold]
fn is_too_long(name: &str, count: usize) -> Failure {
    Failure::invalid(format_args!("the argument `{name}` cannot have a length of {count}"))
}

/// # Safety
/// `start` is null, or points to `count` values that do not change during `'a`.
#[inline(always)]
pub(crate) unsafe fn array<'a, T>(start: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    // SAFETY: `memory` has checked the pointer and the size, and the caller promises the rest.
    Ok(unsafe { memory(start.cast_mut(), count, name)?.as_ref() })
}

/// # Safety
/// As for [`array()`].
#[inline(always)]
pub(crate) unsafe fn bytes<'a>(data: *const c_void, len: usize, name: &str) -> Result<&'a [u8]> {
    // SAFETY: the caller promises what `array` asks for.
    unsafe { array(data.cast(), len, name) }
}

/// An array that Ringway only writes.
///
/// # Safety
/// `start` is null, or points to room for `count` values that nothing else uses during `'a`.
#[inline(always)]
pub(crate) unsafe fn array_mut<'a, T>(
    start: *mut T,
    count: usize,
    name: &str,
) -> Result<&'a mut [T]> {
    // SAFETY: `memory` has checked the pointer and the size, and the caller promises the rest.
    Ok(unsafe { memory(start, count, name)?.as_mut() })
}

/// # Safety
/// `text` is null, or a string that ends with a zero byte and does not change during `'a`.
pub(crate) unsafe fn optional_c_str<'a>(text: *const c_char) -> Option<&'a CStr> {
    // SAFETY: it is not null, and the caller promises the rest.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) })
}

/// # Safety
/// As for [`optional_c_str`].
pub(crate) unsafe fn text<'a>(text: *const c_char, name: &str) -> Result<&'a str> {
    // SAFETY: the caller promises what `optional_c_str` asks for.
    let text = required(unsafe { optional_c_str(text) }, name)?;
    text.to_str().map_err(|_| Failure::invalid(format_args!("the argument `{name}` is not UTF-8")))
}
