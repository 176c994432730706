//! A connection as a stream of bytes.
//!
//! Writes are cut into ring messages, so a stream needs no pool memory. Invariant: a message that is
//! partly read stays where it landed, and nothing more is received until all of it has been.

use std::io::{self, BufRead, IoSlice, Read, Write};
use std::ops::Range;
use std::time::Duration;

use super::connection::Connection;
use super::interrupter::Interrupter;
use super::receiver::Receiver;
use super::sender::Sender;
use crate::backend::Info;
use crate::conn::{Flush, Gather, Received, Rx, Scope, TryRecv, Tx, Urgency};
use crate::error::{Error, Result};
use crate::timeout::Timeout;

/// The bytes of the last received message that have not been read yet. The names of this type and its fields
/// show in the `Debug` output of the public streams.
#[derive(Debug, Default)]
pub(crate) struct Unread {
    /// A range of the payload in `Rx::held` if `held` is set, and else of the ring.
    place: Range<usize>,
    held: bool,
}

impl Unread {
    pub(crate) fn new(rx: &mut Rx, received: Received) -> Self {
        let mut unread = match received {
            Received::Ring(place) => Self { place, held: false },
            Received::Held => Self { place: 0..held_payload(rx).len(), held: true },
        };
        // This releases an empty message at once.
        unread.consume(rx, 0);
        unread
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.place.is_empty()
    }

    pub(crate) fn bytes<'a>(&self, rx: &'a Rx) -> &'a [u8] {
        if self.held {
            &held_payload(rx)[self.place.clone()]
        } else {
            rx.ring_bytes(self.place.clone())
        }
    }

    pub(crate) fn consume(&mut self, rx: &mut Rx, len: usize) {
        self.place.start += len.min(self.place.len());
        if self.is_empty() {
            if self.held {
                rx.release_held();
            }
            *self = Self::default();
        }
    }

    /// Passes up to `room` bytes to `put`: the unread ones, and then those of any further ring messages
    /// that `Rx::take_fast` finds. Returns how many.
    pub(crate) fn drain(&mut self, rx: &mut Rx, room: usize, mut put: impl FnMut(&[u8])) -> usize {
        let mut done = 0;
        while done < room && !self.is_empty() {
            let len = self.place.len().min(room - done);
            put(&self.bytes(rx)[..len]);
            self.consume(rx, len);
            done += len;
            if self.is_empty()
                && let Some(place) = rx.take_fast()
            {
                self.place = place;
            }
        }
        done
    }
}

fn held_payload(rx: &Rx) -> &[u8] {
    rx.held.as_ref().expect("held until it is read").payload()
}

/// Sends as much of `parts` as there is room for, with one doorbell at most. It waits only for the first byte.
pub(crate) fn write(tx: &mut Tx, parts: &[IoSlice<'_>], timeout: Timeout) -> Result<usize> {
    // At most a ring's worth, or a fast reader could keep one call going for ever.
    let total = Gather::total_len(parts).min(tx.end.info.ring_size);
    let mut gather = Gather::new(parts);
    let mut done = 0;
    while done < total {
        // At least one byte, so that `check_len` fails if the connection allows only empty messages.
        let len = (total - done).min(tx.ring_limit).max(1);
        tx.check_len(len)?;
        let timeout = if done == 0 { timeout } else { Timeout::Zero };
        let sent = tx.reserve(len, timeout).and_then(|_| {
            gather.copy_to(tx.payload_mut(len));
            tx.commit(len, Urgency::Normal, Flush::Later)
        });
        match sent {
            // `commit` counts no copy, since it takes the message to be built in place.
            Ok(()) => tx.count_copy(),
            Err(error) if done == 0 => return Err(error),
            Err(_) => break,
        }
        done += len;
    }
    tx.flush_soon().map(|()| done)
}

fn to_timeout(timeout: Option<Duration>) -> Timeout {
    timeout.map_or(Timeout::Never, Timeout::After)
}

/// The reading half of a [`ByteStream`].
#[derive(Debug)]
pub struct ByteReader {
    half: Receiver,
    unread: Unread,
    timeout: Option<Duration>,
}

impl ByteReader {
    /// Reads the payloads of `half`'s messages as one stream.
    pub fn new(half: Receiver) -> Self {
        Self { half, unread: Unread::default(), timeout: None }
    }

    /// A handle with which another thread can interrupt a read, or abort the connection.
    pub fn interrupter(&self) -> Interrupter {
        self.half.interrupter()
    }

    /// Makes a read that has waited this long fail with [`io::ErrorKind::TimedOut`], and lose nothing.
    pub fn set_read_timeout(&mut self, timeout: Option<Duration>) {
        self.timeout = timeout;
    }
}

impl BufRead for ByteReader {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        let rx = &mut self.half.rx;
        let mut timeout = to_timeout(self.timeout);
        // Even if there are unread bytes: in a forked child they lie in memory that the parent reuses.
        rx.end.common.fork_generation.check()?;
        while self.unread.is_empty() {
            // This fixes the deadline, so that a run of empty messages cannot restart the timeout.
            timeout.deadline();
            match rx.take(timeout)? {
                TryRecv::Message(received) => self.unread = Unread::new(rx, received),
                TryRecv::Empty => return Err(Error::TIMED_OUT.into()),
                TryRecv::Closed => break,
            }
        }
        Ok(self.unread.bytes(rx))
    }

    fn consume(&mut self, len: usize) {
        self.unread.consume(&mut self.half.rx, len);
    }
}

