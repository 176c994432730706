//! Telling a burst of sends, which should share writes, from messages that somebody is waiting for.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use crate::sys::linux::speed::scaled;

/// The sends at the start of a burst that are written at once: enough for a message in a few parts.
const IMMEDIATE_SENDS: u32 = 4;

/// A longer time between two sends ends a burst. It is that of two or three writes, so a slower sender would
/// gain little from sharing them.
const PAUSE: Duration = Duration::from_micros(10);

/// The sending half's count of its current burst.
pub(super) struct Burst {
    sends: u32,
    pause: Duration,
    /// When the last send or write ended.
    last_active: Instant,
}

impl Burst {
    pub(super) fn new(now: Instant) -> Self {
        Self { sends: 0, pause: scaled(PAUSE), last_active: now }
    }

    /// Counts a send, and returns whether it comes late enough in a burst to be deferred.
    #[inline]
    pub(super) fn count_send(&mut self, now: Instant, has_received: bool) -> bool {
        if has_received || now > self.last_active + self.pause {
            self.sends = 0;
        }
        self.last_active = now;
        self.sends = self.sends.saturating_add(1);
        self.sends > IMMEDIATE_SENDS
    }

    /// The time until `now` went into a write or another system call, and was no pause.
    #[inline]
    pub(super) fn record_write(&mut self, now: Instant) {
        self.last_active = now;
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
        let mut burst = Burst::new(now);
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
    fn only_a_read_by_the_sending_thread_ends_a_burst() {
        let sending = SendingThread::default();
        assert!(sending.record_send());
        std::thread::scope(|scope| _ = scope.spawn(|| assert!(!sending.record_read())));
        assert!(!sending.record_send());
        assert!(sending.record_read() && !sending.record_read());
        assert!(sending.record_send());
    }
}
