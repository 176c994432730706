//! A seeded stream of messages that goes out by every send path and is checked, byte for byte, on
//! every receive path.
//!
//! Invariant: message `n` follows from the seed and `n` alone, so the receiver needs nothing from the
//! sender to tell a torn, doubled, lost or reordered one.

use std::io::{IoSlice, Write};
use std::sync::LazyLock;
use std::time::Duration;

use fastrand::Rng;
use ringway::{Buf, Connection, Error, ErrorKind, Pool, Receiver, Result, Sender, TryRecv};

/// Several times the default ring's limit, and small enough for 8 MiB of locked memory.
const LONGEST: usize = 512 << 10;
/// A message starts at one of this many offsets in `NOISE`: few enough for a core's cache.
const STARTS: usize = 64 << 10;
/// So short that timed calls expire all the time, which must lose nothing.
const TINY_TIMEOUT: Duration = Duration::from_micros(200);
/// Enough for reads to overlap, and at most 2 MiB of locked memory.
const BUFFERS_AHEAD: usize = 4;

static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut noise = vec![0; STARTS + LONGEST];
    Rng::with_seed(0).fill(&mut noise);
    noise
});

/// Up to 512 KiB of random bytes that follow from `seed`.
pub fn noise(seed: u64, len: usize) -> &'static [u8] {
    &NOISE[seed as usize % STARTS..][..len]
}

/// How long a stream's messages are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sizes {
    /// Under 128 bytes, but for one in 4,096.
    MostlySmall,
    /// From 0 bytes to 512 KiB, each power of two as likely as the next.
    Mixed,
    /// As `Mixed`, but under 16 KiB, so that a few of them never fill a TCP window.
    Short,
}

/// One direction's messages, and how far one end has got in them.
#[derive(Clone, Debug)]
pub struct Traffic {
    seed: u64,
    sizes: Sizes,
    pauses: bool,
    extra_paths: bool,
    rng: Rng,
    /// Messages sent, or received and checked.
    pub done: u64,
    /// The bytes of those messages.
    pub bytes: u64,
}

impl Traffic {
    /// The stream's start. Both ends give the same arguments.
    pub fn new(seed: u64, sizes: Sizes) -> Self {
        let rng = Rng::with_seed(seed);
        Self { seed, sizes, pauses: false, extra_paths: false, rng, done: 0, bytes: 0 }
    }

    /// Makes this end pause now and then, for long enough that the other falls asleep.
    #[must_use]
    pub fn with_pauses(self) -> Self {
        Self { pauses: true, ..self }
    }

    /// Makes this end also use long bursts, `flush`, `send_vectored` and `recv_into`. The last allocates a
    /// buffer for each message, so it does not suit a test that runs out of memory.
    #[must_use]
    pub fn with_extra_paths(self) -> Self {
        Self { extra_paths: true, ..self }
    }

