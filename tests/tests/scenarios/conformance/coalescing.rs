//! Sends that share a write or a post: when they do, and that no way of ending loses them.

use std::io::Write;
use std::thread::{self, sleep};
use std::time::Duration;

use ringway::{ByteStream, Config, Connection, ErrorKind, Interest, Poller, RdmaMode};
use ringway_tests::*;

use super::support::*;

const LEN: usize = 64;

/// Sends messages from number 0 with nothing in between. `send_all` makes each pattern on the way.
fn send_burst(conn: &mut Connection, count: u64) {
    let messages = Vec::from_iter((0..count).map(|number| pattern(number, LEN)));
    for message in &messages {
        conn.send(message).unwrap();
    }
}

/// A burst that a new connection accepts although the peer reads nothing. On RDMA it has a message for each credit of the
/// default sizes, but for the credit that reports a stall. Its last but one is the first to be deferred.
fn longest_burst(t: &Target) -> u64 {
    match t.mode() {
        None => 100,
        Some(RdmaMode::SendReceive) => 47,
        Some(_) => 127,
    }
}

/// Starts `body` in a process whose `arg` is the length of its burst, and expects all of that burst.
fn expect_burst_from(t: &Target, body: fn(&Target, Connection)) {
    let count = longest_burst(t) - 1;
    let (mut conn, peer) = t.peer().arg(count).connect(body);
    assert!(peer.wait().success());
    assert_eq!(read_prefix(&mut conn, |_| LEN), (count, ErrorKind::PeerLost));
}

fn exit_at_once() -> ! {
    // SAFETY: `_exit` takes no pointers, and does not return.
    unsafe { libc::_exit(0) }
}

/// The doorbells of a stream whose reader starts late, for each message.
fn doorbells_per_message(t: &Target, config: &Config) -> f64 {
    let (mut a, mut b) = t.pair_with(config);
    let count = 3000;
    run_both(
        || send_burst(&mut a, count),
        || {
            sleep(5 * SHORT_WAIT);
            expect_all(&mut b, 0..count, |_| LEN);
        },
    );
    a.stats().doorbells as f64 / count as f64
}

#[scenario(on(tcp, tls, rdma), because = "shared memory has no doorbell")]
fn a_burst_shares_doorbells_unless_that_is_turned_off(t: &Target) {
    let shared = doorbells_per_message(t, &t.config());
    assert!(shared < 1.0, "{shared} doorbells for a message");
    let single = doorbells_per_message(t, &t.config().coalesce_sends(false));
    // A full socket makes messages share a write in any case, but these do not fill it.
    assert!(single >= 1.0, "{single} doorbells for a message");
}

#[scenario(on(tcp, tls), because = "only there does time tell a burst")]
fn sends_with_a_wait_for_another_connection_between_them_are_no_burst(t: &Target) {
    const COUNT: u64 = 200;
    const MOMENT: Duration = Duration::from_nanos(1);
    let doorbells = |wait: &mut dyn FnMut()| {
        let (mut a, _b) = t.pair();
        for _ in 0..COUNT {
            a.send(&[0; LEN]).unwrap();
            wait();
        }
        a.stats().doorbells
    };
    let (mut replies, _peer) = t.pair();
    assert!(doorbells(&mut || assert!(replies.recv_timeout(MOMENT).is_err())) >= COUNT);
    let mut poller = Poller::new().unwrap();
    poller.insert(replies, Interest::READABLE);
    assert!(doorbells(&mut || _ = poller.wait(&mut Vec::new(), Some(MOMENT)).unwrap()) >= COUNT);
}

#[scenario(on(rdma), because = "it counts work requests")]
fn a_message_is_posted_at_once_while_the_window_has_room(t: &Target) {
    let (mut a, _b) = t.pair_with(&t.config().liveness(Duration::from_secs(3600)));
    let count = longest_burst(t) - 2;
    send_burst(&mut a, count);
    assert_eq!(a.stats().doorbells, count);
}

