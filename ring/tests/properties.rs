//! Seeded property tests. A failure names its seed.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::atomic::Ordering;

use fastrand::Rng;
use ringway_ring::{
    Credit, CreditLimits, Flags, Header, Immediate, InvalidPosition, Kind, Look, Memory,
    PendingCredits, Reader, Space, Writer, frame_size,
};

const SIZE: usize = 4096;

struct Words(Vec<Cell<u64>>);

impl Memory for Words {
    fn load(&self, offset: usize, _: Ordering) -> u64 {
        self.0[offset / 8].get()
    }
    fn store(&self, offset: usize, value: u64, _: Ordering) {
        self.0[offset / 8].set(value);
    }
    fn swap(&self, offset: usize, value: u64, _: Ordering) -> u64 {
        self.0[offset / 8].replace(value)
    }
}

/// Payload that looks like a valid header, so that a stale word would be taken for a frame.
fn filler(serial: u32) -> u64 {
    Header::new(Kind::Data, serial % 64).word()
}

#[test]
fn a_polled_ring_delivers_every_frame_once_and_never_jams() {
    for seed in 0..200 {
        let mut rng = Rng::with_seed(seed);
        let memory = Words(vec![Cell::new(0); SIZE / 8]);
        let mut writer = Writer::default();
        let mut space = Space::polled(SIZE);
        let mut reader = Reader::default();
        let mut lap = 0;
        let mut sent = VecDeque::new();
        for serial in 0..2000 {
            let len = if rng.bool() { rng.usize(..64) } else { rng.usize(..=SIZE / 4) };
            let size = frame_size(len);
            if space.should_wrap(&writer, size) {
                writer.terminate(&memory, Kind::Pad);
                space.wrap(&mut writer);
            }
            let has_room = space.widen(&mut writer, size);
            if has_room {
                for word in 0..len / 8 {
                    memory.0[writer.payload_offset() / 8 + word].set(filler(serial));
                }
                writer.commit(&memory, Header::new(Kind::Data, len as u32));
                sent.push_back((serial, len));
            }
            assert!(has_room || !sent.is_empty(), "seed {seed}: a drained ring has no room");
            if !has_room || rng.bool() {
                writer.publish(&memory);
            }
            // A writer that is out of room waits for the reader to drain the ring.
            let reads = if has_room { rng.usize(..3) } else { usize::MAX };
            for _ in 0..reads {
                match reader.look(&memory) {
                    Look::Frame(Kind::Data, header) => {
                        let (serial, len) = sent.pop_front().expect("a frame that was not sent");
                        let payload = reader.advance(header);
                        assert_eq!(payload.len(), len, "seed {seed}");
                        let words = &memory.0[payload.start / 8..payload.end / 8];
                        assert!(words.iter().all(|w| w.get() == filler(serial)), "seed {seed}");
                    }
                    Look::Frame(Kind::Pad, _) => {
                        lap += SIZE as u64;
                        reader.open(0..0, 0);
                    }
                    Look::Pause => {
                        space.free_to(&writer, lap + reader.offset() as u64).unwrap();
                        reader.open(reader.offset()..SIZE, SIZE / 4);
                    }
                    Look::Blank => break,
                    other => panic!("seed {seed}: {other:?}"),
                }
            }
        }
    }
}

#[test]
fn garbage_never_yields_a_range_outside_the_window() {
    let mut frames = 0;
    for seed in 0..2000 {
        let mut rng = Rng::with_seed(seed);
        let mut word = || match rng.u8(..8) {
            0 => rng.u64(..),
            1 => 1 << 32 | u64::from(rng.u32(..)),
            _ => rng.u64(1..3) << 32 | rng.u64(..600),
        };
        let memory = Words((0..SIZE / 8).map(|_| Cell::new(word())).collect());
        let end = rng.usize(..=SIZE);
        let mut reader = Reader::default();
        reader.open(0..end, SIZE);
        while let Some(payload) = reader.take_data(&memory).or_else(|| match reader.look(&memory) {
            Look::Frame(_, header) => Some(reader.advance(header)),
            _ => None,
        }) {
            assert!(payload.end <= end && payload.start % 16 == 8, "seed {seed}");
            frames += 1;
        }
    }
    assert!(frames > 2000);
}

#[test]
fn a_cursor_that_goes_back_or_runs_ahead_is_refused() {
    let memory = Words(vec![Cell::new(0); SIZE / 8]);
    let mut writer = Writer::default();
    let mut space = Space::polled(SIZE);
    assert!(space.widen(&mut writer, 80));
    writer.commit(&memory, Header::new(Kind::Data, 64));
    assert_eq!(space.free_to(&writer, 96), Err(InvalidPosition));
    assert_eq!(space.free_to(&writer, 7), Err(InvalidPosition));
    assert_eq!(space.free_to(&writer, 80), Ok(()));
    assert_eq!(space.free_to(&writer, 64), Err(InvalidPosition));
}

/// One post, as its receiver sees it.
struct Post {
    immediate: Immediate,
    ring_bytes: u64,
    is_descriptor: bool,
}

