//! Messages that cannot be borrowed from the ring: large ones, those in an untrusted ring, and those that
//! have a landing buffer. Each is delivered in `Rx::held`.

use ringway_ring::Header;

use super::large_message::LargeMessage;
use super::{NextMessage, Received, Rx};
use crate::backend::Fetched;
use crate::conn::body::HeaderBytes;
use crate::conn::checks::{foreign_buffer_error, short_buffer_error};
use crate::conn::{Body, TryRecv};
use crate::error::{Error, Result, Returned};
use crate::pool::Buf;
use crate::sys::linux::process::ForkGeneration;
use crate::timeout::Timeout;

impl Rx {
    /// The next message's header and length. It consumes nothing.
    pub(crate) fn peek(&mut self, mut timeout: Timeout) -> Result<TryRecv<(&[u8], usize)>> {
        self.has_peeked = true;
        let found = self.wait_for_message(&mut timeout, Self::find_next)?;
        Ok(found.map(|next| {
            let header = match next {
                NextMessage::Ring(_) => &[],
                NextMessage::Large => self.large_messages[0].header.bytes(),
            };
            (header, self.payload_len(next))
        }))
    }

    pub(super) fn payload_len(&self, next: NextMessage) -> usize {
        match next {
            NextMessage::Ring(header) => header.payload_len(),
            NextMessage::Large => self.large_messages[0].descriptor.len,
        }
    }

    /// Makes `buf` the landing buffer of the next message.
    pub(crate) fn land_in(&mut self, mut buf: Buf) -> Result<(), Returned<Buf>> {
        match self.check_landing(&buf) {
            Ok(len) => buf.set_len(len),
            Err(error) => return Err(Returned::new(error, buf)),
        }
        self.landing_buf = Some(buf);
        self.has_landing = true;
        self.fast_path = ForkGeneration::NONE;
        Ok(())
    }

    /// Checks that the next message can land in `buf`, and returns the message's length.
    fn check_landing(&mut self, buf: &Buf) -> Result<usize> {
        let TryRecv::Message(next) = self.find_next()? else {
            return Err(Error::invalid("no message waits; call `peek` before `land_in`"));
        };
        if self.has_landing {
            return Err(Error::invalid("this message has been given a buffer already"));
        }
        if *buf.pool() != self.end.common.pool {
            return Err(foreign_buffer_error());
        }
        let len = self.payload_len(next);
        let capacity = buf.capacity();
        if len > capacity {
            return Err(short_buffer_error(capacity, len));
        }
        Ok(len)
    }

    /// Takes back the landing buffer, unless the back end is fetching a payload into it.
    pub(crate) fn take_landing(&mut self) -> Option<Buf> {
        let buf = self.landing_buf.take()?;
        self.has_landing = false;
        Some(buf)
    }

    /// Consumes the next message into `self.held`. Returns `Empty` if its payload is not here yet.
    #[inline(never)]
    pub(super) fn take_held(&mut self, next: NextMessage) -> Result<TryRecv<Received>> {
        let (mut body, is_copied) = match next {
            NextMessage::Ring(header) => (self.copy_frame(header), true),
            NextMessage::Large => {
                let is_fetched = self.fetch()?;
                if !is_fetched {
                    return Ok(TryRecv::Empty);
                }
                let LargeMessage { header, payload, .. } =
                    self.large_messages.pop_front().expect("at the front");
                let payload = payload.expect("just fetched");
                let is_copied = matches!(payload, Fetched::Owned { is_copied: true, .. });
                (Body::new(header, payload), is_copied)
            }
        };
        self.stats.copies += u64::from(is_copied);
        // The landing buffer is still unused if the fetch had started before `land_in` was called.
        if let Some(buf) = self.landing_buf.take()
            && buf.len() == body.payload().len()
        {
            self.stats.copies += 1;
            body = body.copy_into(buf);
        }
        self.count_message(body.payload().len());
        self.held = Some(body);
        self.has_landing = false;
        let allows_fast_path =
            !self.is_ring_untrusted && self.large_messages.is_empty() && self.outcome.is_none();
        self.fast_path = self.end.common.fork_generation.only_if(allows_fast_path);
        Ok(TryRecv::Message(Received::Held))
    }

    /// Copies the ring message at the reader's cursor, into the landing buffer if that has its length.
    fn copy_frame(&mut self, header: Header) -> Body {
        let range = self.reader.advance(header);
        let copy = |to: &mut [u8]| self.ring.copy_out(range.start, to);
        match self.landing_buf.take_if(|buf| buf.len() == range.len()) {
            Some(mut buf) => {
                copy(&mut buf);
                Body::Owned(HeaderBytes::default(), buf)
            }
            None => Body::filled(range.len(), copy),
        }
    }
}
