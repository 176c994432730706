//! Every interleaving of publish, release and sleep/wake, on the crate's real code. A lost wake-up
//! shows as a deadlock, and an unordered payload access as a causality violation.

use std::sync::Arc;
use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release};

use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicU64, fence};
use loom::sync::{Condvar, Mutex};
use loom::thread;
use ringway_ring::{
    Bell, Completions, Half, Header, Kind, Look, Memory, Reader, Sleep, Sleepers, Space, WakeOn,
    Wakeups, Writer,
};

/// Room for two frames of 16 bytes and the next header, so the third message wraps.
const SIZE: usize = 48;
/// The offset of the reader's cursor. The two bells follow it.
const CURSOR: usize = SIZE;
const BELLS: [Bell; 2] = [Bell::at(SIZE + 8), Bell::at(SIZE + 16)];

fn model(preemptions: usize, body: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.check(body);
}

/// How an end waits for the other.
#[derive(Clone, Copy, PartialEq)]
enum Wait {
    Spin,
    Sleep,
}

#[derive(Clone, Copy, PartialEq)]
enum Urgency {
    Ordinary,
    Urgent,
}

/// A model of an eventfd, which stays readable until it is waited on.
#[derive(Default)]
struct EventFd {
    is_readable: Mutex<bool>,
    changed: Condvar,
}

impl EventFd {
    fn raise(&self) {
        *self.is_readable.lock().unwrap() = true;
        self.changed.notify_all();
    }

    fn wait(&self) {
        let mut is_readable = self.is_readable.lock().unwrap();
        while !*is_readable {
            is_readable = self.changed.wait(is_readable).unwrap();
        }
        *is_readable = false;
    }
}

#[derive(Default)]
struct Ring {
    words: [AtomicU64; SIZE / 8 + 3],
    payloads: [UnsafeCell<u64>; SIZE / 16],
    eventfds: [EventFd; 2],
}

// SAFETY: loom checks every access to the cells.
unsafe impl Sync for Ring {}

impl Memory for Ring {
    fn load(&self, offset: usize, order: Ordering) -> u64 {
        self.words[offset / 8].load(order)
    }
    fn store(&self, offset: usize, value: u64, order: Ordering) {
        self.words[offset / 8].store(value, order);
    }
    fn swap(&self, offset: usize, value: u64, order: Ordering) -> u64 {
        self.words[offset / 8].swap(value, order)
    }
    fn fence(&self) {
        fence(Ordering::SeqCst);
    }
}

impl Ring {
    fn wait_until(
        &self,
        half: Half,
        wait: Wait,
        wake_on: WakeOn,
        mut is_ready: impl FnMut() -> bool,
    ) {
        while !is_ready() {
            if wait == Wait::Spin {
                thread::yield_now();
                continue;
            }
            BELLS[half as usize].arm(self, Sleep::Polling, wake_on);
            if is_ready() {
                return;
            }
            self.eventfds[half as usize].wait();
        }
    }

    fn wake(&self, half: Half, urgency: Urgency) {
        if BELLS[half as usize].ring(self, urgency == Urgency::Urgent).is_some() {
            self.eventfds[half as usize].raise();
        }
    }

    fn write(&self, count: u64, batch: u64, wait: Wait) {
        let mut writer = Writer::default();
        let mut space = Space::polled(SIZE);
        for serial in 1..=count {
            self.wait_until(Half::Send, wait, WakeOn::Anything, || {
                space.free_to(&writer, self.load(CURSOR, Acquire)).unwrap();
                if space.should_wrap(&writer, 16) {
                    writer.terminate(self, Kind::Pad);
                    space.wrap(&mut writer);
                }
                space.widen(&mut writer, 16)
            });
            // SAFETY: loom checks the access.
            self.payloads[writer.offset() / 16].with_mut(|cell| unsafe { *cell = serial });
            writer.commit(self, Header::new(Kind::Data, 8));
            if serial % batch == 0 || serial == count {
                writer.publish(self);
                self.wake(Half::Receive, Urgency::Ordinary);
            }
        }
    }

    fn read(&self, count: u64, wait: Wait) {
        let mut reader = Reader::default();
        let mut lap = 0;
        let mut next = 1;
        while next <= count {
            self.wait_until(Half::Receive, wait, WakeOn::Anything, || !reader.is_blank(self));
            match reader.look(self) {
                Look::Frame(Kind::Data, header) => {
                    let cell = &self.payloads[reader.advance(header).start / 16];
                    // SAFETY: loom checks the access.
                    assert_eq!(cell.with(|cell| unsafe { *cell }), next);
                    next += 1;
                }
                Look::Frame(Kind::Pad, _) => {
                    lap += SIZE as u64;
                    reader.open(0..SIZE, 32);
                }
                Look::Pause => {
                    if reader.offset() > 0 {
                        self.store(CURSOR, lap + reader.offset() as u64, Release);
                        self.wake(Half::Send, Urgency::Ordinary);
                    }
                    reader.open(reader.offset()..SIZE, 32);
                }
                other => panic!("{other:?}"),
            }
        }
    }
}

fn stream(batch: u64, writer_wait: Wait, reader_wait: Wait) {
    model(2, move || {
        let ring = Arc::new(Ring::default());
        let writer_ring = ring.clone();
        let writer = thread::spawn(move || writer_ring.write(3, batch, writer_wait));
        ring.read(3, reader_wait);
        writer.join().unwrap();
    });
}

