//! The connection's ordinary messages: the hello, and on shared memory and RDMA the whole stream.

use super::inbox::Target;
use super::outbox::Outbox;
use crate::api::Connection;
use crate::backend::Parking;
use crate::conn::{Flush, Interest, Received, Rx, Source, TryRecv, Tx, Urgency};
use crate::error::{Error, ErrorKind, Result};
use crate::timeout::Timeout;
use crate::wire::one_sided::HELLO;

/// A connection of either kind, blocking or async.
pub(crate) trait Halves: Send + 'static {
    fn halves(&mut self) -> (&mut Tx, &mut Rx);
}

impl Halves for Connection {
    fn halves(&mut self) -> (&mut Tx, &mut Rx) {
        (&mut self.tx, &mut self.rx)
    }
}

pub(super) struct Messages {
    connection: Box<dyn Halves>,
    /// A message that has been read up to this offset. Any other call of the receiving half would release it.
    partial: Option<(Received, usize)>,
}

impl Messages {
    pub(super) fn new(connection: Box<dyn Halves>) -> Self {
        Self { connection, partial: None }
    }

    /// Returns false if there is no room.
    pub(super) fn send_hello(&mut self) -> Result<bool> {
        let (tx, _) = self.connection.halves();
        send(tx, HELLO.len(), |slot| slot.copy_from_slice(HELLO))
    }

    /// Returns false if it has not arrived.
    pub(super) fn receive_hello(&mut self) -> Result<bool> {
        let (_, rx) = self.connection.halves();
        match rx.take(Timeout::Zero)? {
            TryRecv::Empty => Ok(false),
            TryRecv::Message(received) if bytes_of(rx, &received) == HELLO => Ok(true),
            TryRecv::Message(_) => {
                let text = "an ordinary message has arrived; both ends must call Endpoint::new, and \
                    each only once it has received all that the other sent before";
                Err(Error::new(ErrorKind::Incompatible, text))
            }
            TryRecv::Closed => {
                let text = "the peer has closed the connection, and has not called Endpoint::new";
                Err(Error::new(ErrorKind::Closed, text))
            }
        }
    }

    pub(super) fn ring_offset(&mut self) -> usize {
        self.connection.halves().1.ring_offset()
    }

    /// Sends the start of `outbox` as one message. Returns false if there is no room.
    pub(super) fn write(&mut self, outbox: &mut Outbox) -> Result<bool> {
        let (tx, _) = self.connection.halves();
        send(tx, outbox.len().min(tx.ring_limit), |slot| outbox.copy_to(slot))
    }

    /// Copies from one message at most, and returns how many bytes.
    pub(super) fn read(&mut self, target: Target<'_>) -> Result<usize> {
        let (_, rx) = self.connection.halves();
        let (received, offset) = match self.partial.take() {
            Some(partial) => partial,
            None => match rx.take(Timeout::Zero)? {
                TryRecv::Message(received) => (received, 0),
                TryRecv::Empty => return Ok(0),
                TryRecv::Closed => return Err(Error::protocol("a finish in place of a record")),
            },
        };
        let rest = &bytes_of(rx, &received)[offset..];
        if rest.is_empty() {
            return Err(Error::protocol("an empty message in place of a record"));
        }
        let len = target.copy_from(rest);
        if len < rest.len() {
            self.partial = Some((received, offset + len));
        }
        Ok(len)
    }

    /// As `Stream::park`.
    pub(super) fn park(
        &mut self,
        interest: Interest,
        wants_completions: bool,
        parking: &mut Parking<'_>,
    ) -> bool {
        if self.partial.is_some() {
            return true;
        }
        let (tx, rx) = self.connection.halves();
        let ready = rx.park(interest, parking) | tx.park(interest, parking);
        if wants_completions {
            // Any completion of the send queue wakes the sending half. The caller checks for its own.
            tx.park(Interest::COMPLETED, parking);
        }
        !ready.is_empty()
    }

    pub(super) fn unpark(&mut self) {
        let (tx, rx) = self.connection.halves();
        tx.unpark();
        rx.unpark();
    }
}

/// Sends a ring message of `len` bytes at once. Returns false, and does not call `fill`, if there is no room.
fn send(tx: &mut Tx, len: usize, fill: impl FnOnce(&mut [u8])) -> Result<bool> {
    match tx.reserve(len, Timeout::Zero) {
        Ok(fits_ring) => assert!(fits_ring),
        Err(error) if error.kind() == ErrorKind::Full => return Ok(false),
        Err(error) => return Err(error),
    }
    fill(tx.payload_mut(len));
    tx.commit(len, Urgency::Normal, Flush::Later)?;
    tx.flush().map(|()| true)
}

fn bytes_of<'a>(rx: &'a Rx, received: &Received) -> &'a [u8] {
    match received {
        Received::Ring(range) => rx.ring_bytes(range.clone()),
        Received::Held => rx.held.as_ref().expect("just taken").payload(),
    }
}
