//! Peers that are killed or stopped.

use std::thread;
use std::time::Duration;

use fastrand::Rng;
use ringway::{Connection, ErrorKind, Result};
use ringway_tests::footprint::Footprint;
use ringway_tests::traffic::{Sizes, Traffic};
use ringway_tests::{HANG_TIMEOUT, Target, assert_fails, is_full_run, scenario, seed};

use super::fork::ForkedChild;

/// The messages that a victim sends unless it is killed first, and their count.
fn victims_stream(seed: u64) -> (Traffic, u64) {
    match seed % 2 {
        0 => (Traffic::new(seed, Sizes::Mixed), 40),
        _ => (Traffic::new(seed, Sizes::MostlySmall), 600),
    }
}

/// Forks a victim for each line that the test sends. A fork is much quicker than starting a
/// program.
fn fork_victims(t: &Target) {
    loop {
        let order = t.recv_line();
        let (seed, address) = order.split_once(' ').unwrap();
        let victim = ForkedChild::run(|| {
            let config = t.config().ring_size(16 << 10).max_in_flight(256 << 10);
            let (mut tx, mut rx) = Connection::connect_with(address, &config).unwrap().into_split();
            let (mut stream, total) = victims_stream(seed.parse().unwrap());
            let mut echo = stream.clone();
            thread::spawn(move || stream.send_until(&mut tx, total).and_then(|()| tx.close()));
            // This fails if the test has already dropped its end.
            let _ = echo.receive_all(&mut rx);
            thread::sleep(HANG_TIMEOUT);
        });
        t.send_line(victim.pid());
        t.recv_line();
        assert_eq!(victim.wait(), Err(libc::SIGKILL), "the victim ended by itself");
        t.send_line("dead");
    }
}

#[scenario(on(sockets, tls, device), because = "the model has no second process")]
fn a_peer_killed_at_any_point_leaves_a_prefix_and_an_error(t: &Target) {
    t.alone(|t| {
        // A full run kills 1,000 peers on each back end, so 500 in each RDMA mode.
        let rounds = match (is_full_run(), t.is_rdma()) {
            (true, true) => 500,
            (true, false) => 1000,
            (false, true) => 10,
            (false, false) => 100,
        };
        let forker = t.peer().spawn(fork_victims);
        let mut rng = Rng::with_seed(seed());
        let mut warm = None;
        let mut unconnected = 0;
        let mut cut = 0;
        let mut whole = 0;
        for round in 0..rounds {
            let listener = t.listen();
            let seed = rng.u64(..);
            forker.send_line(format_args!("{seed} {}", listener.local_addr()));
            let victim: i32 = forker.recv_line().parse().unwrap();
            let delay = Duration::from_micros(rng.u64(..2000) >> rng.u8(..8));
            let kill = || {
                thread::sleep(delay * if t.is_rdma() { 10 } else { 1 });
                // SAFETY: the call takes no pointers. The id is the victim's until `forker` reaps it.
                assert_eq!(unsafe { libc::kill(victim, libc::SIGKILL) }, 0);
                forker.send_line("reap");
                forker.recv_line();
            };
            let (mut stream, total) = victims_stream(seed);
            // One victim in ten is killed before its request is answered.
            let kill_after = (round % 10 != 9).then(|| rng.u64(..=total) >> rng.u8(..4));
            let accepted = if kill_after.is_some() {
                Some(listener.accept_timeout(HANG_TIMEOUT).unwrap())
            } else {
                let request = rng.bool().then(|| listener.request_timeout(HANG_TIMEOUT).unwrap());
                kill();
                match request.map(|request| request.accept()) {
                    Some(Err(error)) if error.kind() == ErrorKind::PeerLost => None,
                    Some(accepted) => Some(accepted.unwrap()),
                    None => listener.try_accept().unwrap(),
                }
            };
            let Some((mut tx, mut rx)) = accepted.map(Connection::into_split) else {
                unconnected += 1;
                continue;
            };
            let mut echo = stream.clone();
            let sender = thread::spawn(move || (echo.send_until(&mut tx, u64::MAX), tx));
            if let Some(count) = kill_after {
                assert!(stream.receive_until(&mut rx, count).unwrap());
                kill();
            }
            let end = stream.receive_all(&mut rx);
            if end.is_ok() {
                assert_eq!(stream.done, total, "messages were lost before the end, seed {seed}");
                whole += 1;
            } else {
                assert_fails(end, ErrorKind::PeerLost, &[]);
                cut += 1;
            }
            let (sent, tx) = sender.join().unwrap();
            assert_fails(sent, ErrorKind::PeerLost, &[]);
            assert_fails(tx.close(), ErrorKind::PeerLost, &[]);
            drop((rx, listener));
            if round >= 4 {
                warm.get_or_insert_with(Footprint::settled);
            }
        }
        eprintln!(
            "{:?}: {unconnected} died unconnected, {cut} in mid-stream, {whole} after",
            t.kind
        );
        assert!(cut > 0);
        warm.unwrap().assert_regained();
    });
}

const LIVENESS: Duration = Duration::from_secs(2);

/// Three connections: an idle one, one that we fill, and one that the peer has filled.
#[scenario(on(sockets, tls, device), because = "the model has no second process")]
fn a_peer_stopped_for_longer_than_the_liveness_time_is_not_lost(t: &Target) {
    // More than the kernel's socket buffers hold.
    fn total(t: &Target) -> u64 {
        if t.is_tcp() { 1000 } else { 100 }
    }
    fn stream() -> Traffic {
        Traffic::new(seed(), Sizes::Mixed)
    }
    fn send(t: &Target, connection: Connection) -> Result<()> {
        let (mut tx, _rx) = connection.into_split();
        stream().send_until(&mut tx, total(t))?;
        tx.close()
    }
    fn receive(t: &Target, connection: Connection) {
        let mut stream = stream();
        let (_tx, mut rx) = connection.into_split();
        stream.receive_all(&mut rx).unwrap();
        assert_eq!(stream.done, total(t));
    }
    fn config(t: &Target) -> ringway::Config {
        t.config().liveness(LIVENESS).max_in_flight(256 << 10).linger(HANG_TIMEOUT)
    }

    let listener = t.listen_with(&config(t));
    let peer = t.peer().arg(listener.local_addr()).spawn(|t| {
        let [mut idle, theirs, ours] =
            [(); 3].map(|()| Connection::connect_with(&t.arg, &config(t)).unwrap());
        thread::scope(|scope| {
            scope.spawn(|| send(t, ours).unwrap());
            t.send_line("connected");
            assert_eq!(&idle.recv().unwrap().unwrap()[..], b"still there");
            receive(t, theirs);
        });
    });
    let [mut idle, ours, theirs] = [(); 3].map(|()| listener.accept_timeout(HANG_TIMEOUT).unwrap());
    peer.recv_line();
    peer.stop();
    thread::scope(|scope| {
        scope.spawn(|| send(t, ours).unwrap());
        scope.spawn(|| receive(t, theirs));
        let quiet = idle.recv_timeout(LIVENESS * 5 / 2);
        peer.resume();
        idle.send(b"still there").unwrap();
        assert_fails(quiet, ErrorKind::TimedOut, &[]);
    });
    peer.join();
}