    /// The message that comes next.
    #[inline]
    pub fn upcoming(&self) -> &'static [u8] {
        let bits =
            Rng::with_seed(self.seed ^ self.done.wrapping_mul(0x9e37_79b9_7f4a_7c15)).u64(..);
        let small = self.sizes == Sizes::MostlySmall && bits >> 52 != 0;
        let bound = if small { 128 } else { LONGEST >> ((bits >> 40 & 0xfff) % 20) };
        let bound = if self.sizes == Sizes::Short { bound.min(16 << 10) } else { bound };
        noise(bits, (bits >> 16) as usize & (bound - 1))
    }

    /// The message that comes next, which is counted as sent.
    pub fn take(&mut self) -> &'static [u8] {
        let message = self.upcoming();
        self.advance(message.len());
        message
    }

    /// Counts the upcoming message, which has `len` bytes, as sent.
    #[inline]
    pub fn advance(&mut self, len: usize) {
        self.done += 1;
        self.bytes += len as u64;
    }

    /// Panics unless `message` is the next one.
    #[inline]
    pub fn check(&mut self, message: &[u8]) {
        let wanted = self.upcoming();
        assert!(
            message == wanted,
            "message {} of seed {} has {} bytes and should have {}; the first wrong one is at {:?}",
            self.done,
            self.seed,
            message.len(),
            wanted.len(),
            message.iter().zip(wanted).position(|(got, wanted)| got != wanted),
        );
        self.advance(message.len());
    }

    /// Sleeps now and then, if this end [has pauses](Self::with_pauses).
    pub fn pause(&mut self) {
        if self.pauses && self.rng.u32(..1024) == 0 {
            std::thread::sleep(Duration::from_micros(self.rng.u64(..2000)));
        }
    }

    /// Sends until `total` messages have gone. After a shortage it can be called again.
    pub fn send_until(&mut self, tx: &mut Sender, total: u64) -> Result<()> {
        while self.done < total {
            self.pause();
            let path = self.rng.u8(..if self.extra_paths { 10 } else { 8 });
            if path == 0 {
                let mut batch = tx.batch();
                for _ in 0..self.rng.u64(1..=2048).min(total - self.done) {
                    let message = self.upcoming();
                    batch.send(message)?;
                    self.advance(message.len());
                }
                batch.flush()?;
                continue;
            }
            let run = match path {
                // These use pool buffers, which cost the most. Long runs of them would leave little time
                // for the others.
                6 | 7 => 2,
                // A burst that is long enough to share writes on every back end that does so.
                9 => 1024,
                _ => 64,
            };
            for _ in 0..self.rng.u64(1..=run).min(total - self.done) {
                let message = self.upcoming();
                send_by(path, tx, message)?;
                self.advance(message.len());
            }
            if self.extra_paths && self.rng.bool() {
                tx.flush()?;
            }
        }
        Ok(())
    }

    /// Receives and checks until at least `total` messages have come. Returns false if the sender
    /// finished before that. After a shortage it can be called again.
    pub fn receive_until(&mut self, rx: &mut Receiver, total: u64) -> Result<bool> {
        while self.done < total {
            self.pause();
            // Mixed with the count, so that the two ends do not choose in step.
            let path = (self.rng.u64(..) ^ self.done) % if self.extra_paths { 8 } else { 7 };
            let run = if matches!(path, 5 | 6) { 2 } else { 128 };
            let stop = total.min(self.done + self.rng.u64(1..=run));
            while self.done < stop {
                if !self.receive_by(path, rx)? {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    /// Receives and checks until the sender finishes or the connection fails.
    pub fn receive_all(&mut self, rx: &mut Receiver) -> Result<()> {
        self.receive_until(rx, u64::MAX).map(drop)
    }

    fn receive_by(&mut self, path: u64, rx: &mut Receiver) -> Result<bool> {
        let checked = match path {
            0 => rx.recv()?.map(|message| self.check(&message)),
            1 => rx.recv_ref()?.map(|message| self.check(&message)),
            2 => rx.drain(|message| self.check(message))?.map(drop),
            3 => match rx.try_recv()? {
                TryRecv::Empty => return self.receive_by(1, rx),
                found => found.message().map(|message| self.check(&message)),
            },
            4 => match rx.recv_timeout(TINY_TIMEOUT) {
                Err(error) if error.kind() == ErrorKind::TimedOut => return self.receive_by(0, rx),
                found => found?.map(|message| self.check(&message)),
            },
            6 => return self.receive_with_buffers_ahead(rx),
            7 => {
                let mut buffer = vec![0; self.upcoming().len()];
                rx.recv_into(&mut buffer)?.map(|len| self.check(&buffer[..len]))
            }
            // An earlier call has begun to fetch this payload, so it is too late to choose a
            // landing buffer.
            _ if rx.is_arriving() => return self.receive_by(0, rx),
            _ => {
                let Some(len) = rx.peek()?.map(|preview| preview.len) else { return Ok(false) };
                // A receive that failed for a shortage has left its landing buffer behind.
                // `is_arriving` above misses that once the peer is lost.
                drop(rx.take_landing());
                // Waiting for the pool would wait for the peer to read, and it may be doing the same.
                match rx.pool().try_alloc(len) {
                    Ok(buf) => rx.land_in(buf)?,
                    Err(error) if is_shortage(&error) => {}
                    Err(error) => return Err(error),
                }
                return self.receive_by(0, rx);
            }
        };
        Ok(checked.is_some())
    }

    /// Gives buffers for the next few messages, and receives those that have arrived. It leaves no
    /// buffer with `rx`, and holds none while it waits for the peer to send.
    fn receive_with_buffers_ahead(&mut self, rx: &mut Receiver) -> Result<bool> {
        if rx.peek()?.is_none() {
            return Ok(false);
        }
        // A receive that failed for a shortage may have left the buffer of `land_in` behind.
        drop(rx.take_landing());
        let mut later = self.clone();
        for _ in 0..BUFFERS_AHEAD {
            let len = later.upcoming().len();
            later.advance(len);
            match rx.pool().try_alloc(len) {
                Ok(buf) => rx.land_ahead(buf)?,
                Err(error) if is_shortage(&error) => break,
                Err(error) => return Err(error),
            }
        }
        let received = self.receive_arrived(rx, later.done);
        while rx.take_landing().is_some() {}
        received.map(|()| true)
    }

    /// Receives the messages that have arrived, until `total` have come.
    fn receive_arrived(&mut self, rx: &mut Receiver, total: u64) -> Result<()> {
        while self.done < total && rx.try_peek()?.message().is_some() {
            self.receive_by(0, rx)?;
        }
        Ok(())
    }
}

/// Whether a call failed for want of something that may come back, and left its connection working.
pub fn is_shortage(error: &Error) -> bool {
    use ErrorKind::{LockedMemory, PoolExhausted, ResourceLimit};
    matches!(error.kind(), LockedMemory | PoolExhausted | ResourceLimit)
}

/// A buffer of `pool` with a copy of `bytes`.
pub fn pooled(pool: &Pool, bytes: &[u8]) -> Result<Buf> {
    let mut buf = pool.alloc(bytes.len())?;
    buf.copy_from_slice(bytes);
    Ok(buf)
}

fn send_by(path: u8, tx: &mut Sender, message: &[u8]) -> Result<()> {
    let (head, tail) = message.split_at(message.len() / 3);
    let first_try = match path {
        1 | 9 => return tx.send(message),
        2 => {
            let mut slot = tx.reserve(message.len())?;
            slot.copy_from_slice(message);
            return slot.send();
        }
        3 => {
            let mut writer = tx.writer();
            writer.write_all(head)?;
            writer.write_all(tail)?;
            return writer.send();
        }
        4 => tx.try_send(message),
        5 => tx.send_timeout(message, TINY_TIMEOUT),
        6 => return Ok(tx.send_buf(pooled(tx.pool(), message)?)?),
        7 => return tx.send_shared(&[], &pooled(tx.pool(), message)?.freeze()).map(drop),
        _ => return tx.send_vectored(&[head, &[], tail].map(IoSlice::new)),
    };
    match first_try {
        Err(error) if matches!(error.kind(), ErrorKind::Full | ErrorKind::TimedOut) => {
            tx.send(message)
        }
        sent => sent,
    }
}

/// Has both ends send `total` messages of `stream` while they read the other's, and then close.
pub fn flood_both_ways((a, b): (Connection, Connection), stream: &Traffic, total: u64) {
    std::thread::scope(|scope| {
        for (mut tx, mut rx) in [a.into_split(), b.into_split()] {
            let mut sent = stream.clone();
            let mut got = stream.clone();
            scope.spawn(move || sent.send_until(&mut tx, total).and_then(|()| tx.close()).unwrap());
            scope.spawn(move || {
                got.receive_all(&mut rx).unwrap();
                assert_eq!(got.done, total);
            });
        }
    });
}
