//! All that a shared-memory peer can write besides its ring: the page of words, and the files it passes.

use std::os::unix::fs::FileExt;

use ringway::{Connection, ErrorKind};
use ringway_shm_peer::files::*;
use ringway_shm_peer::script::{ScriptCounts, listeners, run_script};
use ringway_tests::footprint::Footprint;
use ringway_tests::{Target, assert_fails, is_full_run, not_run, scenario, seed, status_bytes};
use rustix::fs::{FallocateFlags, fallocate};

use super::shm::RawShmClient;
use super::wire::{ListenerUnderTest, descriptor, handshake, valid_frame, with_byte};

const MIB: usize = 1 << 20;

/// Requests without and with the feature of chunk release, which gives more words a meaning.
fn requests() -> [Vec<u8>; 2] {
    [0, 1].map(|features| with_byte(handshake(0), 23, features))
}

/// Without overflow checks, no test in this binary would notice a peer's number that overflows.
#[scenario(on(shm), because = "it makes no connection")]
fn overflow_checks_are_on(_: &Target) {
    if !cfg!(debug_assertions) {
        return not_run("it needs the test profile");
    }
    assert!(std::panic::catch_unwind(|| std::hint::black_box(u8::MAX) + 1).is_err());
}

/// Sends large messages until one is refused. That makes the sender read all of the peer's shared
/// words.
fn send_large_until_refused(conn: &mut Connection) -> ringway::Error {
    (0..).find_map(|_| conn.try_send(&[1; 100_000]).err()).unwrap()
}

#[scenario(on(shm), because = "the peer speaks only shared memory")]
fn a_false_count_of_descriptors_taken_is_a_protocol_error(t: &Target) {
    let mut tested = ListenerUnderTest::new(t, &t.config());
    for request in requests() {
        for count in [u64::MAX, 1 << 63, 1000] {
            let (rogue, mut conn) = RawShmClient::connect_with(&tested, &request, ring_with(&[]));
            conn.send(&[1; 5000]).unwrap();
            // With one buffer released, the sum of the two counts overflows.
            rogue.words.write_all_at(&1u64.to_le_bytes(), RELEASED).unwrap();
            rogue.words.write_all_at(&count.to_le_bytes(), RECEIVED).unwrap();
            assert_eq!(send_large_until_refused(&mut conn).kind(), ErrorKind::Protocol);
            assert_fails(conn.recv(), ErrorKind::Protocol, &["the peer sent"]);
        }
    }
    tested.assert_unharmed();
}

#[scenario(on(shm), because = "the peer speaks only shared memory")]
fn any_value_in_any_shared_word_causes_only_errors(t: &Target) {
    use ErrorKind::{Closed, Full, Protocol};
    let mut tested = ListenerUnderTest::new(t, &t.config());
    let mut rng = fastrand::Rng::with_seed(seed());
    let frames =
        [valid_frame(), descriptor(64, 0, 0, NEW_CHUNK), descriptor(64, 64, 0, 1)].concat();
    for request in requests() {
        for offset in (0..WORDS_FILE as u64).step_by(8) {
            for word in [u64::MAX, rng.u64(..) >> rng.u32(..64)] {
                let case = format!("{word:#x} at {offset}, features {}", request[23]);
                let (rogue, mut conn) =
                    RawShmClient::connect_with(&tested, &request, ring_with(&frames));
                send_files(&rogue.socket, &[0], &[memory(4096, SEALED)]);
                conn.send(&[1; 5000]).unwrap();
                rogue.words.write_all_at(&1u64.to_le_bytes(), RELEASED).unwrap();
                rogue.words.write_all_at(&word.to_le_bytes(), offset).unwrap();

                for len in [5, 64, 64] {
                    match conn.try_recv() {
                        Ok(got) => assert_eq!(got.message().expect(&case).len(), len, "{case}"),
                        Err(error) => assert_eq!(error.kind(), Protocol, "{case}"),
                    }
                }
                let ring_error = (0..).find_map(|_| conn.try_send(&[1; 1000]).err()).unwrap();
                for error in [send_large_until_refused(&mut conn), ring_error] {
                    assert!(matches!(error.kind(), Closed | Full | Protocol), "{case}: {error:?}");
                }
                assert!(conn.stats().buffers_in_flight <= 64, "{case}");
                let closed = conn.close().map_err(|error| error.kind());
                assert!(matches!(closed, Ok(()) | Err(Protocol)), "{case}: {closed:?}");
            }
        }
    }
    tested.assert_unharmed();
}