#[scenario]
fn the_end_of_a_burst_arrives_with_no_further_call(t: &Target) {
    // With this liveness time, no probe runs the background task.
    let config = t.config().liveness(Duration::from_secs(3600));
    let longest = longest_burst(t);
    for count in [5, longest - 1, longest] {
        let (mut a, mut b) = t.pair_with(&config);
        for _ in 0..5 {
            // After the first burst the reader keeps back some credits, so the sender may have to wait.
            let read_late = || {
                sleep(SHORT_WAIT);
                expect_all(&mut b, 0..count, |_| LEN);
            };
            run_both(|| send_burst(&mut a, count), read_late);
        }
    }
}

#[scenario(fewer_cards)]
fn bursts_keep_their_order_among_other_sends_and_pauses(t: &Target) {
    let (mut a, mut b) = t.pair();
    let count = t.scale(20_000) as u64;
    let len = |number| if number % 997 == 0 { LARGE } else { number as usize % 200 };
    let send = || {
        let mut rng = fastrand::Rng::with_seed(seed());
        for number in 0..count {
            let message = pattern(number, len(number));
            match rng.u8(..) {
                0 => a.send_urgent(&message).unwrap(),
                1 => a.batch().send(&message).unwrap(),
                2 => {
                    // The background thread transmits the earlier messages while this one is reserved.
                    let mut slot = a.reserve(message.len()).unwrap();
                    sleep(Duration::from_micros(300));
                    slot.copy_from_slice(&message);
                    slot.send().unwrap();
                }
                _ => a.send(&message).unwrap(),
            }
        }
    };
    run_both(send, || {
        for first in (0..count).step_by(500) {
            sleep(Duration::from_millis(2));
            expect_all(&mut b, first..count.min(first + 500), len);
        }
    });
}

#[scenario(on(sockets, tls, device), because = "the model has no second process")]
fn an_exit_with_no_drop_delivers_the_end_of_a_burst(t: &Target) {
    expect_burst_from(t, |t, mut conn| {
        send_burst(&mut conn, t.arg.parse().unwrap());
        std::process::exit(0);
    });
}

#[scenario(on(tcp, tls), because = "only a socket holds more than the ring")]
fn an_exit_with_no_drop_waits_for_a_reader_that_the_burst_has_outrun(t: &Target) {
    let (mut conn, peer) = t.peer().connect(|t, mut conn| {
        t.recv_line();
        send_burst(&mut conn, 100);
        t.send_line(send_until_full(&mut conn, 1000));
        std::process::exit(0);
    });
    // With input unread, the end of the process resets the connection.
    conn.send(b"never read").unwrap();
    peer.send_line("start");
    let count = peer.recv_line().parse().unwrap();
    sleep(5 * SHORT_WAIT);
    expect_all(&mut conn, 0..100, |_| LEN);
    assert_eq!(read_prefix(&mut conn, |_| 1000), (count, ErrorKind::PeerLost));
    peer.join();
}

#[scenario(
    on(tcp, tls),
    because = "only the kernel's sockets deliver after their process has ended"
)]
fn an_exit_with_no_drop_leaves_to_the_kernel_what_it_has_taken(t: &Target) {
    // This is more than the reader's socket takes, and less than the sender's.
    const COUNT: u64 = 5000;
    for linger in [0, 2 * HANG_TIMEOUT.as_secs()] {
        let listener = t.listen();
        let peer = t.peer().arg(listener.local_addr()).spawn(|t| {
            let linger = Duration::from_secs(t.recv_line().parse().unwrap());
            let mut conn = Connection::connect_with(&t.arg, &t.config().linger(linger)).unwrap();
            send_burst(&mut conn, COUNT);
            std::process::exit(0);
        });
        peer.send_line(linger);
        let mut conn = listener.accept().unwrap();
        peer.join();
        assert_eq!(read_prefix(&mut conn, |_| LEN), (COUNT, ErrorKind::PeerLost));
    }
}

#[scenario(
    on(tcp, tls, device),
    because = "only a process can exit, and shared memory defers nothing"
)]
fn an_exit_waits_neither_for_a_stuck_reader_nor_for_a_thread_that_goes_on_sending(t: &Target) {
    for is_reading in [false, true] {
        let listener = t.listen();
        let peer = t.peer().arg(listener.local_addr()).spawn(|t| {
            let linger = if t.recv_line() == "true" { 2 * HANG_TIMEOUT } else { SHORT_WAIT };
            let mut conn = Connection::connect_with(&t.arg, &t.config().linger(linger)).unwrap();
            thread::spawn(move || while conn.send(&[0; LEN]).is_ok() {});
            sleep(10 * SHORT_WAIT);
            std::process::exit(0);
        });
        peer.send_line(is_reading);
        let mut conn = listener.accept().unwrap();
        while is_reading && conn.drain(|message| assert_eq!(message.len(), LEN)).is_ok() {}
        peer.join();
    }
}

