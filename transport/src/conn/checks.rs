//! Checks of the lengths and buffers that the application passes. A failed check leaves the connection
//! working. The reactor's handles make the same checks before they queue a message.

use crate::address::Address;
use crate::error::{Error, ErrorKind, Result};
use crate::pool::Pool;
use crate::wire::descriptor::MAX_HEADER;

/// Fails if a message of `len` bytes is over the connection's `limit`.
pub(crate) fn check_len(len: usize, limit: usize, peer: &Address) -> Result<()> {
    if len <= limit {
        return Ok(());
    }
    let text = format!(
        "a message of {len} bytes is over this connection's maximum of {limit}, the smaller of \
         the two ends' Config::max_message_size; raise both, or split the message"
    );
    Err(Error::new(ErrorKind::TooLarge, text).with_subject(peer))
}

/// Fails if the header is too long, or the buffer is not from the connection's pool.
#[inline]
pub(crate) fn check_zero_copy_send(
    header_len: usize,
    buf_pool: &Pool,
    conn_pool: &Pool,
) -> Result<()> {
    if header_len > MAX_HEADER || buf_pool != conn_pool {
        return Err(zero_copy_send_error(header_len));
    }
    Ok(())
}

#[cold]
fn zero_copy_send_error(header_len: usize) -> Error {
    if header_len > MAX_HEADER {
        let text = format!(
            "a header of {header_len} bytes is over the limit of {MAX_HEADER}; send the rest as a \
             message of its own"
        );
        return Error::new(ErrorKind::TooLarge, text);
    }
    foreign_buffer_error()
}

#[cold]
pub(super) fn short_buffer_error(capacity: usize, len: usize) -> Error {
    let text = format!("a buffer of {capacity} bytes is too small for a message of {len}");
    Error::new(ErrorKind::TooLarge, text)
}

#[cold]
pub(super) fn foreign_buffer_error() -> Error {
    let text = "the buffer is from another pool; allocate from this connection's `pool()`, give \
        both connections one pool with Config::pool, or `send` the bytes, which copies them";
    Error::new(ErrorKind::ForeignBuffer, text)
}
