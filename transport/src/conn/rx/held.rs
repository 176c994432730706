//! Messages that cannot simply be lent from the ring: big ones, distrusted ones, and those that the
//! application wants in a buffer of its choice. Each ends up in `Rx::held`.

use std::sync::atomic::Ordering;

use ringway_ring::{Header, Kind, Look};

use super::{Front, Received, Rx};
use crate::backend::{Fetched, Refill};
use crate::conn::body::{Aligned, HeaderBytes};
use crate::conn::zero_copy::foreign;
use crate::conn::{Armable, Body, TryRecv};
use crate::error::{Error, ErrorKind, Result, Returned};
use crate::pool::Buf;
use crate::sys::linux::process::ForkGeneration;
use crate::timeout::Timeout;
use crate::wire::descriptor::{Descriptor, MAX_HEADER};

/// A descriptor that has left the ring.
pub(super) struct Arrival {
    descriptor: Descriptor,
    header: HeaderBytes,
    pub(super) started: bool,
    fetched: Option<Fetched>,
}

impl Rx {
    /// The next message's header and length. It consumes nothing.
    pub(crate) fn peek(&mut self, timeout: Timeout) -> Result<TryRecv<(&[u8], usize)>> {
        self.chooses = true;
        Ok(self.await_with(&mut { timeout }, Self::front)?.map(|front| match front {
            Front::Ring(_) => (&[][..], self.len_of(front)),
            Front::Big => (self.arrivals[0].header.bytes(), self.len_of(front)),
        }))
    }

    fn len_of(&self, front: Front) -> usize {
        match front {
            Front::Ring(header) => header.payload_len(),
            Front::Big => self.arrivals[0].descriptor.len,
        }
    }

    pub(crate) fn land_in(&mut self, mut buf: Buf) -> Result<(), Returned<Buf>> {
        let error = match self.front().map(|front| front.message().map(|front| self.len_of(front)))
        {
            Err(error) => error,
            Ok(None) => Error::invalid("no message waits; call `peek` before `land_in`"),
            Ok(_) if self.has_landing => {
                Error::invalid("this message has been given a buffer already")
            }
            Ok(_) if *buf.pool() != self.end.common.pool => foreign(),
            Ok(Some(len)) if len > buf.capacity() => {
                let text = format!(
                    "a buffer of {} bytes is too small for a message of {len}",
                    buf.capacity()
                );
                Error::new(ErrorKind::TooLarge, text)
            }
            Ok(Some(len)) => {
                buf.set_len(len);
                (self.destination, self.has_landing, self.direct) =
                    (Some(buf), true, ForkGeneration::NONE);
                return Ok(());
            }
        };
        Err(Returned::new(error, buf))
    }

    /// The buffer that `land_in` was given, unless the back end is landing a payload in it.
    pub(crate) fn take_landing(&mut self) -> Option<Buf> {
        let buf = self.destination.take()?;
        self.has_landing = false;
        Some(buf)
    }

    #[inline(never)]
    pub(super) fn take_held(&mut self, front: Front) -> Result<TryRecv<Received>> {
        let (mut body, copied) = match front {
            Front::Ring(header) => (self.copy_frame(header), true),
            Front::Big if !self.fetch()? => return Ok(TryRecv::Empty),
            Front::Big => {
                let Arrival { header, fetched, .. } =
                    self.arrivals.pop_front().expect("at the front");
                let fetched = fetched.expect("just fetched");
                let copied = matches!(fetched, Fetched::Owned { is_copied: true, .. });
                (Body::new(header, fetched), copied)
            }
        };
        self.stats.copies += u64::from(copied);
        // Still here if the payload was on its way elsewhere before the application chose.
        if let Some(buf) = self.destination.take().filter(|buf| buf.len() == body.payload().len()) {
            self.stats.copies += 1;
            body = body.moved_to(buf);
        }
        self.count(body.payload().len());
        (self.held, self.has_landing) = (Some(body), false);
        let plain = !self.distrusts_ring && self.arrivals.is_empty() && self.ended.is_none();
        self.direct = self.end.common.fork_generation.only_if(plain);
        Ok(TryRecv::Message(Received::Held))
    }

    fn copy_frame(&mut self, header: Header) -> Body {
        let place = self.reader.advance(header);
        let copy = |to: &mut [u8]| self.ring.copy_out(place.start, to);
        match self.destination.take_if(|buf| buf.len() == place.len()) {
            Some(mut buf) => {
                copy(&mut buf);
                Body::Landed(Aligned::filled(0, |_| {}), buf)
            }
            None => Body::Copied(Aligned::filled(place.len(), copy)),
        }
    }

