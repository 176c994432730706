//! Each thread's last failure. Its text is made only when it is asked for, since an event loop fails
//! with `RINGWAY_WOULD_BLOCK` all the time.

use std::cell::{OnceCell, RefCell};
use std::ffi::{CString, c_char, c_int, c_void};
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicU32, Ordering};

use ringway::Error;

use crate::boundary::Failure;
use crate::bytes::{c_string, ringway_bytes};
use crate::result::{ringway_result, ringway_result_text};

struct LastError {
    failure: Failure,
    text: OnceCell<CString>,
}

thread_local! {
    /// A variable with a destructor would be gone in exit handlers and in the destructors of C++
    /// globals. So the destructor of a pthread key empties this one, and `exit` runs none of those.
    static LAST: ManuallyDrop<RefCell<Option<LastError>>> =
        const { ManuallyDrop::new(RefCell::new(None)) };
}

/// Makes `failure` this thread's last, and returns its result.
#[cold]
pub(crate) fn record(failure: Failure) -> ringway_result {
    let result = failure.result();
    let earlier =
        LAST.with(|last| last.replace(Some(LastError { failure, text: OnceCell::new() })));
    if earlier.is_none()
        && let Some(key) = clearing_key()
    {
        // SAFETY: the key is never deleted. The value only has to be other than null.
        unsafe { libc::pthread_setspecific(key, std::ptr::dangling()) };
    }
    result
}

/// The key whose destructor empties `LAST`. If the process has no key left, the error is leaked.
fn clearing_key() -> Option<libc::pthread_key_t> {
    extern "C" fn clear(_: *mut c_void) {
        LAST.with(|last| last.take());
    }
    const NO_KEY: libc::pthread_key_t = libc::pthread_key_t::MAX;
    // Not a `OnceLock`, which a fork could leave locked.
    static KEY: AtomicU32 = AtomicU32::new(NO_KEY);

    // Pairs with the exchange below, which publishes the key's creation.
    let mut key = KEY.load(Ordering::Acquire);
    if key != NO_KEY {
        return Some(key);
    }
    // SAFETY: the output is valid, and the library is never unloaded.
    if unsafe { libc::pthread_key_create(&raw mut key, Some(clear)) } != 0 {
        return None;
    }
    let Err(winner) = KEY.compare_exchange(NO_KEY, key, Ordering::Release, Ordering::Acquire)
    else {
        return Some(key);
    };
    // SAFETY: no other thread has seen this key.
    unsafe { libc::pthread_key_delete(key) };
    Some(winner)
}

fn read<T>(read: impl FnOnce(&LastError) -> Option<T>) -> Option<T> {
    LAST.with(|last| read(last.borrow().as_ref()?))
}

fn read_error<T>(read_error: impl FnOnce(&Error) -> Option<T>) -> Option<T> {
    read(|last| match &last.failure {
        Failure::Error(error) => read_error(error),
        _ => None,
    })
}

/// What went wrong in the last call of this thread that failed, with the peer, the limit and the
/// remedy. It is never NULL. Like the other details, it lasts until this thread's next failure or
/// its end. Exit handlers and destructors can read it too.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_last_error_text() -> *const c_char {
    let text = read(|last| {
        Some(match &last.failure {
            Failure::Error(error) | Failure::Panic(error) => {
                last.text.get_or_init(|| c_string(error)).as_ptr()
            }
            other => ringway_result_text(other.result() as u32),
        })
    });
    text.unwrap_or(c"no error is recorded".as_ptr())
}

/// After `RINGWAY_REJECTED`, the reason that the listener gave. Otherwise no bytes.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_last_error_rejection() -> ringway_bytes {
    read_error(|error| error.rejection().map(Into::into)).unwrap_or_default()
}

/// After `RINGWAY_PEER_LOST`, the reason that the peer aborted with, if one has arrived. Otherwise
/// no bytes.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_last_error_abort_reason() -> ringway_bytes {
    read_error(|error| error.abort_reason().map(Into::into)).unwrap_or_default()
}

/// The `errno` behind the last failure, or 0 if there is none.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_last_error_errno() -> c_int {
    read_error(Error::raw_os_error).unwrap_or(0)
}