impl Read for ByteReader {
    fn read(&mut self, mut to: &mut [u8]) -> io::Result<usize> {
        if !to.is_empty() {
            self.fill_buf()?;
        }
        let room = to.len();
        let put = |bytes: &[u8]| to.write_all(bytes).expect("`drain` stays within `room`");
        Ok(self.unread.drain(&mut self.half.rx, room, put))
    }
}

/// The writing half of a [`ByteStream`]. Dropping it [finishes](Self::finish) it.
#[derive(Debug)]
pub struct ByteWriter {
    half: Sender,
    timeout: Option<Duration>,
}

impl ByteWriter {
    /// Writes a stream as `half`'s messages.
    pub fn new(half: Sender) -> Self {
        Self { half, timeout: None }
    }

    /// A handle with which another thread can interrupt a write or the close, or abort the connection.
    pub fn interrupter(&self) -> Interrupter {
        self.half.interrupter()
    }

    /// Makes a write that has waited this long fail with [`io::ErrorKind::TimedOut`], and send nothing.
    pub fn set_write_timeout(&mut self, timeout: Option<Duration>) {
        self.timeout = timeout;
    }

    /// Half-closes: the peer reads all that was written, and then the end. It never blocks.
    ///
    /// # Errors
    /// If the connection is known to have failed.
    pub fn finish(&mut self) -> Result<()> {
        self.half.finish()
    }

    /// Finishes and blocks, as [`Sender::close`] does.
    ///
    /// # Errors
    /// As for `Sender::close`.
    pub fn close(self) -> Result<()> {
        self.half.close()
    }
}

impl Write for ByteWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        Ok(write(&mut self.half.tx, parts, to_timeout(self.timeout))?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(self.half.flush()?)
    }
}

/// A connection as [`Read`], [`BufRead`] and [`Write`], for code that expects a socket.
///
/// Each side copies once, and [`BufRead`] not at all. Bytes that a write accepts arrive with no flush.
/// A read gives 0 only after the peer has finished in order: a crash or an abort is an error. The
/// peer may use messages instead, whose bounds and headers are then lost. A read that finds no memory
/// for a large one fails with [`io::ErrorKind::OutOfMemory`], loses nothing, and can be repeated.
///
/// ```
/// use ringway::{ByteStream, Connection};
/// use std::io::{Read, Write};
///
/// let (a, b) = Connection::pair("shm://")?;
/// let (mut a, mut b) = (ByteStream::new(a), ByteStream::new(b));
/// write!(a, "{} bytes", 7)?;
/// a.finish()?;
/// let mut text = String::new();
/// b.read_to_string(&mut text)?;
/// assert_eq!(text, "7 bytes");
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Debug)]
pub struct ByteStream {
    writer: ByteWriter,
    reader: ByteReader,
}

impl ByteStream {
    /// Treats `connection` as a stream from now on.
    pub fn new(connection: Connection) -> Self {
        let (tx, rx) = connection.into_halves();
        Self { writer: ByteWriter::new(tx), reader: ByteReader::new(rx) }
    }

    /// Splits into two owned halves, in the order of [`Connection::into_split`].
    pub fn into_split(self) -> (ByteWriter, ByteReader) {
        self.writer.half.tx.end.set_split(true);
        (self.writer, self.reader)
    }

    /// A handle with which another thread can interrupt a blocked call, or abort the connection.
    pub fn interrupter(&self) -> Interrupter {
        Interrupter::of_connection(&self.writer.half.tx.end, Scope::Connection)
    }

    /// See [`ByteReader::set_read_timeout`].
    pub fn set_read_timeout(&mut self, timeout: Option<Duration>) {
        self.reader.set_read_timeout(timeout);
    }

    /// See [`ByteWriter::set_write_timeout`].
    pub fn set_write_timeout(&mut self, timeout: Option<Duration>) {
        self.writer.set_write_timeout(timeout);
    }

    /// Half-closes, as [`ByteWriter::finish`] does. Reading goes on.
    ///
    /// # Errors
    /// If the connection is known to have failed.
    pub fn finish(&mut self) -> Result<()> {
        self.writer.finish()
    }

    /// Closes and blocks, as [`Connection::close`] does.
    ///
    /// # Errors
    /// As for `Connection::close`.
    pub fn close(self) -> Result<()> {
        drop(self.reader);
        self.writer.close()
    }

    /// Ends the connection at once; see [`Connection::abort`].
    pub fn abort(self) {
        self.writer.half.abort();
    }

    /// Like [`abort`](Self::abort), and tells the peer why; see
    /// [`Connection::abort_with`].
    pub fn abort_with(self, reason: &[u8]) {
        self.writer.half.abort_with(reason);
    }

    /// What the two ends agreed on, and the path that they use.
    pub fn info(&self) -> &Info {
        self.writer.half.info()
    }
}

impl Read for ByteStream {
    fn read(&mut self, to: &mut [u8]) -> io::Result<usize> {
        self.reader.read(to)
    }
}

impl BufRead for ByteStream {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.reader.fill_buf()
    }

    fn consume(&mut self, len: usize) {
        self.reader.consume(len);
    }
}

impl Write for ByteStream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.writer.write(bytes)
    }

    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        self.writer.write_vectored(parts)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.writer.flush()
    }
}
