//! Big calls and replies that come while their receiver has no descriptor or no memory for them.

use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use ringway_rpc::{ErrorKind, Request};
use ringway_tests::{Target, assert_pattern, eventually, pattern, scenario, status_bytes};
use rustix::process::Resource;

use super::shortages::{A_WHILE, LoweredLimit};
use crate::calls::numbered;
use crate::either_client::EitherClient;
use crate::service::*;

/// More than the address space that the shortage leaves.
const HUGE: usize = 24 << 20;

/// Takes away what receiving a huge message needs: a descriptor on shared memory, and else memory.
fn begin_shortage(t: &Target) -> LoweredLimit {
    if t.is_shm() {
        return LoweredLimit::no_descriptors();
    }
    LoweredLimit::new(Resource::As, (status_bytes("VmSize") + (8 << 20)) as u64)
}

fn flavor(t: &Target) -> Flavor {
    FLAVORS[t.arg.split(' ').next().unwrap().parse::<usize>().unwrap()]
}

#[scenario(on(sockets), because = "it exhausts files or address space")]
fn a_client_waits_until_it_can_receive_a_big_reply(t: &Target) {
    let service = Service::start(t, Flavor::Reactor);
    for index in 0..FLAVORS.len() {
        t.peer().arg(format!("{index} {}", service.address)).alone(|t| {
            let address = t.arg.split(' ').nth(1).unwrap().parse().unwrap();
            let mut client = EitherClient::connect(flavor(t), &address, &options(t));
            let (end, ended) = std::sync::mpsc::sync_channel::<Option<LoweredLimit>>(0);
            let ender = thread::spawn(move || {
                let shortage = ended.iter().flatten().next();
                thread::sleep(A_WHILE);
                drop(shortage);
            });
            // Once it has taken this, the thread has all the address space that it needs.
            end.send(None).unwrap();
            let shortage = begin_shortage(t);
            let late = numbered(SIZED, HUGE as u64).timeout(5 * A_WHILE);
            fails(client.call(late), ErrorKind::DeadlineExceeded);
            end.send(Some(shortage)).unwrap();
            assert_pattern(&client.call(numbered(SIZED, HUGE as u64)).unwrap(), 1, HUGE);
            ender.join().unwrap();
        });
    }
}

#[scenario(on(sockets), because = "it exhausts files or address space")]
fn a_server_waits_until_it_can_receive_a_big_call(t: &Target) {
    for index in 0..FLAVORS.len() {
        let server = t.peer().arg(index).spawn(|t| {
            let service = Service::start(t, flavor(t));
            t.send_line(&service.address);
            let held = service.state.take(1);
            let shortage = begin_shortage(t);
            t.send_line("short");
            t.recv_line();
            assert_eq!(service.state.counted.load(SeqCst), 0);
            // A call that came before is still answered.
            held.into_iter().for_each(Held::release);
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
        fails(client.call(numbered(ECHO, 3).timeout(A_WHILE)), ErrorKind::DeadlineExceeded);
        server.send_line("answer");
        assert_eq!(number(&client.wait(earlier).unwrap()), 1);
        server.send_line("end the shortage");
        assert_pattern(&client.wait(behind).unwrap(), 2, 100);
        server.send_line("done");
        server.join();
    }
}