#[test]
fn a_spinning_writer_wakes_a_sleeping_reader() {
    stream(1, Wait::Spin, Wait::Sleep);
}

#[test]
fn a_spinning_reader_wakes_a_sleeping_writer() {
    stream(1, Wait::Sleep, Wait::Spin);
}

#[test]
fn two_sleepers_wake_each_other() {
    stream(1, Wait::Sleep, Wait::Sleep);
}

#[test]
fn a_batch_is_published_whole_by_its_first_header() {
    stream(2, Wait::Sleep, Wait::Sleep);
}

#[test]
fn an_urgent_event_wakes_a_sleeper_that_ignores_the_rest() {
    model(4, || {
        let ring = Arc::new(Ring::default());
        let writer_ring = ring.clone();
        let writer = thread::spawn(move || {
            writer_ring.wake(Half::Receive, Urgency::Ordinary);
            writer_ring.store(CURSOR, 1, Relaxed);
            writer_ring.wake(Half::Receive, Urgency::Urgent);
        });
        ring.wait_until(Half::Receive, Wait::Sleep, WakeOn::Urgent, || {
            ring.load(CURSOR, Relaxed) == 1
        });
        writer.join().unwrap();
    });
}

/// A completion queue as verbs defines it: arming is one-shot, and covers later entries alone.
#[derive(Default)]
struct CqState {
    /// Each completion's half, and whether the completion is urgent.
    queue: Vec<(Half, bool)>,
    armed: Option<WakeOn>,
    has_event: bool,
    /// Whether the eventfd of each half is readable.
    raised: [bool; 2],
}

#[derive(Default)]
struct Duplex {
    cq: Mutex<CqState>,
    readable: Condvar,
    /// The sleepers, and which halves have had a completion.
    handler: Mutex<(Sleepers, [bool; 2])>,
}

/// The completion queue, as seen by a thread that holds `Duplex::handler`.
struct LockedCq<'a> {
    duplex: &'a Duplex,
    has_completed: &'a mut [bool; 2],
}

impl Completions for LockedCq<'_> {
    fn take_events(&mut self) {
        self.duplex.cq.lock().unwrap().has_event = false;
    }
    fn request_event(&mut self, wake_on: WakeOn) {
        self.duplex.cq.lock().unwrap().armed = Some(wake_on);
    }
    fn reap(&mut self) -> Wakeups {
        let mut wakeups = Wakeups::default();
        for (half, urgent) in self.duplex.cq.lock().unwrap().queue.drain(..) {
            self.has_completed[half as usize] = true;
            wakeups.send |= half == Half::Send;
            wakeups.receive |= half == Half::Receive;
            wakeups.urgent |= urgent;
        }
        wakeups
    }
    fn signal(&mut self, half: Half, raised: bool) {
        self.duplex.cq.lock().unwrap().raised[half as usize] = raised;
        self.duplex.readable.notify_all();
    }
}

impl Duplex {
    fn complete(&self, half: Half, urgent: bool) {
        let mut cq = self.cq.lock().unwrap();
        cq.queue.push((half, urgent));
        if cq.armed.is_some_and(|wake_on| urgent || wake_on == WakeOn::Anything) {
            cq.armed = None;
            cq.has_event = true;
            self.readable.notify_all();
        }
    }

    fn wait(&self, half: Half, wake_on: WakeOn) {
        loop {
            {
                let (sleepers, has_completed) = &mut *self.handler.lock().unwrap();
                sleepers.arm(&mut LockedCq { duplex: self, has_completed }, half, wake_on);
                if has_completed[half as usize] {
                    return sleepers.disarm(half);
                }
            }
            let mut cq = self.cq.lock().unwrap();
            while !cq.has_event && !cq.raised[half as usize] {
                cq = self.readable.wait(cq).unwrap();
            }
        }
    }
}

/// Who polls the completion queue.
#[derive(Clone, Copy, PartialEq)]
enum PolledBy {
    Halves,
    ThirdThreadToo,
}

/// Both halves wait, the receiving one for `wake_on`, and their completions arrive in `order`.
fn duplex(wake_on: WakeOn, order: [Half; 2], polled_by: PolledBy) {
    model(2, move || {
        let duplex = Arc::new(Duplex::default());
        let halves =
            [(Half::Send, WakeOn::Anything), (Half::Receive, wake_on)].map(|(half, wake_on)| {
                let duplex = duplex.clone();
                thread::spawn(move || duplex.wait(half, wake_on))
            });
        for half in order {
            duplex.complete(half, half == Half::Receive && wake_on == WakeOn::Urgent);
            if polled_by == PolledBy::ThirdThreadToo {
                let (sleepers, has_completed) = &mut *duplex.handler.lock().unwrap();
                sleepers.reap(&mut LockedCq { duplex: &duplex, has_completed }, None);
            }
        }
        for half in halves {
            half.join().unwrap();
        }
    });
}

#[test]
fn two_halves_on_one_queue_both_wake() {
    duplex(WakeOn::Anything, [Half::Send, Half::Receive], PolledBy::Halves);
    duplex(WakeOn::Anything, [Half::Receive, Half::Send], PolledBy::Halves);
}

#[test]
fn an_urgent_sleeper_does_not_narrow_the_other_half_s_request() {
    duplex(WakeOn::Urgent, [Half::Receive, Half::Send], PolledBy::Halves);
}

#[test]
fn a_third_thread_that_polls_the_queue_wakes_both_halves() {
    duplex(WakeOn::Anything, [Half::Send, Half::Receive], PolledBy::ThirdThreadToo);
}
