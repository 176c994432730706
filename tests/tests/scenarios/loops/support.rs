//! Helpers that the event-loop scenarios share.

use std::sync::mpsc;
use std::time::Duration;

use ringway::reactor::{Builder, Context, Event, Handle, Placement, Reactor};
use ringway::{Address, Config, Connection, ErrorKind, Result};

use ringway_tests::{HANG_TIMEOUT, Target};

/// Long enough for a spurious wake-up to show. No test needs anything to happen within this time.
pub(super) const SHORT_WAIT: Duration = Duration::from_millis(30);

pub(super) fn small_ring(t: &Target) -> Config {
    t.config().ring_size(4096)
}

/// Runs `body` in a thread that belongs to the target.
pub(super) fn spawn<T: Send + 'static>(
    t: &Target,
    body: impl FnOnce() -> T + Send + 'static,
) -> std::thread::JoinHandle<T> {
    let t = t.clone();
    std::thread::spawn(move || {
        t.enter();
        body()
    })
}

/// Sends numbered messages until one is refused, and returns how many went.
pub(super) fn try_send_until_full(mut try_send: impl FnMut(&[u8]) -> Result<()>) -> u64 {
    let refused = |number: &u64| match try_send(&ringway_tests::pattern(*number, 400)) {
        Err(error) if error.kind() != ErrorKind::Full => panic!("{error}"),
        sent => sent.is_err(),
    };
    (0..).find(refused).unwrap()
}

pub(super) fn recv_vec(conn: &mut Connection) -> Vec<u8> {
    conn.recv_timeout(HANG_TIMEOUT).unwrap().expect("the peer has not finished").to_vec()
}

pub(super) fn block_on<T>(future: impl Future<Output = T>) -> T {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(future)
}

pub(super) fn echo(conn: &mut Context<'_, ()>, event: Event<'_>) {
    let Event::Message(message) = event else { return };
    if conn.send(&message).is_err() {
        conn.close();
    }
}

/// A listening reactor that reports how its connections begin and end.
pub(super) struct Service {
    pub(super) reactor: Reactor<()>,
    pub(super) address: Address,
    config: Config,
    handles: mpsc::Receiver<Handle>,
    outcomes: mpsc::Receiver<Result<()>>,
    notifications: mpsc::Receiver<()>,
}

impl Service {
    pub(super) fn start(
        t: &Target,
        handler: impl FnMut(&mut Context<'_, ()>, Event<'_>) + Clone + Send + 'static,
    ) -> Self {
        Self::start_with(t, Reactor::builder(), &small_ring(t), handler)
    }

    pub(super) fn start_with(
        t: &Target,
        builder: Builder,
        config: &Config,
        mut handler: impl FnMut(&mut Context<'_, ()>, Event<'_>) + Clone + Send + 'static,
    ) -> Self {
        let (began, handles) = mpsc::channel();
        let (ended, outcomes) = mpsc::channel();
        let (notified, notifications) = mpsc::channel();
        let reactor = builder.start(move |conn, (): &mut (), event| {
            match &event {
                Event::Established => _ = began.send(conn.handle().clone()),
                Event::Closed(outcome) => _ = ended.send(outcome.clone()),
                Event::Notified => _ = notified.send(()),
                _ => {}
            }
            handler(conn, event);
        });
        let reactor = reactor.unwrap();
        let address = reactor.listen_with(&t.address, config, Placement::Spread, || ()).unwrap();
        Self { reactor, address, config: config.clone(), handles, outcomes, notifications }
    }

    pub(super) fn try_client(&self) -> Result<Connection> {
        Connection::connect_with(&self.address, &self.config)
    }

    /// A client, and the server's handle for it.
    pub(super) fn client(&self) -> (Connection, Handle) {
        (self.try_client().unwrap(), self.next_handle())
    }

    pub(super) fn next_handle(&self) -> Handle {
        self.handles.recv_timeout(HANG_TIMEOUT).expect("a connection begins")
    }

    /// Returns once the reactor has given this connection a whole turn: the second `Notified` comes
    /// after the turn that delivered the first.
    pub(super) fn wait_for_turn(&self, handle: &Handle) {
        for _ in 0..2 {
            handle.notify();
            self.notifications.recv_timeout(HANG_TIMEOUT).expect("the core runs");
        }
    }

    pub(super) fn outcome(&self) -> Result<()> {
        self.outcomes.recv_timeout(HANG_TIMEOUT).expect("a connection ends")
    }
}

/// Settings for a reactor on which all connections share a thread.
pub(super) fn one_core() -> Builder {
    Reactor::builder().cores([rustix::thread::sched_getcpu()])
}
