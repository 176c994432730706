//! Each thread's last failure. Its text is made only when it is asked for, since an event loop fails
//! with `RINGWAY_WOULD_BLOCK` all the time.

use std::cell::{OnceCell, RefCell};
use std::ffi::{CString, c_char, c_int};

use ringway::Error;

use crate::boundary::Failure;
use crate::bytes::{c_string, ringway_bytes};
use crate::result::{ringway_result, ringway_result_text};

struct LastError {
    failure: Failure,
    text: OnceCell<CString>,
}

thread_local! {
    static LAST: RefCell<Option<LastError>> = const { RefCell::new(None) };
}

/// Makes `failure` this thread's last, and returns its result.
#[cold]
pub(crate) fn record(failure: Failure) -> ringway_result {
    let result = failure.result();
    // While the thread ends, its variables may be gone already. The result alone must then do.
    let _ = LAST.try_with(|last| last.replace(Some(LastError { failure, text: OnceCell::new() })));
    result
}

fn read<T>(read: impl FnOnce(&LastError) -> Option<T>) -> Option<T> {
    LAST.try_with(|last| read(last.borrow().as_ref()?)).ok()?
}

fn read_error<T>(read_error: impl FnOnce(&Error) -> Option<T>) -> Option<T> {
    read(|last| match &last.failure {
        Failure::Error(error) => read_error(error),
        _ => None,
    })
}

/// What went wrong in the last call of this thread that failed, with the peer, the limit and the
/// remedy. It is never NULL. Like the other details, it lasts until this thread's next failure, and
/// is not kept once the thread has begun to exit.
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
