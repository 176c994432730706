//! Reading and decrypting.
//!
//! The search for a stop frame needs plaintext that the application has not read, and a record can be
//! decrypted only once. So `look_ahead` peeks at the socket, and keeps the plaintext for later reads.
//!
//! Invariant: only a read takes bytes out of the socket. A look ahead by another thread therefore never costs
//! a sleeping receiver its wake-up, and the socket's receive buffer bounds the plaintext that is kept.

use std::collections::VecDeque;
use std::io::BufRead;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use rustix::buffer::spare_capacity;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags};

use super::output::RECORD_LEN;
use super::state::{FAILED, State};
use crate::backend::tcp::channel::{Channel, is_temporary};
use crate::sys::lock;

/// The most ciphertext that one system call reads: one of the largest TCP segments.
const READ_LEN: usize = 64 << 10;

/// More plaintext than rustls ever holds, decrypted or not.
const MAX_LEN_IN_RUSTLS: usize = 4 * RECORD_LEN;

/// Takes the start of some plaintext, and returns how many bytes it has taken.
pub(super) trait Sink: FnMut(&[u8]) -> usize {}

impl<F: FnMut(&[u8]) -> usize> Sink for F {}

pub(super) struct Input {
    fd: Arc<OwnedFd>,
    decryptor: Decryptor,
    /// The plaintext that `look_ahead` has found. It comes before all that `decryptor` has.
    ahead: VecDeque<u8>,
    /// How many of the socket's first bytes `look_ahead` has given to rustls.
    peeked_len: usize,
}

impl Input {
    pub(super) fn new(fd: Arc<OwnedFd>) -> Self {
        Self { fd, decryptor: Decryptor::default(), ahead: VecDeque::new(), peeked_len: 0 }
    }

    /// As `Channel::read`. `sink` has room for a byte at least. It reads the socket for new ciphertext once
    /// at most, so records without plaintext cannot hold the thread.
    pub(super) fn read(
        &mut self,
        state: &Mutex<State>,
        mut sink: impl Sink,
    ) -> Result<usize, Errno> {
        if !self.ahead.is_empty() {
            return Ok(self.read_ahead(sink));
        }
        self.discard_peeked(self.peeked_len);
        let decryptor = &mut self.decryptor;
        if !decryptor.has_plaintext && decryptor.end.is_none() && self.peeked_len == 0 {
            decryptor.receive(&self.fd, READ_LEN)?;
        }
        match decryptor.decrypt(state, &mut sink) {
            0 => decryptor.end.unwrap_or(Err(Errno::AGAIN)),
            len => Ok(len),
        }
    }

    fn read_ahead(&mut self, mut sink: impl Sink) -> usize {
        let len = sink(self.ahead.as_slices().0);
        self.ahead.drain(..len);
        if self.ahead.is_empty() {
            self.ahead = VecDeque::new();
            self.discard_peeked(self.peeked_len);
        } else {
            // The peer must see the progress of a slow reader.
            self.discard_peeked(len.min(self.peeked_len));
        }
        len
    }

    /// Takes `len` bytes that have been peeked at out of the socket.
    fn discard_peeked(&mut self, mut len: usize) {
        while len > 0 {
            let result = self.decryptor.receive(&self.fd, len.min(READ_LEN));
            let discarded = self.decryptor.discard_ciphertext();
            if result.is_err() {
                return;
            }
            if discarded == 0 {
                // This end has reset the connection, which empties the socket.
                self.peeked_len = 0;
                return;
            }
            len -= discarded;
            self.peeked_len -= discarded;
        }
    }

