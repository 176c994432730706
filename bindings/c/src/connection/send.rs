//! The sending calls.

use std::ffi::c_void;
use std::io::IoSlice;
use std::mem::MaybeUninit;

use smallvec::SmallVec;

use super::{halves_mut, ringway_connection, with_halves};
use crate::arguments::{self, output, required};
use crate::boundary::{Failure, Result, call};
use crate::buf::{give_buf, ringway_buf, ringway_shared_buf};
use crate::bytes::ringway_bytes;
use crate::result::ringway_result;
use crate::timeout::{Timeout, ringway_duration};

/// The most bytes in the header of a shared buffer.
pub const RINGWAY_MAX_HEADER: usize = 256;
const _: () = assert!(RINGWAY_MAX_HEADER == ringway::MAX_HEADER);

/// Sends a message with one copy, and waits while the peer has no room. After `RINGWAY_OK` the
/// message arrives with no further call. After any other result nothing of it does.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_connection_send(
    connection: Option<&mut ringway_connection>,
    data: *const c_void,
    len: usize,
    timeout: ringway_duration,
) -> ringway_result {
    call(|| {
        // SAFETY: the header's rule for pointers.
        let message = unsafe { arguments::bytes(data, len, "data") }?;
        let timeout = Timeout::new(timeout)?;
        Ok(with_halves!(halves_mut(connection)?, [Both, Sender], |tx| match timeout {
            Timeout::Zero => tx.try_send(message),
            Timeout::After(time) => tx.send_timeout(message, time),
            Timeout::Never => tx.send(message),
        })?)
    })
}

/// Like `ringway_connection_send`, and also wakes a receiver that waits for urgent messages alone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_connection_send_urgent(
    connection: Option<&mut ringway_connection>,
    data: *const c_void,
    len: usize,
    timeout: ringway_duration,
) -> ringway_result {
    call(|| {
        // SAFETY: the header's rule for pointers.
        let message = unsafe { arguments::bytes(data, len, "data") }?;
        let timeout = Timeout::new(timeout)?;
        Ok(with_halves!(halves_mut(connection)?, [Both, Sender], |tx| match timeout {
            Timeout::Zero => tx.try_send_urgent(message),
            Timeout::After(time) => tx.send_urgent_timeout(message, time),
            Timeout::Never => tx.send_urgent(message),
        })?)
    })
}

/// Like `ringway_connection_send`, for one message that is made of `count` parts.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_connection_send_vectored(
    connection: Option<&mut ringway_connection>,
    parts: *const ringway_bytes,
    count: usize,
    timeout: ringway_duration,
) -> ringway_result {
    call(|| {
        let mut slices = SmallVec::<[IoSlice<'_>; 8]>::new();
        // SAFETY: the header's rule for pointers.
        for part in unsafe { arguments::array(parts, count, "parts") }? {
            // SAFETY: the same rule.
            slices.push(IoSlice::new(unsafe { part.as_slice("parts[i].data") }?));
        }
        let timeout = Timeout::new(timeout)?;
        Ok(with_halves!(halves_mut(connection)?, [Both, Sender], |tx| match timeout {
            Timeout::Zero => tx.try_send_vectored(&slices),
            Timeout::After(time) => tx.send_vectored_timeout(&slices, time),
            Timeout::Never => tx.send_vectored(&slices),
        })?)
    })
}

/// Sends `count` messages with one doorbell for all. It stops at the first that fails, and `sent` is
/// the number before that one. The timeout is for each message.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_connection_send_batch(
    connection: Option<&mut ringway_connection>,
    messages: *const ringway_bytes,
    count: usize,
    timeout: ringway_duration,
    sent: Option<&mut MaybeUninit<usize>>,
) -> ringway_result {
    call(|| {
        let sent = output(sent, "sent")?;
        // SAFETY: the header's rule for pointers.
        let messages = unsafe { arguments::array(messages, count, "messages") }?;
        let timeout = Timeout::new(timeout)?;
        let mut batch = with_halves!(halves_mut(connection)?, [Both, Sender], |tx| tx.batch());
        for message in messages {
            // SAFETY: the same rule.
            let message = unsafe { message.as_slice("messages[i].data") }?;
            match timeout {
                Timeout::Zero => batch.try_send(message),
                Timeout::After(time) => batch.send_timeout(message, time),
                Timeout::Never => batch.send(message),
            }?;
            *sent += 1;
        }
        Ok(batch.flush()?)
    })
}

