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
const CURSOR: usize = SIZE;
const BELLS: [Bell; 2] = [Bell::at(SIZE + 8), Bell::at(SIZE + 16)];

fn model(preemptions: usize, body: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    builder.check(body);
}

/// A descriptor that stays readable until it is waited on.
#[derive(Default)]
struct Signal(Mutex<bool>, Condvar);

impl Signal {
    fn raise(&self) {
        *self.0.lock().unwrap() = true;
        self.1.notify_all();
    }

    fn wait(&self) {
        let mut raised = self.0.lock().unwrap();
        while !std::mem::take(&mut *raised) {
            raised = self.1.wait(raised).unwrap();
        }
    }
}

#[derive(Default)]
struct Ring {
    words: [AtomicU64; SIZE / 8 + 3],
    payloads: [UnsafeCell<u64>; SIZE / 16],
    signals: [Signal; 2],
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
    fn until(&self, half: Half, sleeps: bool, wake_on: WakeOn, mut ready: impl FnMut() -> bool) {
        while !ready() {
            if !sleeps {
                thread::yield_now();
                continue;
            }
            BELLS[half as usize].arm(self, Sleep::Polling, wake_on);
            if ready() {
                return;
            }
            self.signals[half as usize].wait();
        }
    }

    fn wake(&self, half: Half, urgent: bool) {
        if BELLS[half as usize].ring(self, urgent).is_some() {
            self.signals[half as usize].raise();
        }
    }

    fn write(&self, count: u64, batch: u64, sleeps: bool) {
        let (mut writer, mut space) = (Writer::default(), Space::polled(SIZE));
        for serial in 1..=count {
            self.until(Half::Send, sleeps, WakeOn::Anything, || {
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
                self.wake(Half::Receive, false);
            }
        }
    }

    fn read(&self, count: u64, sleeps: bool) {
        let (mut reader, mut lap, mut next) = (Reader::default(), 0, 1);
        while next <= count {
            self.until(Half::Receive, sleeps, WakeOn::Anything, || !reader.is_blank(self));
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
                        self.wake(Half::Send, false);
                    }
                    reader.open(reader.offset()..SIZE, 32);
                }
                other => panic!("{other:?}"),
            }
        }
    }
}

fn stream(batch: u64, writer_sleeps: bool, reader_sleeps: bool) {
    model(2, move || {
        let ring = Arc::new(Ring::default());
        let theirs = ring.clone();
        let writer = thread::spawn(move || theirs.write(3, batch, writer_sleeps));
        ring.read(3, reader_sleeps);
        writer.join().unwrap();
    });
}

#[test]
fn a_spinning_writer_wakes_a_sleeping_reader() {
    stream(1, false, true);
}

#[test]
fn a_spinning_reader_wakes_a_sleeping_writer() {
    stream(1, true, false);
}

#[test]
fn two_sleepers_wake_each_other() {
    stream(1, true, true);
}

#[test]
fn a_batch_is_published_whole_by_its_first_header() {
    stream(2, true, true);
}

#[test]
fn an_urgent_ring_reaches_a_sleeper_that_ignores_the_rest() {
    model(4, || {
        let ring = Arc::new(Ring::default());
        let theirs = ring.clone();
        let writer = thread::spawn(move || {
            theirs.wake(Half::Receive, false);
            theirs.store(CURSOR, 1, Relaxed);
            theirs.wake(Half::Receive, true);
        });
        ring.until(Half::Receive, true, WakeOn::Urgent, || ring.load(CURSOR, Relaxed) == 1);
        writer.join().unwrap();
    });
}

/// A completion queue as verbs defines it: arming is one-shot, and covers later entries alone.
#[derive(Default)]
struct Card {
    queue: Vec<(Half, bool)>,
    armed: Option<WakeOn>,
    event: bool,
    raised: [bool; 2],
}

#[derive(Default)]
struct Duplex {
    card: Mutex<Card>,
    readable: Condvar,
    /// The sleepers, and which halves have had their news.
    reaper: Mutex<(Sleepers, [bool; 2])>,
}

struct Queue<'a>(&'a Duplex, &'a mut [bool; 2]);

impl Completions for Queue<'_> {
    fn take_events(&mut self) {
        self.0.card.lock().unwrap().event = false;
    }
    fn request_event(&mut self, wake_on: WakeOn) {
        self.0.card.lock().unwrap().armed = Some(wake_on);
    }
    fn reap(&mut self) -> Wakeups {
        let mut news = Wakeups::default();
        for (half, urgent) in self.0.card.lock().unwrap().queue.drain(..) {
            self.1[half as usize] = true;
            news.send |= half == Half::Send;
            news.receive |= half == Half::Receive;
            news.urgent |= urgent;
        }
        news
    }
    fn signal(&mut self, half: Half, raised: bool) {
        self.0.card.lock().unwrap().raised[half as usize] = raised;
        self.0.readable.notify_all();
    }
}

impl Duplex {
    fn complete(&self, half: Half, urgent: bool) {
        let mut card = self.card.lock().unwrap();
        card.queue.push((half, urgent));
        if card.armed.take_if(|wake_on| urgent || *wake_on == WakeOn::Anything).is_some() {
            card.event = true;
            self.readable.notify_all();
        }
    }

    fn wait(&self, half: Half, wake_on: WakeOn) {
        loop {
            {
                let (sleepers, done) = &mut *self.reaper.lock().unwrap();
                sleepers.arm(&mut Queue(self, done), half, wake_on);
                if done[half as usize] {
                    return sleepers.disarm(half);
                }
            }
            let mut card = self.card.lock().unwrap();
            while !card.event && !card.raised[half as usize] {
                card = self.readable.wait(card).unwrap();
            }
        }
    }
}

fn duplex(wake_on: WakeOn, order: [Half; 2], bystander_reaps: bool) {
    model(2, move || {
        let duplex = Arc::new(Duplex::default());
        let halves =
            [(Half::Send, WakeOn::Anything), (Half::Receive, wake_on)].map(|(half, wake_on)| {
                let duplex = duplex.clone();
                thread::spawn(move || duplex.wait(half, wake_on))
            });
        for half in order {
            duplex.complete(half, half == Half::Receive && wake_on == WakeOn::Urgent);
            if bystander_reaps {
                let (sleepers, done) = &mut *duplex.reaper.lock().unwrap();
                sleepers.reap(&mut Queue(&duplex, done), None);
            }
        }
        for half in halves {
            half.join().unwrap();
        }
    });
}

#[test]
fn two_halves_on_one_queue_both_wake() {
    duplex(WakeOn::Anything, [Half::Send, Half::Receive], false);
    duplex(WakeOn::Anything, [Half::Receive, Half::Send], false);
}

#[test]
fn an_urgent_sleeper_does_not_narrow_the_other_half_s_request() {
    duplex(WakeOn::Urgent, [Half::Receive, Half::Send], false);
}

#[test]
fn a_third_thread_that_reaps_wakes_both_halves() {
    duplex(WakeOn::Anything, [Half::Send, Half::Receive], true);
}
