//! The blocking client in an event loop of the user's own.

use std::time::{Duration, Instant};

use ringway_rpc::{Client, ErrorKind, Request, Result, Router, Server};
use ringway_tests::{Target, scenario};
use rustix::event::{PollFd, PollFlags, poll};

use crate::service::*;

/// Runs the loop until no call is open. It sleeps for as long as `arm` allows, so a lost wake-up hangs it.
fn run_loop(client: &mut Client) -> Vec<Result<usize>> {
    let mut outcomes = Vec::new();
    loop {
        client.try_drain(|_, reply| outcomes.push(reply.map(|reply| reply.len())));
        if client.open_calls() == 0 {
            return outcomes;
        }
        let wakeup = client.arm().unwrap();
        let mut fds =
            Vec::from_iter(wakeup.descriptor.iter().map(|fd| PollFd::new(fd, PollFlags::IN)));
        let time =
            wakeup.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        poll(&mut fds, time.map(|time| time.try_into().unwrap()).as_ref()).unwrap();
    }
}

fn router() -> Router {
    let held = std::sync::Mutex::new(Vec::new());
    Router::new().raw(ECHO, |call, answer| answer.send(call.body())).raw(HOLD, move |_, answer| {
        held.lock().unwrap().push(answer.defer());
        Ok(())
    })
}

#[scenario(fewer_cards, one_device_mode)]
fn a_loop_is_woken_for_room_replies_deadlines_and_reconnects(t: &Target) {
    let server = Server::bind_with(&t.address, router(), &server_options(t)).unwrap();
    let mut client = Client::connect_lazy([server.local_addr()], &options(t)).unwrap();
    // Far more than the ring takes.
    for _ in 0..200 {
        client.start(Request::new(ECHO, vec![0; 3000]));
    }
    let lengths = Vec::from_iter(run_loop(&mut client).into_iter().map(Result::unwrap));
    assert_eq!(lengths, [3000; 200]);

    client.start(Request::new(HOLD, b"").timeout(Duration::from_millis(20)));
    assert_rpc_fails(run_loop(&mut client).remove(0), ErrorKind::DeadlineExceeded);
}

#[scenario(fewer_cards, one_device_mode)]
fn a_one_way_call_that_would_wait_is_not_sent(t: &Target) {
    let limited = server_options(t).max_pending(1);
    let server = Server::bind_with(&t.address, router(), &limited).unwrap();
    let mut client = Client::connect_with(server.local_addr(), &options(t)).unwrap();
    client.try_notify(Request::new(HOLD, b"")).unwrap();
    let refused = loop {
        if let Err(error) = client.try_notify(Request::new(HOLD, [0; 3000])) {
            break error;
        }
    };
    assert_eq!((refused.kind(), refused.may_have_run()), (ErrorKind::Full, false));
    assert_eq!(client.open_calls(), 0);
}