#[scenario(on(shm), because = "the peer speaks only shared memory")]
fn fresh_pages_of_an_untrusted_peer_do_not_pile_up(t: &Target) {
    const COUNT: usize = 100;
    t.alone(|t| {
        let config = t.config().untrusted(true).max_message_size(MIB).max_in_flight(MIB);
        let mut tested = ListenerUnderTest::new(t, &config.pool_limit(4 * MIB));
        let name_fresh_pages = |index: usize| {
            descriptor(MIB as u64, (index * MIB) as u64, 0, if index == 0 { NEW_CHUNK } else { 0 })
        };
        let frames = Vec::from_iter((0..COUNT).flat_map(name_fresh_pages));
        let len = COUNT * MIB;
        // The last file has as many blocks as a fully allocated one, but all of them lie beyond its
        // end.
        for allocated_from in [None, Some(0), Some(len)] {
            let file = unsealed(len);
            if let Some(start) = allocated_from {
                fallocate(&file, FallocateFlags::KEEP_SIZE, start as u64, len as u64).unwrap();
            }
            let (rogue, mut conn) = RawShmClient::connect(&tested, ring_with(&frames));
            send_files(&rogue.socket, &[0], &[sealed(file, SEALED)]);
            let before = status_bytes("VmRSS");
            for _ in 0..COUNT {
                match conn.recv_ref() {
                    Ok(message) => assert_eq!(message.unwrap().len(), MIB),
                    Err(error) => {
                        assert_eq!(error.kind(), ErrorKind::Protocol, "{error}");
                        assert_ne!(
                            allocated_from,
                            Some(0),
                            "a well-behaved file is refused: {error}"
                        );
                    }
                }
                let growth = status_bytes("VmRSS").saturating_sub(before);
                assert!(
                    growth < 16 * MIB,
                    "{growth} bytes more, allocated from {allocated_from:?}"
                );
            }
        }
        tested.assert_unharmed();
    });
}

#[scenario(on(shm), because = "the peer speaks only shared memory")]
fn a_flood_of_files_ends_that_connection_alone(t: &Target) {
    t.alone(|t| {
        let mut tested = ListenerUnderTest::new(t, &t.config());
        let before = Footprint::settled();
        for (messages, files_in_each) in [(100, 1), (1, 16), (50, 2)] {
            let (rogue, mut conn) = RawShmClient::connect(&tested, ring_with(&[]));
            for _ in 0..messages {
                let files = Vec::from_iter((0..files_in_each).map(|_| memory(4096, SEALED)));
                send_files(&rogue.socket, &[0], &files);
            }
            // `arm` reads the socket for wake-ups, and so finds the files.
            ringway_tests::eventually("the flood is noticed", || {
                !ringway::Pollable::arm(&mut conn, ringway::Interest::READABLE).unwrap().is_empty()
            });
            assert_fails(conn.recv(), ErrorKind::Protocol, &["too many descriptors"]);
        }
        before.assert_regained();
        tested.assert_unharmed();
    });
}

#[scenario(on(shm), because = "the peer speaks only shared memory")]
fn random_scripts_cause_only_errors_and_leak_nothing(t: &Target) {
    t.alone(|_| {
        // The library's threads catch their panics, which must fail this test all the same.
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            report(panic);
            std::process::abort();
        }));
        let listeners = listeners();
        let mut counts = ScriptCounts::default();
        let mut rng = fastrand::Rng::with_seed(seed());
        let mut play_some = |count| {
            for _ in 0..count {
                let script = Vec::from_iter((0..rng.usize(..600)).map(|_| rng.u8(..)));
                run_script(&listeners, &script, &mut counts);
            }
        };
        play_some(200);
        let before = Footprint::settled();
        play_some(if is_full_run() { 100_000 } else { 1000 });
        before.assert_regained();
        let ScriptCounts { ring_messages, pool_messages, sends, protocol_errors } = counts;
        let least = ring_messages.min(pool_messages).min(sends).min(protocol_errors);
        assert!(least > 500, "the scripts get nowhere: {counts:?}");
    });
}
