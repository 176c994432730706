//! The receiving calls.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use super::{Borrowed, halves_mut, ringway_connection, with_halves};
use crate::arguments::{self, new_handle, optional_output, output, required};
use crate::boundary::{call, received, received_at_once};
use crate::buf::{give_buf, ringway_buf};
use crate::bytes::ringway_bytes;
use crate::message::ringway_message;
use crate::result::ringway_result;
use crate::timeout::{Timeout, ringway_duration};

/// Waits for the next message, and borrows it where it landed, with no copy. `header` may be NULL.
/// The bytes are aligned to 16, and last until the connection's next call that is neither a
/// sending call nor takes it as const. So they can be sent on as they are.
///
/// Every receiving call gives `RINGWAY_FINISHED` once the peer has finished and all has been
/// received. After `RINGWAY_RESOURCE_LIMIT` the message still waits.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_connection_recv_ref(
    connection: Option<&mut ringway_connection>,
    timeout: ringway_duration,
    payload: Option<&mut MaybeUninit<ringway_bytes>>,
    header: Option<&mut MaybeUninit<ringway_bytes>>,
) -> ringway_result {
    call(|| {
        let header = optional_output(header);
        let payload = output(payload, "payload")?;
        let timeout = Timeout::new(timeout)?;
        let connection = required(connection, "connection")?;
        let ring_limit = connection.info.info.max_ring_message_size;
        let inside_halves = connection.state.addresses();
        let message = connection.receive(|halves| {
            with_halves!(halves, [Both, Receiver], |rx| match timeout {
                Timeout::Zero => received_at_once(rx.try_recv_ref()),
                Timeout::After(time) => received(rx.recv_ref_timeout(time)),
                Timeout::Never => received(rx.recv_ref()),
            })
        })?;
        *payload = message[..].into();
        if inside_halves.contains(&payload.data.addr()) {
            // It has no header, which only a message in a pool buffer has.
            let message = message.into_owned();
            *payload = connection.lend_boxed(message).into();
            return Ok(());
        }
        if let Some(header) = header {
            *header = message.header().into();
        }
        connection.borrowed = Borrowed::new(message, ring_limit);
        Ok(())
    })
}

/// Gives a borrowed message's memory back to the sender, and never waits. The next receiving call
/// does that too, so this matters only before a pause. A pool buffer that is short enough for the ring
/// and has no header may otherwise stay borrowed until a receive finds no message waiting.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_connection_release(
    connection: Option<&mut ringway_connection>,
) -> ringway_result {
    call(|| {
        let connection = required(connection, "connection")?;
        connection.borrowed.give_back(connection.state.halves_mut()?)
    })
}

/// Waits for the next message, and gives it as a handle that outlives the connection. A message from
/// the ring is copied, and a large one is not.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_connection_recv(
    connection: Option<&mut ringway_connection>,
    timeout: ringway_duration,
    message: Option<&mut MaybeUninit<*mut ringway_message>>,
) -> ringway_result {
    call(|| {
        let handle = output(message, "message")?;
        let timeout = Timeout::new(timeout)?;
        let message = required(connection, "connection")?.receive(|halves| {
            with_halves!(halves, [Both, Receiver], |rx| match timeout {
                Timeout::Zero => received_at_once(rx.try_recv()),
                Timeout::After(time) => received(rx.recv_timeout(time)),
                Timeout::Never => received(rx.recv()),
            })
        })?;
        *handle = new_handle(ringway_message::Message(message));
        Ok(())
    })
}

/// Waits for the next message, and copies it to `buffer`. If `capacity` is too small it gives
/// `RINGWAY_TOO_LARGE` and consumes nothing, and `ringway_connection_peek` tells the length.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ringway_connection_recv_into(
    connection: Option<&mut ringway_connection>,
    buffer: *mut c_void,
    capacity: usize,
    timeout: ringway_duration,
    len: Option<&mut MaybeUninit<usize>>,
) -> ringway_result {
    call(|| {
        let len = output(len, "len")?;
        // SAFETY: the header's rule for pointers.
        let buffer = unsafe { arguments::array_mut(buffer.cast(), capacity, "buffer") }?;
        let timeout = Timeout::new(timeout)?;
        *len = required(connection, "connection")?.receive(|halves| {
            with_halves!(halves, [Both, Receiver], |rx| match timeout {
                Timeout::Zero => received_at_once(rx.try_recv_into(buffer)),
                Timeout::After(time) => received(rx.recv_into_timeout(buffer, time)),
                Timeout::Never => received(rx.recv_into(buffer)),
            })
        })?;
        Ok(())
    })
}

