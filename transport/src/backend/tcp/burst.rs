//! Telling a burst of sends, which should share writes, from messages that somebody is waiting for.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use crate::sys::linux::speed::scaled;

/// The sends at the start of a burst that are written at once: enough for a message in a few parts.
const IMMEDIATE_SENDS: u32 = 4;

/// A longer time between two sends of a thread ends a burst. It is that of two or three writes, so a slower
/// sender would gain little from sharing them.
const PAUSE: Duration = Duration::from_micros(10);

/// A connection's burst goes on while it has a send in one of this many rounds. With a smaller share of a
/// busy thread's sends it would gain little from sharing writes.
const MAX_ROUNDS_BETWEEN: u64 = 64;

/// The greatest `Burst::delay_factor`, which keeps the end of a burst under 2 ms.
const MAX_DELAY_FACTOR: u64 = 16;

/// The sends of one thread, on all connections. A thread that feeds several of them spends the time between
/// one's sends on the others, and that is no pause.
struct ThreadSends {
    /// A round ends when a connection sends for the second time in it. A pause skips `MAX_ROUNDS_BETWEEN`
    /// rounds.
    round: Cell<u64>,
    /// How many connections have sent in this round, and how many did in the last.
    round_len: Cell<u64>,
    last_round_len: Cell<u64>,
    /// When the last send or write ended.
    last_active: Cell<Option<Instant>>,
}

impl ThreadSends {
    #[inline]
    fn start_round(&self, step: u64) {
        self.round.set(self.round.get() + step);
        self.last_round_len.set(self.round_len.take());
    }
}

thread_local! {
    static THREAD_SENDS: ThreadSends = const {
        ThreadSends { round: Cell::new(0), round_len: Cell::new(0), last_round_len: Cell::new(0), last_active: Cell::new(None) }
    };
}

/// Ends this thread's bursts, since it waits for input. That may be the reply to its last send, on another
/// connection, and come in less than `PAUSE`.
#[inline]
pub(crate) fn end_bursts() {
    THREAD_SENDS.with(|thread| thread.last_active.set(None));
}

/// The sending half's count of its current burst.
pub(super) struct Burst {
    sends: u32,
    pause: Duration,
    /// The `ThreadSends::round` of this half's last send.
    round: u64,
}

impl Burst {
    pub(super) fn new() -> Self {
        Self { sends: 0, pause: scaled(PAUSE), round: 0 }
    }

    /// Counts a send, and returns whether it comes late enough in a burst to be deferred. `is_first` is the
    /// result of `SendingThread::record_send`.
    #[inline]
    pub(super) fn count_send(&mut self, now: Instant, is_first: bool) -> bool {
        THREAD_SENDS.with(|thread| {
            if thread.last_active.replace(Some(now)).is_none_or(|last| now > last + self.pause) {
                thread.start_round(MAX_ROUNDS_BETWEEN + 1);
            } else if self.round == thread.round.get() {
                thread.start_round(1);
            }
            thread.round_len.set(thread.round_len.get() + 1);
            if is_first || thread.round.get().wrapping_sub(self.round) > MAX_ROUNDS_BETWEEN {
                self.sends = 0;
            }
            self.round = thread.round.get();
        });
        self.sends = self.sends.saturating_add(1);
        self.sends > IMMEDIATE_SENDS
    }

    /// By what factor the last send may be deferred for longer than usual. A write to each of the thread's
    /// other connections can take all of the usual time, and then no write would be shared. The factor grows
    /// with the burst, so that the end of a short one stays prompt.
    #[inline]
    pub(super) fn delay_factor(&self) -> u32 {
        let connections = THREAD_SENDS.with(|thread| thread.last_round_len.get());
        connections.min((self.sends / IMMEDIATE_SENDS).into()).clamp(1, MAX_DELAY_FACTOR) as u32
    }

