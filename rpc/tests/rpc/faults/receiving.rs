//! Large calls and replies that come while their receiver has no file descriptor or no memory for them.

use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use ringway_rpc::{ErrorKind, Request};
use ringway_tests::{Target, assert_pattern, eventually, pattern, scenario};

use super::shortages::A_WHILE;
use crate::calls::numbered;
use crate::either_client::EitherClient;
use crate::service::*;
use ringway_tests::limits::SoftLimit;

/// More than the address space that the shortage leaves.
const HUGE: usize = 24 << 20;

/// Takes away what receiving a huge message needs: a free file descriptor on shared memory, and
/// address space elsewhere.
fn begin_shortage(t: &Target) -> SoftLimit {
    if t.is_shm() {
        return SoftLimit::no_descriptors();
    }
    SoftLimit::address_space(8 << 20)
}

fn flavor(t: &Target) -> Flavor {
    FLAVORS[t.arg.split(' ').next().unwrap().parse::<usize>().unwrap()]
}

#[scenario(on(sockets), because = "all back ends share this code")]
fn a_client_waits_until_it_can_receive_a_large_reply(t: &Target) {
    let service = Service::start(t, Flavor::Reactor);
    for index in 0..FLAVORS.len() {
        t.peer().one_heap().arg(format!("{index} {}", service.address)).alone(|t| {
            let address = t.arg.split(' ').nth(1).unwrap().parse().unwrap();
            let mut client = EitherClient::connect(flavor(t), &address, &options(t));
            let (end, ended) = std::sync::mpsc::sync_channel::<Option<SoftLimit>>(0);
            let ender = thread::spawn(move || {
                let shortage = ended.iter().flatten().next();
                thread::sleep(A_WHILE);
                drop(shortage);
            });
            // The channel has no buffer, so after this send the thread is running, and has mapped
            // its stack.
            end.send(None).unwrap();
            let shortage = begin_shortage(t);
            let late = numbered(SIZED, HUGE as u64).timeout(5 * A_WHILE);
            assert_rpc_fails(client.call(late), ErrorKind::DeadlineExceeded);
            end.send(Some(shortage)).unwrap();
            assert_pattern(&client.call(numbered(SIZED, HUGE as u64)).unwrap(), 1, HUGE);
            ender.join().unwrap();
        });
    }
}

#[scenario(on(sockets), because = "all back ends share this code")]
fn a_server_waits_until_it_can_receive_a_large_call(t: &Target) {
    for index in 0..FLAVORS.len() {
        let server = t.peer().one_heap().arg(index).spawn(|t| {
            let service = Service::start(t, flavor(t));
            t.send_line(&service.address);
            let held = service.state.take_held(1);
            let shortage = begin_shortage(t);
            t.send_line("short");
            t.recv_line();
            assert_eq!(service.state.counted.load(SeqCst), 0);
            // A call that came before is still answered.
            for held_call in held {
                held_call.release();
            }
            t.recv_line();
            drop(shortage);
            eventually("the one-way call has run", || service.state.counted.load(SeqCst) == 1);
            t.recv_line();
        });
        let mut client =
            ringway_rpc::Client::connect_with(server.recv_line(), &options(t)).unwrap();
        let earlier = client.start(numbered(HOLD, 1));
        assert_eq!(server.recv_line(), "short");
        client.notify(Request::new(COUNT, vec![0; HUGE])).unwrap();
        let behind = client.start(Request::new(ECHO, pattern(2, 100)));
        assert_rpc_fails(
            client.call(numbered(ECHO, 3).timeout(A_WHILE)),
            ErrorKind::DeadlineExceeded,
        );
        server.send_line("answer");
        assert_eq!(number(&client.wait(earlier).unwrap()), 1);
        server.send_line("end the shortage");
        assert_pattern(&client.wait(behind).unwrap(), 2, 100);
        server.send_line("done");
        server.join();
    }
}
