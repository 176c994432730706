//! Owned messages.

use std::mem::MaybeUninit;

use ringway::Message;

use crate::arguments::{new_handle, output, required, take_on_success};
use crate::boundary::{self, Failure, call, get};
use crate::buf::ringway_buf;
use crate::bytes::ringway_bytes;
use crate::result::ringway_result;

/// A received message or notice, to keep for any time.
#[derive(Debug)]
#[allow(missing_docs, clippy::large_enum_variant, reason = "C sees only a handle")]
pub enum ringway_message {
    Message(Message),
    Notice(Vec<u8>),
}

/// The message's bytes.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_message_payload(message: Option<&ringway_message>) -> ringway_bytes {
    get(|| match required(message, "message")? {
        ringway_message::Message(message) => Ok(message[..].into()),
        ringway_message::Notice(notice) => Ok(notice[..].into()),
    })
}

/// The header that was sent beside a shared buffer. Otherwise no bytes.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_message_header(message: Option<&ringway_message>) -> ringway_bytes {
    get(|| match required(message, "message")? {
        ringway_message::Message(message) => Ok(message.header().into()),
        ringway_message::Notice(_) => Ok(ringway_bytes::default()),
    })
}

/// Gives the pool buffer that the message landed in, to reuse or to send on with no copy, and uses
/// up the message. If it is in none, this gives `RINGWAY_UNAVAILABLE` and the message stays.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_message_into_buf(
    message: Option<&mut Option<Box<ringway_message>>>,
    buf: Option<&mut MaybeUninit<*mut ringway_buf>>,
) -> ringway_result {
    call(|| {
        let handle = output(buf, "buf")?;
        #[allow(clippy::result_large_err, reason = "the message itself comes back")]
        let buf = take_on_success(message, "message", |message| {
            let unchanged = match message {
                ringway_message::Message(message) => match message.into_buf() {
                    Ok(buf) => return Ok(buf),
                    Err(message) => ringway_message::Message(message),
                },
                notice => notice,
            };
            Err((
                Failure::unavailable("the message is not in a buffer of this end's pool"),
                unchanged,
            ))
        })?;
        *handle = new_handle(ringway_buf(buf));
        Ok(())
    })
}

/// Frees the message.
#[unsafe(no_mangle)]
pub extern "C" fn ringway_message_free(message: Option<Box<ringway_message>>) {
    boundary::free(message);
}