#[scenario(on(tcp), because = "one back end shows it, and it takes seconds")]
fn an_exit_from_a_signal_handler_ends_the_process(t: &Target) {
    extern "C" fn exit(_: libc::c_int) {
        std::process::exit(0);
    }
    let send_until_signal = |_: &Target, mut conn: Connection| {
        // SAFETY: the handler has the right type, and the thread's id is valid until the process ends.
        let sender = unsafe {
            libc::signal(libc::SIGUSR1, exit as *const () as libc::sighandler_t);
            libc::pthread_self()
        };
        thread::spawn(move || {
            sleep(5 * SHORT_WAIT);
            // SAFETY: as above.
            unsafe { libc::pthread_kill(sender, libc::SIGUSR1) };
        });
        while conn.send(&[0; 16 * KIB]).is_ok() {}
    };
    // In some of these, the signal comes in a write, under the send lock.
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                let (mut conn, peer) = t.peer().connect(send_until_signal);
                while conn.drain(|message| assert_eq!(message.len(), 16 * KIB)).is_ok() {}
                peer.join();
            });
        }
    });
}

#[scenario(on(tcp, tls), because = "a device may drop what is posted when its process ends")]
fn nothing_is_left_deferred_by_a_flush_a_receive_or_an_abort(t: &Target) {
    expect_burst_from(t, |t, mut conn| {
        send_burst(&mut conn, t.arg.parse().unwrap());
        conn.flush().unwrap();
        exit_at_once();
    });
    expect_burst_from(t, |t, mut conn| {
        send_burst(&mut conn, t.arg.parse().unwrap());
        assert!(conn.try_recv().unwrap().message().is_none());
        exit_at_once();
    });
    expect_burst_from(t, |t, mut conn| {
        send_burst(&mut conn, t.arg.parse().unwrap());
        conn.abort();
        exit_at_once();
    });
    expect_burst_from(t, |t, conn| {
        let mut stream = ByteStream::new(conn);
        let messages = Vec::from_iter((0..t.arg.parse().unwrap()).map(|n| pattern(n, LEN)));
        for message in &messages {
            stream.write_all(message).unwrap();
        }
        stream.flush().unwrap();
        exit_at_once();
    });
}

#[scenario(on(tcp, tls), because = "only TCP's reset drops what the kernel has yet to transmit")]
fn an_abort_drops_nothing_that_a_new_connection_had_room_for(t: &Target) {
    for _ in 0..20 {
        let (mut a, mut b) = t.pair_with(&t.config().coalesce_sends(false));
        send_burst(&mut a, 30);
        a.abort();
        assert_eq!(read_prefix(&mut b, |_| LEN), (30, ErrorKind::PeerLost));
    }
}

#[scenario(on(tcp, tls), because = "only TCP counts the sends of a burst")]
fn a_reply_in_a_few_parts_is_written_at_once_even_after_a_burst(t: &Target) {
    let (mut conn, peer) = t.peer().connect(|_, mut conn| {
        send_burst(&mut conn, 100);
        assert!(conn.try_recv().unwrap().message().is_none());
        send_burst(&mut conn, 4);
        exit_at_once();
    });
    peer.join();
    expect_all(&mut conn, 0..100, |_| LEN);
    expect_all(&mut conn, 0..4, |_| LEN);
}

#[scenario(on(rdma), because = "it counts work requests")]
fn a_flush_posts_the_deferred_messages_although_the_peer_reads_nothing(t: &Target) {
    let (mut a, _b) = t.pair_with(&t.config().liveness(Duration::from_secs(3600)));
    let count = longest_burst(t) - 1;
    send_burst(&mut a, count);
    a.flush().unwrap();
    assert_eq!(a.stats().doorbells, count);
}