/// One end of a queue pair, in virtual time.
struct End {
    posted_receives: u32,
    /// Posts that have arrived, and whose completion has not been polled.
    completions: VecDeque<Post>,
    /// Data posts that have been polled, and that the application has not read.
    unread: VecDeque<Post>,
    pending_credits: PendingCredits,
    // The credits that this end may spend.
    receives: u32,
    bytes: u64,
    descriptors: u32,
}

impl End {
    fn post(&mut self, peer: &mut End, flags: Flags, ring_bytes: u64, is_descriptor: bool) {
        peer.posted_receives = peer.posted_receives.checked_sub(1).expect("receiver not ready");
        let immediate = Immediate::new(self.pending_credits.repay(), flags);
        peer.completions.push_back(Post { immediate, ring_bytes, is_descriptor });
    }

    /// Draws a random byte. Below `send_below` this end sends, below `read_below` it reads, and
    /// otherwise it polls one completion. Returns whether it sent data.
    fn step(&mut self, peer: &mut End, rng: &mut Rng, [send_below, read_below]: [u8; 2]) -> bool {
        let bytes = 16 << rng.u8(..7);
        let is_descriptor = rng.u8(..4) == 0;
        let roll = rng.u8(..);
        if roll < send_below {
            if self.receives == 0 || self.bytes < bytes || (is_descriptor && self.descriptors == 0)
            {
                return false;
            }
            self.receives -= 1;
            self.bytes -= bytes;
            self.descriptors -= u32::from(is_descriptor);
            self.post(peer, Flags::NONE, bytes, is_descriptor);
            return true;
        } else if roll < read_below {
            if let Some(post) = self.unread.pop_front() {
                self.pending_credits.bytes += post.ring_bytes;
                self.pending_credits.descriptors += u32::from(post.is_descriptor);
            }
        } else if let Some(post) = self.completions.pop_front() {
            let credit = post.immediate.credit().unwrap_or_default();
            self.receives += credit.receives;
            self.bytes += credit.ring_bytes(SIZE);
            self.descriptors += credit.descriptors;
            self.posted_receives += 1;
            if !post.immediate.flags().any(Flags::CONTROL) {
                self.pending_credits.receives += 1;
                self.unread.push_back(post);
            }
        }
        if self.pending_credits.are_due() {
            let is_descriptor = false;
            self.post(peer, Flags::CONTROL, 0, is_descriptor);
        }
        false
    }
}

#[test]
fn a_post_always_finds_a_receive_and_traffic_never_stops() {
    for seed in 0..200 {
        let mut rng = Rng::with_seed(seed);
        let limits = CreditLimits::new(rng.u32(..100));
        let new_end = || End {
            // Finish, stop and report-stalls may each take a receive at any time.
            posted_receives: limits.receives() + limits.reserve(true) - 3,
            completions: VecDeque::new(),
            unread: VecDeque::new(),
            pending_credits: PendingCredits::new(SIZE, limits),
            receives: limits.receives(),
            bytes: SIZE as u64,
            descriptors: limits.descriptors(),
        };
        let mut a = new_end();
        let mut b = new_end();
        for _ in 0..100 {
            let mut thresholds = [rng.u8(..), rng.u8(..)];
            thresholds.sort_unstable();
            for _ in 0..rng.usize(..300) {
                a.step(&mut b, &mut rng, thresholds);
            }
            std::mem::swap(&mut a, &mut b);
        }
        let mut sent = [0; 2];
        for _ in 0..3000 {
            sent[0] += u32::from(a.step(&mut b, &mut rng, [60, 150]));
            sent[1] += u32::from(b.step(&mut a, &mut rng, [60, 150]));
        }
        assert!(sent.iter().all(|&n| n > 100), "seed {seed}: {sent:?}");
    }
}

#[test]
fn headers_and_immediates_keep_their_released_bits() {
    assert_eq!(Header::new(Kind::Data, 0x1234).word(), 0x0000_0001_0000_1234);
    assert_eq!(Header::new(Kind::Descriptor, 24).urgent(true).word(), 0x0000_0102_0000_0018);
    let ends = [Kind::Pad, Kind::Finish, Kind::Stop].map(|kind| Header::new(kind, 0).word() >> 32);
    assert_eq!(ends, [3, 4, 5]);
    assert_eq!([0, 8, 9, 64].map(frame_size), [16, 16, 32, 80]);

    let credit = Credit { ring: 64, receives: 512, descriptors: 32 };
    assert_eq!(Immediate::new(credit, Flags::NONE).bits(), 0x0041_0040);
    assert_eq!(Immediate::from_bits(0x0041_0040).unwrap().credit(), Some(credit));
    let flags = [
        Flags::CONTROL,
        Flags::WRAP,
        Flags::URGENT,
        Flags::FINISH,
        Flags::STOP,
        Flags::REPORT_STALLS,
    ];
    let bits = flags.map(|flag| Immediate::new(Credit::default(), flag).bits().ilog2());
    assert_eq!(bits, [23, 24, 25, 26, 27, 28]);
    assert_eq!(Immediate::from_bits(1 << 29), None);
}