/// Reserves `len` bytes at `*data`, aligned to 16, to build a message in with no copy. Until it is
/// committed or cancelled, the connection takes no other call but `_info`, `_close`, `_abort` and `_free`.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_connection_reserve(
    connection: Option<&mut ringway_connection>,
    len: usize,
    timeout: ringway_duration,
    data: Option<&mut MaybeUninit<*mut c_void>>,
) -> ringway_result {
    call(|| {
        let data = output(data, "data")?;
        let timeout = Timeout::new(timeout)?;
        let room = required(connection, "connection")?.state.reserve(|halves| {
            Ok(with_halves!(halves, [Both, Sender], |tx| match timeout {
                Timeout::Zero => tx.try_reserve(len),
                Timeout::After(time) => tx.reserve_timeout(len, time),
                Timeout::Never => tx.reserve(len),
            })?)
        })?;
        *data = room.as_mut_ptr().cast();
        Ok(())
    })
}

/// Sends the first `len` of the reserved bytes, and never waits. If `len` is more than was reserved,
/// it gives `RINGWAY_INVALID_INPUT` and they stay reserved.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_connection_commit(
    connection: Option<&mut ringway_connection>,
    len: usize,
) -> ringway_result {
    call(|| {
        let state = &mut required(connection, "connection")?.state;
        if let Some(reserved) = state.reserved_len().filter(|&reserved| reserved < len) {
            return Err(Failure::invalid(format_args!(
                "cannot commit {len} bytes of the {reserved} that are reserved"
            )));
        }
        let mut slot = reserved(state.take_slot())?;
        slot.truncate(len);
        Ok(slot.send()?)
    })
}

/// Gives up the reserved bytes, and sends nothing.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_connection_cancel(
    connection: Option<&mut ringway_connection>,
) -> ringway_result {
    call(|| reserved(required(connection, "connection")?.state.take_slot()).map(drop))
}

#[inline(always)]
fn reserved<T>(slot: Option<T>) -> Result<T> {
    slot.ok_or_else(|| Failure::invalid("no message is reserved"))
}

/// Sends a buffer of this connection's pool with no copy. It uses up the buffer only if it succeeds.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_connection_send_buf(
    connection: Option<&mut ringway_connection>,
    buf: Option<&mut Option<Box<ringway_buf>>>,
    timeout: ringway_duration,
) -> ringway_result {
    call(|| {
        let timeout = Timeout::new(timeout)?;
        with_halves!(halves_mut(connection)?, [Both, Sender], |tx| {
            give_buf(buf, |buf| match timeout {
                Timeout::Zero => tx.try_send_buf(buf),
                Timeout::After(time) => tx.send_buf_timeout(buf, time),
                Timeout::Never => tx.send_buf(buf),
            })
        })
    })
}

/// Sends `payload` with no copy, and beside it a copy of a header of up to `RINGWAY_MAX_HEADER` bytes.
/// The same payload can go to every connection that shares its pool, and may be freed at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_connection_send_shared(
    connection: Option<&mut ringway_connection>,
    header: *const c_void,
    header_len: usize,
    payload: Option<&ringway_shared_buf>,
    timeout: ringway_duration,
) -> ringway_result {
    call(|| {
        // SAFETY: the header's rule for pointers.
        let header = unsafe { arguments::bytes(header, header_len, "header") }?;
        let payload = &required(payload, "payload")?.0;
        let timeout = Timeout::new(timeout)?;
        with_halves!(halves_mut(connection)?, [Both, Sender], |tx| match timeout {
            Timeout::Zero => tx.try_send_shared(header, payload),
            Timeout::After(time) => tx.send_shared_timeout(header, payload, time),
            Timeout::Never => tx.send_shared(header, payload),
        })?;
        Ok(())
    })
}

/// Transmits at once the last messages of a burst, and never waits. They arrive without it too,
/// unless `_exit`, `exec` or a signal ends the process within about 100 microseconds.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_connection_flush(
    connection: Option<&mut ringway_connection>,
) -> ringway_result {
    call(|| Ok(with_halves!(halves_mut(connection)?, [Both, Sender], |tx| tx.flush())?))
}

/// Ends sending, and never waits: the peer reads all that was sent, and then gets
/// `RINGWAY_FINISHED`. Receiving goes on.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_connection_finish(
    connection: Option<&mut ringway_connection>,
) -> ringway_result {
    call(|| Ok(with_halves!(halves_mut(connection)?, [Both, Sender], |tx| tx.finish())?))
}