    /// Decrypts all that has arrived, and returns how many bytes of plaintext are unread. If memory is too
    /// short for that, returns a number that is no smaller.
    pub(super) fn look_ahead(&mut self, state: &Mutex<State>) -> usize {
        let in_socket = self.fd.unread_len();
        let new_len = in_socket.saturating_sub(self.peeked_len);
        if new_len == 0 && !self.decryptor.has_plaintext {
            return self.ahead.len();
        }
        let max_growth = self.decryptor.ciphertext.len() + MAX_LEN_IN_RUSTLS + new_len;
        if self.ahead.try_reserve_exact(max_growth).is_err() {
            return self.ahead.len() + max_growth;
        }
        let mut keep = |plaintext: &[u8]| {
            self.ahead.extend(plaintext);
            plaintext.len()
        };
        self.decryptor.decrypt(state, &mut keep);
        self.fd.peek(in_socket, &mut |peeked| {
            for ciphertext in peeked.get(self.peeked_len..).unwrap_or(&[]).chunks(READ_LEN) {
                self.decryptor.discard_ciphertext();
                self.decryptor.ciphertext.extend_from_slice(ciphertext);
                self.decryptor.decrypt(state, &mut keep);
                self.peeked_len += ciphertext.len();
            }
        });
        if self.peeked_len < in_socket { self.ahead.len() + max_growth } else { self.ahead.len() }
    }

    /// The plaintext that `look_ahead` has found.
    pub(super) fn ahead(&mut self) -> &[u8] {
        self.ahead.make_contiguous()
    }

    /// As `Channel::has_buffered_input`.
    pub(super) fn has_buffered(&self) -> bool {
        !self.ahead.is_empty() || self.decryptor.has_plaintext || self.decryptor.end.is_some()
    }
}

/// Passes ciphertext through rustls.
#[derive(Default)]
struct Decryptor {
    ciphertext: Vec<u8>,
    /// How much of `ciphertext` rustls has taken. It is all, unless `has_plaintext` or `end` is set.
    taken: usize,
    /// rustls holds plaintext for which the last sink had no room.
    has_plaintext: bool,
    /// What reads return after the last plaintext.
    end: Option<Result<usize, Errno>>,
}

impl Decryptor {
    /// Returns how many bytes there were.
    fn discard_ciphertext(&mut self) -> usize {
        let len = self.ciphertext.len();
        self.ciphertext.clear();
        self.taken = 0;
        len
    }

    /// Replaces `ciphertext` with `max_len` bytes of the socket at most. An error is temporary, since any
    /// other goes to `end`.
    fn receive(&mut self, fd: &OwnedFd, max_len: usize) -> Result<(), Errno> {
        self.discard_ciphertext();
        self.ciphertext.try_reserve_exact(READ_LEN).map_err(|_| Errno::NOMEM)?;
        let result = if max_len < READ_LEN {
            self.ciphertext.resize(max_len, 0);
            let result = net::recv(fd, &mut self.ciphertext[..], RecvFlags::empty());
            self.ciphertext.truncate(result.map_or(0, |(len, _)| len));
            result
        } else {
            net::recv(fd, spare_capacity(&mut self.ciphertext), RecvFlags::empty())
        };
        match result.map(|(len, _)| len) {
            Ok(1..) => {}
            Err(cause) if is_temporary(cause) => return Err(cause),
            end => _ = self.end.get_or_insert(end),
        }
        Ok(())
    }

    /// Gives plaintext to `sink` until that is full or the ciphertext is used up. Returns the bytes given.
    fn decrypt(&mut self, state: &Mutex<State>, sink: &mut impl Sink) -> usize {
        let mut state = lock(state);
        let mut given = 0;
        loop {
            let mut reader = state.connection.reader();
            match reader.fill_buf() {
                // The peer has sent `close_notify`.
                Ok([]) => _ = self.end.get_or_insert(Ok(0)),
                Ok(plaintext) => {
                    let len = sink(plaintext);
                    self.has_plaintext = len < plaintext.len();
                    reader.consume(len);
                    given += len;
                    if self.has_plaintext {
                        return given;
                    }
                    continue;
                }
                Err(_) => {}
            }
            let mut rest = &self.ciphertext[self.taken..];
            if rest.is_empty() || self.end.is_some() {
                return given;
            }
            match state.connection.read_tls(&mut rest) {
                Ok(len) => self.taken += len,
                Err(cause) => self.end = Some(Err(state.fail_with_io(cause))),
            }
            if let Err(cause) = state.connection.process_new_packets() {
                state.fail(cause);
                // rustls has queued an alert. If it does not fit, closing the socket tells the peer.
                let _ = state.flush();
                self.end = Some(Err(FAILED));
            }
        }
    }
}