    /// The time until `now` went into a write or another system call, and was no pause.
    #[inline]
    pub(super) fn record_write(&self, now: Instant) {
        THREAD_SENDS.with(|thread| thread.last_active.set(Some(now)));
    }
}

/// The thread that has sent and not read the socket since, if any.
///
/// A thread that turns to reading has ended its burst, and may be waiting for the reply. A read by another
/// thread says nothing of the kind, and in a two-way stream it would end every burst at once. This is only a
/// hint, so its accesses are relaxed.
#[derive(Default)]
pub(super) struct SendingThread(AtomicUsize);

impl SendingThread {
    const NONE: usize = 0;

    /// Records a send by this thread. Returns whether it is the first since this thread's last read.
    #[inline]
    pub(super) fn record_send(&self) -> bool {
        let is_first = !self.is_current();
        if is_first {
            self.0.store(current_thread(), Ordering::Relaxed);
        }
        is_first
    }

    /// Records a read by this thread. Returns whether it has sent since its last read.
    #[inline]
    pub(super) fn record_read(&self) -> bool {
        let has_sent = self.is_current();
        if has_sent {
            self.0.store(Self::NONE, Ordering::Relaxed);
        }
        has_sent
    }

    #[inline]
    fn is_current(&self) -> bool {
        self.0.load(Ordering::Relaxed) == current_thread()
    }
}

/// A number that no other running thread has. A `ThreadId` does not fit in an atomic.
#[inline]
fn current_thread() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many of 100 sends are deferred if they come `gap` apart.
    fn deferred(burst: &mut Burst, now: &mut Instant, gap: Duration) -> usize {
        let mut send = || {
            *now += gap;
            burst.count_send(*now, false)
        };
        (0..100).filter(|_| send()).count()
    }

    #[test]
    fn only_the_later_sends_of_a_burst_are_deferred() {
        let mut now = Instant::now();
        let mut burst = Burst::new();
        let pause = burst.pause;
        assert_eq!(deferred(&mut burst, &mut now, pause / 2), 96);

        now += 5 * pause;
        burst.record_write(now);
        assert_eq!(deferred(&mut burst, &mut now, pause / 2), 100, "a slow write is no pause");

        assert!(!burst.count_send(now, true));
        assert_eq!(deferred(&mut burst, &mut now, pause / 2), 97);
        assert_eq!(deferred(&mut burst, &mut now, 2 * pause), 0);
    }

    #[test]
    fn sends_to_other_connections_are_no_pause_unless_one_gets_few_of_them() {
        let mut now = Instant::now();
        let mut bursts = [(); 16].map(|()| Burst::new());
        let gap = bursts[0].pause / 2;
        let mut deferred_in_round = |bursts: &mut [Burst]| {
            let mut send = |burst: &mut Burst| {
                now += gap;
                usize::from(burst.count_send(now, false))
            };
            bursts.iter_mut().map(&mut send).sum::<usize>()
        };
        assert_eq!([(); 6].map(|()| deferred_in_round(&mut bursts)), [0, 0, 0, 0, 16, 16]);
        assert_eq!(bursts[0].delay_factor(), 1);
        for _ in 0..100 {
            deferred_in_round(&mut bursts);
        }
        assert_eq!(bursts[0].delay_factor(), 16);
        for _ in 0..=MAX_ROUNDS_BETWEEN {
            deferred_in_round(&mut bursts[..1]);
        }
        assert_eq!(bursts[0].delay_factor(), 1);
        assert_eq!(deferred_in_round(&mut bursts), 1);
    }

    #[test]
    fn only_a_read_by_the_sending_thread_ends_a_burst() {
        let sending = SendingThread::default();
        assert!(sending.record_send());
        std::thread::scope(|scope| _ = scope.spawn(|| assert!(!sending.record_read())));
        assert!(!sending.record_send());
        assert!(sending.record_read() && !sending.record_read());
        assert!(sending.record_send());
    }
}
