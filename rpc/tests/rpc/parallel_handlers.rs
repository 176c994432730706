//! On a tokio runtime with several threads, a handler that keeps its thread holds up no other call.

use std::sync::{Arc, Mutex, mpsc};

use ringway_rpc::tokio::{Router, Server};
use ringway_rpc::{Call, Client, ErrorKind, Response, Result, ServerOptions};
use ringway_tests::{HANG_TIMEOUT, Target, eventually, scenario};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::oneshot;
use tokio::task::{self, JoinHandle};

use crate::calls::numbered;
use crate::service::*;

/// The arguments of `ECHO`. With any but `QUICK` the handler blocks its thread until the test releases it,
/// and then does what the name says.
const QUICK: u64 = 0;
const THEN_REPLY: u64 = 1;
const THEN_WAIT: u64 = 2;
const THEN_PANIC: u64 = 3;
const THEN_WAIT_AND_PANIC: u64 = 4;
const THEN_HANG: u64 = 5;

/// A handler that is blocking its thread.
struct Blocked {
    release_tx: mpsc::Sender<()>,
    /// It is disconnected when the handler's future is dropped.
    alive_rx: mpsc::Receiver<()>,
}

impl Blocked {
    /// Lets the handler go on, and waits until its future is gone.
    fn release(self) {
        drop(self.release_tx);
        let ended = self.alive_rx.recv_timeout(HANG_TIMEOUT);
        assert_eq!(ended, Err(mpsc::RecvTimeoutError::Disconnected));
    }
}

#[derive(Default)]
struct State {
    blocked: Mutex<Vec<Blocked>>,
    last_task: Mutex<Option<task::Id>>,
}

/// Answers whether the last call ran in the same task.
async fn handle(state: Arc<State>, call: Call) -> Result<Response<[u8; 1]>> {
    let is_same_task = state.last_task.lock().unwrap().replace(task::id()) == Some(task::id());
    let response = Response::new([is_same_task.into()]);
    let argument = number(call.body());
    if argument == QUICK {
        return Ok(response);
    }
    let (release_tx, release_rx) = mpsc::channel();
    let (_alive_tx, alive_rx) = mpsc::channel();
    state.blocked.lock().unwrap().push(Blocked { release_tx, alive_rx });
    let _ = release_rx.recv();
    match argument {
        THEN_WAIT | THEN_WAIT_AND_PANIC => task::yield_now().await,
        THEN_HANG => std::future::pending().await,
        _ => {}
    }
    if matches!(argument, THEN_PANIC | THEN_WAIT_AND_PANIC) {
        panic_silently()
    } else {
        Ok(response)
    }
}

struct Fixture {
    client: Client,
    state: Arc<State>,
    stop_tx: oneshot::Sender<()>,
    serving: JoinHandle<Result<()>>,
    runtime: Runtime,
}

impl Fixture {
    fn new(t: &Target) -> Self {
        let runtime = Builder::new_multi_thread().worker_threads(3).enable_all().build().unwrap();
        let options = ServerOptions::default().config(&t.config()).grace(HANG_TIMEOUT);
        let server = runtime.block_on(Server::bind_with(&t.address, &options)).unwrap();
        let address = server.local_addr();
        let state = Arc::<State>::default();
        let shared = state.clone();
        let router = Router::new().raw(ECHO, move |call| handle(shared.clone(), call));
        let (stop_tx, stop_rx) = oneshot::channel();
        let serving =
            runtime.spawn(server.serve_with_shutdown(router, async { drop(stop_rx.await) }));
        let client = Client::connect_with(address, &self::options(t)).unwrap();
        Self { client, state, stop_tx, serving, runtime }
    }

    /// Makes quick calls until a hundred in a row have shared a task.
    fn warm_up(&mut self) {
        eventually("quick calls share a task", || {
            let calls = [(); 100].map(|()| self.client.start(numbered(ECHO, QUICK)));
            calls.map(|id| self.client.wait(id).unwrap()[0]) == [1; 100]
        });
    }

    /// Waits until a handler blocks, and checks that another call is answered meanwhile.
    fn take_blocked(&mut self) -> Blocked {
        eventually("a handler blocks", || !self.state.blocked.lock().unwrap().is_empty());
        let blocked = self.state.blocked.lock().unwrap().remove(0);
        self.call_quick();
        blocked
    }

    fn call_quick(&mut self) {
        self.client.call(numbered(ECHO, QUICK).timeout(HANG_TIMEOUT)).unwrap();
    }
}

#[scenario(on(sockets), because = "tasks are alike on every back end")]
fn the_first_calls_of_a_method_run_in_parallel(t: &Target) {
    let mut fixture = Fixture::new(t);
    let calls = [(); 2].map(|()| fixture.client.start(numbered(ECHO, THEN_REPLY)));
    let blocked = [fixture.take_blocked(), fixture.take_blocked()];
    blocked.into_iter().for_each(Blocked::release);
    for id in calls {
        assert_eq!(*fixture.client.wait(id).unwrap(), [0], "it had a task of its own");
    }
}

#[scenario(on(sockets), because = "tasks are alike on every back end")]
fn a_quick_method_that_turns_slow_holds_up_no_other_call(t: &Target) {
    let mut fixture = Fixture::new(t);
    for argument in [THEN_REPLY, THEN_WAIT, THEN_PANIC, THEN_WAIT_AND_PANIC] {
        fixture.warm_up();
        let mut batch = fixture.client.batch();
        let [before, slow] = [QUICK, argument].map(|n| batch.start(numbered(ECHO, n)));
        drop(batch);
        fixture.client.wait(before).unwrap();
        fixture.take_blocked().release();
        let result = fixture.client.wait(slow);
        match argument {
            THEN_REPLY | THEN_WAIT => drop(result.unwrap()),
            _ => drop(assert_rpc_fails(result, ErrorKind::Internal)),
        }
        fixture.call_quick();
    }
}

#[scenario(on(sockets), because = "tasks are alike on every back end")]
fn a_call_that_turned_slow_ends_when_it_is_cancelled(t: &Target) {
    let mut fixture = Fixture::new(t);
    fixture.warm_up();
    let id = fixture.client.start(numbered(ECHO, THEN_HANG));
    let blocked = fixture.take_blocked();
    fixture.client.cancel(id);
    fixture.call_quick();
    blocked.release();
}

#[scenario(on(sockets), because = "tasks are alike on every back end")]
fn a_shutdown_waits_for_a_one_way_call_that_turned_slow(t: &Target) {
    let mut fixture = Fixture::new(t);
    fixture.warm_up();
    fixture.client.notify(numbered(ECHO, THEN_WAIT)).unwrap();
    let blocked = fixture.take_blocked();
    let Fixture { client, stop_tx, mut serving, runtime, .. } = fixture;
    client.close().unwrap();
    drop(stop_tx);
    let brief = std::time::Duration::from_millis(50);
    assert!(runtime.block_on(async { tokio::time::timeout(brief, &mut serving).await }).is_err());
    blocked.release();
    runtime.block_on(serving).unwrap().unwrap();
}

#[scenario(on(sockets), because = "tasks are alike on every back end")]
fn cancelling_the_server_aborts_a_connection_whose_handler_blocks(t: &Target) {
    let mut fixture = Fixture::new(t);
    fixture.warm_up();
    let id = fixture.client.start(numbered(ECHO, THEN_HANG));
    let blocked = fixture.take_blocked();
    fixture.serving.abort();
    assert_rpc_fails(fixture.client.wait(id), ErrorKind::Transport);
    blocked.release();
}
