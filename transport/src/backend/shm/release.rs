//! The release word, by which a receiver tells the sender that it is done with a zero-copy buffer.
//!
//! Each buffer in flight has a slot, and each slot has one bit in the word at [`RELEASED`]. The receiver
//! flips that bit to release the buffer. The sender compares the word with the value that it last saw,
//! and so never writes the word's cache line. A bit cannot flip twice between two of the sender's
//! loads, since the sender uses a slot again only after it has seen the slot's release.
//!
//! Invariants: the receiver's reads of a buffer happen before the sender reuses the buffer. A sender
//! that arms its `Bell` and then calls [`take_released`] either sees a release or is woken for it.
//!
//! The memory's type is a parameter, so that the tests below run this same code under loom.

use std::sync::atomic::Ordering;

use ringway_ring::{Half, Memory, Sleep};

use super::lane::{LaneWords, RELEASED, bell};

/// What the release word needs beyond [`Memory`].
pub(super) trait FetchXor: Memory {
    /// Flips `bits` in the word at `offset`, atomically.
    fn fetch_xor(&self, offset: usize, bits: u64, order: Ordering);
}

impl FetchXor for LaneWords {
    #[inline]
    fn fetch_xor(&self, offset: usize, bits: u64, order: Ordering) {
        self.word(offset).fetch_xor(bits, order);
    }
}

/// Releases the buffer in `slot`, from any thread of the receiver. If the sender sleeps, returns how
/// the caller must wake it.
#[inline]
#[must_use]
pub(super) fn release_slot(words: &impl FetchXor, slot: u8) -> Option<Sleep> {
    // Pairs with the acquire load in `take_released`.
    words.fetch_xor(RELEASED, 1 << slot, Ordering::Release);
    // A release wakes the sender whatever its `WakeOn`.
    let is_urgent = true;
    bell(Half::Send).ring(words, is_urgent)
}

/// For the sender: returns one bit for each slot that was released since the last call. `last_seen`
/// starts at zero, and holds the release word between calls.
#[inline]
pub(super) fn take_released(words: &impl Memory, last_seen: &mut u64) -> u64 {
    // Pairs with the release `fetch_xor` in `release_slot`.
    let word = words.load(RELEASED, Ordering::Acquire);
    let released = word ^ *last_seen;
    *last_seen = word;
    released
}

/// Interleavings of a sender and the receiver's threads. A missed release shows as a deadlock, and a
/// buffer that is reused too early as a causality violation.
#[cfg(test)]
#[allow(unsafe_code)]
mod tests {
    use std::sync::Arc;

    use loom::cell::UnsafeCell;
    use loom::sync::atomic::{AtomicU64, fence};
    use loom::sync::{Condvar, Mutex};
    use loom::thread::{self, JoinHandle};
    use ringway_ring::{Bell, WakeOn};

    use super::*;

    /// One direction's shared memory, with a mutex and a condition variable in place of the kernel.
    #[derive(Default)]
    struct Model {
        release_word: AtomicU64,
        sender_wake_word: AtomicU64,
        /// The sender's buffer in each slot.
        buffers: [UnsafeCell<u64>; 2],
        /// Its lock also stands for the kernel's lock of the futex.
        is_socket_readable: Mutex<bool>,
        woken: Condvar,
    }

    // SAFETY: loom checks every access to the cells.
    unsafe impl Sync for Model {}

    impl Memory for Model {
        /// A relaxed load and then a fence, as in `SharedWords`.
        fn load(&self, offset: usize, order: Ordering) -> u64 {
            let value = self.word(offset).load(Ordering::Relaxed);
            if order != Ordering::Relaxed {
                fence(order);
            }
            value
        }

        /// A swap, since loom does not order a plain store against another thread's swap. It would let
        /// a late waker's swap overwrite an `arm` without reading it, which no atomic swap can do. The
        /// bell's stores are relaxed, so this swap adds no synchronisation.
        fn store(&self, offset: usize, value: u64, order: Ordering) {
            self.word(offset).swap(value, order);
        }

        fn swap(&self, offset: usize, value: u64, order: Ordering) -> u64 {
            self.word(offset).swap(value, order)
        }

        fn fence(&self) {
            fence(Ordering::SeqCst);
        }
    }

    impl FetchXor for Model {
        fn fetch_xor(&self, offset: usize, bits: u64, order: Ordering) {
            self.word(offset).fetch_xor(bits, order);
        }
    }

    impl Model {
        fn word(&self, offset: usize) -> &AtomicU64 {
            if offset == RELEASED {
                return &self.release_word;
            }
            assert_eq!(offset, bell(Half::Send).offset());
            &self.sender_wake_word
        }

        /// Writes to the socket, or wakes the futex.
        fn wake_sender(&self, sleep: Sleep) {
            let mut is_readable = self.is_socket_readable.lock().unwrap();
            if sleep == Sleep::Polling {
                *is_readable = true;
            }
            self.woken.notify_all();
        }

