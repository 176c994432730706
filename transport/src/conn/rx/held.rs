//! Messages that cannot be borrowed from the ring: large ones, those in an untrusted ring, and those that
//! have a landing buffer. Each is delivered in `Rx::held`.

use ringway_ring::Header;

use super::large_message::LargeMessage;
use super::{NextMessage, Received, Rx};
use crate::backend::Fetched;
use crate::conn::body::HeaderBytes;
use crate::conn::checks::{foreign_buffer_error, short_buffer_error};
use crate::conn::{Armable, Body, TryRecv};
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
        self.landing.push_for_next_message(buf);
        self.fast_path = ForkGeneration::NONE;
        Ok(())
    }

    /// Checks that the next message can land in `buf`, and returns the message's length.
    fn check_landing(&mut self, buf: &Buf) -> Result<usize> {
        let TryRecv::Message(next) = self.find_next()? else {
            return Err(Error::invalid("no message waits; call `peek` before `land_in`"));
        };
        if !self.landing.is_empty() {
            return Err(Error::invalid("this message has been given a buffer already"));
        }
        self.check_pool(buf)?;
        let len = self.payload_len(next);
        let capacity = buf.capacity();
        if len > capacity {
            return Err(short_buffer_error(capacity, len));
        }
        Ok(len)
    }

    fn check_pool(&self, buf: &Buf) -> Result<()> {
        if *buf.pool() != self.end.common.pool {
            return Err(foreign_buffer_error());
        }
        Ok(())
    }

    /// Makes `buf` the landing buffer of the first message that has none, which need not have arrived.
    pub(crate) fn land_ahead(&mut self, buf: Buf) -> Result<(), Returned<Buf>> {
        let checked = self.end.common.fork_generation.check().and_then(|()| self.check_pool(&buf));
        if let Err(error) = checked {
            return Err(Returned::new(error, buf));
        }
        self.landing.push(buf)?;
        self.fast_path = ForkGeneration::NONE;
        Ok(())
    }

    /// Takes back the oldest landing buffer that the back end has not taken for a payload.
    pub(crate) fn take_landing(&mut self) -> Option<Buf> {
        self.landing.pop_idle()
    }

    /// Consumes the next message into `self.held`. Returns `Empty` if its payload is not here yet.
    #[inline(never)]
    pub(super) fn take_held(&mut self, next: NextMessage) -> Result<TryRecv<Received>> {
        if let Err(error) = self.landing.fit_next_message(self.payload_len(next)) {
            // No file descriptor will have another event for this message.
            self.wake_event_loop();
            return Err(error);
        }
        let body = match next {
            NextMessage::Ring(header) => self.copy_frame(header),
            NextMessage::Large => {
                let is_fetched = self.fetch()?;
                self.end.set_arriving(!is_fetched);
                if !is_fetched {
                    return Ok(TryRecv::Empty);
                }
                self.take_fetched()
            }
        };
        self.count_message(body.payload().len());
        self.held = Some(body);
        let allows_fast_path = !self.is_ring_untrusted
            && self.large_messages.is_empty()
            && self.landing.is_empty()
            && self.outcome.is_none();
        self.fast_path = self.end.common.fork_generation.only_if(allows_fast_path);
        Ok(TryRecv::Message(Received::Held))
    }

    /// Consumes the first large message, whose payload is here.
    fn take_fetched(&mut self) -> Body {
        let LargeMessage { header, payload, .. } =
            self.large_messages.pop_front().expect("at the front");
        let payload = payload.expect("just fetched");
        let is_copied = matches!(payload, Fetched::Owned { is_copied: true, .. });
        self.end.received.copies.add(u64::from(is_copied));
        let body = Body::new(header, payload);
        // The landing buffer is still unused if the fetch had started before the buffer was given.
        let Some(buf) = self.landing.consume() else { return body };
        self.end.received.copies.add(1);
        body.copy_into(buf)
    }

    /// Copies the ring message at the reader's cursor, into its landing buffer if it has one.
    fn copy_frame(&mut self, header: Header) -> Body {
        self.end.received.copies.add(1);
        let range = self.reader.advance(header);
        let copy = |to: &mut [u8]| self.ring.copy_out(range.start, to);
        match self.landing.consume() {
            Some(mut buf) => {
                copy(&mut buf);
                Body::Owned(HeaderBytes::default(), buf)
            }
            None => Body::filled(range.len(), copy),
        }
    }
}