    /// Moves the first arrival's payload along. Returns whether it is here.
    pub(super) fn fetch(&mut self) -> Result<bool> {
        let Arrival { descriptor: Descriptor { len, .. }, started, .. } = self.arrivals[0];
        if !started && self.defer_once(len) {
            self.end.arriving.store(true, Ordering::Relaxed);
            return Ok(false);
        }
        let mut here = self.fetch_first()?;
        if !self.chooses && self.recv_backend.wants_prefetch() {
            // What is wrong further on is met again in its turn, after the messages before it.
            while self.prefetch() && self.recv_backend.wants_prefetch() {}
            // Looking ahead may have reaped the first one's completion, which then wakes nobody.
            here = self.fetch_first()?;
        }
        self.end.arriving.store(!here, Ordering::Relaxed);
        Ok(here)
    }

    /// Returns whether to leave the first payload, of `len` bytes, to the next receive.
    fn defer_once(&mut self, len: usize) -> bool {
        let was_deferred = self.deferred_len.take().is_some();
        if !was_deferred && !self.has_landing && self.exceeds_setup_limit(len) {
            self.deferred_len = Some(len);
        }
        self.deferred_len.is_some()
    }

    fn exceeds_setup_limit(&self, len: usize) -> bool {
        let Some(limit) = self.setup_limit else { return false };
        // On shared memory a payload is read where it lies, unless the peer is not trusted.
        let needs_buffer = !self.end.properties().maps_peer_pool || self.end.common.is_untrusted;
        needs_buffer && self.end.setup_cost(len) >= limit
    }

    fn fetch_first(&mut self) -> Result<bool> {
        let first = &mut self.arrivals[0];
        if first.fetched.is_none() {
            // The peer can rewrite a frame between `land_in` and now.
            self.destination.take_if(|buf| buf.len() != first.descriptor.len);
            match self.recv_backend.fetch(
                &mut self.reader,
                &mut self.ring,
                &first.descriptor,
                &mut self.destination,
            ) {
                Ok(fetched) => {
                    first.started = true;
                    first.fetched = fetched;
                }
                Err(error) => return Err(self.fetch_failed(error)),
            }
        }
        Ok(self.arrivals[0].fetched.is_some())
    }

    /// Whether a receive that gave `error` can be tried again. A shortage passes, unless the connection
    /// has failed with it: a back end repeats the connection's fault, which is final whatever its kind.
    pub(crate) fn can_retry(&self, error: &Error) -> bool {
        let is_shortage = |error: &Error| error.kind() == ErrorKind::ResourceLimit;
        is_shortage(error) && !self.end.common.fault().is_some_and(is_shortage)
    }

    /// A shortage leaves the arrival at the front for a later call. Any other error ends the connection.
    #[cold]
    fn fetch_failed(&mut self, error: Error) -> Error {
        if self.can_retry(&error) {
            self.end.arriving.store(true, Ordering::Relaxed);
            // No descriptor will tell an event loop of this message again.
            self.nudge();
            let advice = "the message waits, so receive again when there is room";
            return error
                .with_advice(ErrorKind::ResourceLimit, advice)
                .with_subject(&self.end.common.peer);
        }
        let unfinished = self.recv_backend.take_unfinished();
        if self.has_landing && self.destination.is_none() {
            self.destination = unfinished;
        }
        self.fail(error)
    }

    fn prefetch(&mut self) -> bool {
        let found = self.reader.look(&self.ring);
        let Look::Frame(Kind::Descriptor, header) = found else {
            return found == Look::Pause
                && matches!(
                    self.recv_backend.refill(&mut self.reader, &mut self.ring, found),
                    Ok(Refill::Again)
                );
        };
        let before = self.reader.clone();
        match self.read_descriptor(header) {
            Ok(arrival)
                if !self.exceeds_setup_limit(arrival.descriptor.len)
                    && self.recv_backend.prefetch(&arrival.descriptor).is_ok() =>
            {
                self.arrivals.push_back(Arrival { started: true, ..arrival });
                true
            }
            _ => {
                self.reader = before;
                false
            }
        }
    }

    fn read_descriptor(&mut self, header: Header) -> Result<Arrival> {
        let place = self.reader.advance(header);
        let header_len = place.len().checked_sub(Descriptor::LEN).filter(|&len| len <= MAX_HEADER);
        let header_len = header_len.ok_or_else(|| Error::protocol("a malformed descriptor"))?;
        let mut record = [0; Descriptor::LEN];
        self.ring.copy_out(place.start, &mut record);
        Ok(Arrival {
            descriptor: Descriptor::decode(&record, self.end.common.params.max_message)?,
            header: Aligned::filled(header_len, |to| {
                self.ring.copy_out(place.end - header_len, to)
            }),
            started: false,
            fetched: None,
        })
    }

    #[inline(never)]
    pub(super) fn arrive(&mut self, header: Header) -> Result<TryRecv<Front>> {
        let arrival = self.read_descriptor(header).map_err(|error| self.fail(error))?;
        self.arrivals.push_back(arrival);
        self.direct = ForkGeneration::NONE;
        Ok(TryRecv::Message(Front::Big))
    }
}