/// Waits for the next message's length and header, and consumes nothing. `header` may be NULL. Its
/// bytes last as those of `ringway_connection_recv_ref` do.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_connection_peek(
    connection: Option<&mut ringway_connection>,
    timeout: ringway_duration,
    len: Option<&mut MaybeUninit<usize>>,
    header: Option<&mut MaybeUninit<ringway_bytes>>,
) -> ringway_result {
    call(|| {
        let header = optional_output(header);
        let len = output(len, "len")?;
        let timeout = Timeout::new(timeout)?;
        let preview = required(connection, "connection")?.receive(|halves| {
            with_halves!(halves, [Both, Receiver], |rx| match timeout {
                Timeout::Zero => received_at_once(rx.try_peek()),
                Timeout::After(time) => received(rx.peek_timeout(time)),
                Timeout::Never => received(rx.peek()),
            })
        })?;
        *len = preview.len;
        if let Some(header) = header {
            *header = preview.header.into();
        }
        Ok(())
    })
}

/// Makes the message that `ringway_connection_peek` showed land in a buffer of this connection's
/// pool. `ringway_connection_recv` and `ringway_message_into_buf` give the buffer back. It uses up
/// the buffer only if it succeeds.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_connection_land_in(
    connection: Option<&mut ringway_connection>,
    buf: Option<&mut Option<Box<ringway_buf>>>,
) -> ringway_result {
    call(|| {
        with_halves!(halves_mut(connection)?, [Both, Receiver], |rx| give_buf(buf, |buf| rx
            .land_in(buf)))
    })
}

/// Like `ringway_connection_land_in`, for a message that need not have come yet. Up to 1,024 buffers
/// can wait, and each takes the next message.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_connection_land_ahead(
    connection: Option<&mut ringway_connection>,
    buf: Option<&mut Option<Box<ringway_buf>>>,
) -> ringway_result {
    call(|| {
        with_halves!(halves_mut(connection)?, [Both, Receiver], |rx| give_buf(buf, |buf| rx
            .land_ahead(buf)))
    })
}

/// Takes back the oldest landing buffer in which nothing has begun to land. `*buf` is NULL if there
/// is none.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_connection_take_landing(
    connection: Option<&mut ringway_connection>,
    buf: Option<&mut MaybeUninit<*mut ringway_buf>>,
) -> ringway_result {
    call(|| {
        let handle = output(buf, "buf")?;
        let buf = with_halves!(halves_mut(connection)?, [Both, Receiver], |rx| rx.take_landing());
        if let Some(buf) = buf {
            *handle = new_handle(ringway_buf(buf));
        }
        Ok(())
    })
}

/// Sleeps through ordinary messages, until an urgent one waits, the sender has no room left, or the
/// connection ends. It consumes nothing.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_connection_wait_urgent(
    connection: Option<&mut ringway_connection>,
    timeout: ringway_duration,
) -> ringway_result {
    call(|| {
        let timeout = Timeout::new(timeout)?;
        let woken =
            with_halves!(halves_mut(connection)?, [Both, Receiver], |rx| match timeout.limit() {
                Some(time) => rx.wait_urgent_timeout(time),
                None => rx.wait_urgent(),
            });
        woken.map_err(|error| timeout.failure(error))
    })
}

#[cfg(test)]
mod tests {
    use ringway::{Config, Connection};

    use super::*;
    use crate::timeout::RINGWAY_FOREVER;

    /// A send takes the halves as `&mut`, and C may pass it the borrowed bytes.
    #[test]
    fn borrowed_bytes_lie_outside_the_handle() {
        let (mut peer, connection) =
            Connection::pair_with("shm://", &Config::default().untrusted(true)).unwrap();
        // SAFETY: `new_handle` gives a box.
        let mut handle = unsafe { Box::from_raw(ringway_connection::new_handle(connection)) };
        for len in [0, 1, 128, 129, 1 << 20] {
            let sent = vec![len as u8; len];
            peer.send(&sent).unwrap();
            let mut payload = MaybeUninit::new(ringway_bytes::default());
            let result = ringway_connection_recv_ref(
                Some(&mut handle),
                RINGWAY_FOREVER,
                Some(&mut payload),
                None,
            );
            assert_eq!(result, ringway_result::RINGWAY_OK);
            // SAFETY: it is initialised, and its bytes last until the next receive.
            let bytes = unsafe { payload.assume_init().as_slice("payload") }.ok().unwrap();
            assert!(bytes == sent && bytes.as_ptr().addr() % 16 == 0);
            assert!(!handle.state.addresses().contains(&bytes.as_ptr().addr()), "{len} bytes");
        }
    }
}
