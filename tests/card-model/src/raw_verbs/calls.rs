//! Calling C functions, and turning their results into `Result`s.

use std::time::Duration;

/// How long to wait for what must happen. It only catches hangs.
pub const HANG_TIMEOUT: Duration = Duration::from_secs(30);

/// Calls a function of libibverbs or librdmacm.
#[macro_export]
macro_rules! verb {
    ($name:ident($($argument:expr),*)) => {{
        let function = $crate::raw_verbs::api().unwrap().$name;
        // SAFETY: tests pass valid pointers, or stale ones that the model never follows.
        unsafe { function($($argument),*) }
    }};
}

/// Reads through a pointer that a verb returned, or calls an inline verb.
#[macro_export]
macro_rules! c {
    ($access:expr) => {{
        // SAFETY: the object is live, or is one that the model keeps readable.
        unsafe { $access }
    }};
}

fn errno() -> i32 {
    std::io::Error::last_os_error().raw_os_error().unwrap()
}

/// The outcome of a call that returns -1 and sets `errno`.
pub fn outcome(result: i32) -> Result<(), i32> {
    if result == 0 { Ok(()) } else { Err(errno()) }
}

/// The outcome of a call that returns null and sets `errno`.
pub fn non_null<T>(object: *mut T) -> Result<*mut T, i32> {
    if object.is_null() { Err(errno()) } else { Ok(object) }
}

/// Whether `fd` becomes readable within `timeout`.
pub fn readable(fd: i32, timeout: Duration) -> bool {
    let mut entry = libc::pollfd { fd, events: libc::POLLIN, revents: 0 };
    c!(libc::poll(&mut entry, 1, timeout.as_millis() as i32)) == 1
}

/// Sets `O_NONBLOCK`.
pub fn set_nonblocking(fd: i32) {
    assert_eq!(c!(libc::fcntl(fd, libc::F_SETFL, libc::O_NONBLOCK)), 0);
}