        /// Waits for the socket, or on the futex.
        fn block_sender(&self, sleep: Sleep, wake_on: WakeOn) {
            let mut is_readable = self.is_socket_readable.lock().unwrap();
            match sleep {
                Sleep::Polling => {
                    while !*is_readable {
                        is_readable = self.woken.wait(is_readable).unwrap();
                    }
                    *is_readable = false;
                }
                Sleep::Blocked => {
                    let armed = u64::from(Bell::word(sleep, wake_on));
                    if self.sender_wake_word.load(Ordering::Relaxed) == armed {
                        drop(self.woken.wait(is_readable).unwrap());
                    }
                }
            }
        }
    }

    /// How the sender waits for a release.
    #[derive(Clone, Copy)]
    enum Wait {
        Spin,
        Sleep(Sleep, WakeOn),
    }

    struct Sender {
        model: Arc<Model>,
        wait: Wait,
        last_seen: u64,
        receivers: Vec<JoinHandle<()>>,
    }

    impl Sender {
        fn write(&self, slot: u8, value: u64) {
            // SAFETY: loom checks the access.
            self.model.buffers[usize::from(slot)].with_mut(|buffer| unsafe { *buffer = value });
        }

        /// Fills a buffer, and has a new thread read and release it. The spawn publishes the buffer,
        /// as a descriptor in the ring does.
        fn send(&mut self, slot: u8, value: u64) {
            self.write(slot, value);
            let model = self.model.clone();
            self.receivers.push(thread::spawn(move || {
                // SAFETY: loom checks the access.
                let read = model.buffers[usize::from(slot)].with(|buffer| unsafe { *buffer });
                assert_eq!(read, value);
                if let Some(sleep) = release_slot(&*model, slot) {
                    model.wake_sender(sleep);
                }
            }));
        }

        /// Returns the slots that were released, once there are any. It arms, checks and blocks in
        /// the same order as `conn::wait`.
        fn wait_for_release(&mut self) -> u64 {
            let model = &*self.model;
            loop {
                if let Wait::Sleep(sleep, wake_on) = self.wait {
                    bell(Half::Send).arm(model, sleep, wake_on);
                }
                let released = take_released(model, &mut self.last_seen);
                if released != 0 {
                    bell(Half::Send).disarm(model);
                    return released;
                }
                match self.wait {
                    Wait::Spin => thread::yield_now(),
                    Wait::Sleep(sleep, wake_on) => model.block_sender(sleep, wake_on),
                }
            }
        }
    }

    fn check(wait: Wait, scenario: fn(&mut Sender)) {
        let mut builder = loom::model::Builder::new();
        builder.preemption_bound = Some(3);
        builder.check(move || {
            let model = Arc::default();
            let mut sender = Sender { model, wait, last_seen: 0, receivers: Vec::new() };
            scenario(&mut sender);
            // A join orders the receiver's reads too, so it must come after every reuse.
            for receiver in sender.receivers {
                receiver.join().unwrap();
            }
        });
    }

    /// The slot's bit goes to one, and back to zero.
    fn use_one_slot_twice(sender: &mut Sender) {
        for value in [1, 2] {
            sender.send(0, value);
            assert_eq!(sender.wait_for_release(), 0b01);
        }
        sender.write(0, 3);
    }

    /// Two threads release a buffer each, and the sender reuses each buffer as soon as it may.
    fn use_two_slots_at_once(sender: &mut Sender) {
        sender.send(0, 1);
        sender.send(1, 2);
        let mut in_flight = 0b11;
        while in_flight != 0 {
            let released = sender.wait_for_release();
            assert_eq!(released & !in_flight, 0, "a release was reported twice");
            in_flight &= !released;
            for slot in [0, 1] {
                if released & (1 << slot) != 0 {
                    sender.write(slot, 3);
                }
            }
        }
    }

    #[test]
    fn the_receiver_s_reads_happen_before_the_sender_reuses_a_buffer() {
        check(Wait::Spin, use_one_slot_twice);
        check(Wait::Spin, use_two_slots_at_once);
    }

    #[test]
    fn a_sender_that_sleeps_on_the_futex_misses_no_release() {
        let wait = Wait::Sleep(Sleep::Blocked, WakeOn::Anything);
        check(wait, use_one_slot_twice);
        check(wait, use_two_slots_at_once);
    }

    #[test]
    fn a_sender_that_sleeps_on_the_socket_misses_no_release() {
        let wait = Wait::Sleep(Sleep::Polling, WakeOn::Anything);
        check(wait, use_one_slot_twice);
        check(wait, use_two_slots_at_once);
    }

    #[test]
    fn a_release_wakes_a_sender_that_waits_only_for_urgent_events() {
        check(Wait::Sleep(Sleep::Blocked, WakeOn::Urgent), use_one_slot_twice);
    }
}
