//! The stream of bytes that carries records between two endpoints. No call blocks.
//!
//! Each end first sends `HELLO` as an ordinary message. On TCP the stream then goes on without frames, so that
//! the kernel or TLS moves payloads straight between regions. Elsewhere it is cut into ring messages.
//!
//! Invariant: only the input reports the end of the connection, so all that has arrived is read first.

mod inbox;
mod messages;
mod outbox;
mod socket;

use std::sync::Arc;

use self::inbox::Target;
pub(super) use self::inbox::{Inbox, Input};
pub(crate) use self::messages::Halves;
use self::messages::Messages;
pub(super) use self::outbox::Outbox;
use self::socket::Socket;
use crate::backend::{Parking, TcpPort};
use crate::conn::{End, Interest};
use crate::error::Result;

pub(super) struct Stream {
    pub(super) end: Arc<End>,
    messages: Messages,
    /// `Some` on TCP.
    socket: Option<Socket>,
    has_sent_hello: bool,
    has_received_hello: bool,
    /// A write has failed. The input will say why.
    is_output_broken: bool,
}

impl Stream {
    pub(super) fn new(mut halves: Box<dyn Halves>, port: Option<TcpPort>) -> Self {
        Self {
            end: halves.halves().0.end.clone(),
            messages: Messages::new(halves),
            socket: port.map(Socket::new),
            has_sent_hello: false,
            has_received_hello: false,
            is_output_broken: false,
        }
    }

    /// Whether `write` has something to do.
    pub(super) fn wants_to_write(&self, outbox: &Outbox) -> bool {
        !self.is_output_broken && (!self.has_sent_hello || outbox.len() > 0)
    }

    /// Writes from `outbox` once, and returns whether any byte went.
    pub(super) fn write(&mut self, outbox: &mut Outbox) -> bool {
        if !self.wants_to_write(outbox) {
            return false;
        }
        let written = match &mut self.socket {
            _ if !self.has_sent_hello => {
                self.messages.send_hello().inspect(|&is_sent| self.has_sent_hello = is_sent)
            }
            Some(socket) => socket.write(outbox),
            None => self.messages.write(outbox),
        };
        self.is_output_broken = written.is_err();
        written.unwrap_or(false)
    }

    /// Reads into `first`, and once that is full into `second`. Returns the bytes read in all, and has
    /// advanced a span by its share of them.
    fn read(&mut self, first: Target<'_>, second: &mut [u8]) -> Result<usize> {
        if !self.has_received_hello {
            if !self.messages.receive_hello()? {
                return Ok(0);
            }
            self.has_received_hello = true;
            if let Some(socket) = &mut self.socket {
                socket.end_frames(self.messages.ring_offset());
            }
        }
        match &mut self.socket {
            Some(socket) => socket.read(first, second),
            None => self.messages.read(first),
        }
    }

    /// Has `parking` woken by input, by room for `outbox`, and if `wants_completions` by the send queue's
    /// completions. Returns whether there is input or room already.
    pub(super) fn park(
        &mut self,
        outbox: &Outbox,
        wants_completions: bool,
        parking: &mut Parking<'_>,
    ) -> bool {
        let wants_to_write = self.wants_to_write(outbox);
        let mut interest = Interest::NONE;
        let mut is_ready = false;
        match &self.socket {
            Some(socket) if self.has_received_hello => is_ready = socket.park_input(parking),
            _ => interest |= Interest::READABLE,
        }
        match &self.socket {
            _ if !wants_to_write => {}
            Some(socket) if self.has_sent_hello => socket.park_output(parking),
            _ => interest |= Interest::WRITABLE,
        }
        is_ready | self.messages.park(interest, wants_completions, parking)
    }

    pub(super) fn unpark(&mut self) {
        self.messages.unpark();
    }

    /// Both ends have sent their last record.
    pub(super) fn handle_orderly_end(&self) {
        if let Some(socket) = &self.socket {
            socket.port.set_peer_stopped();
        }
    }
}
