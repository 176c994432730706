//! The library's own threads take no signals, and none of the application's code can block them.

use std::fs;
use std::pin::pin;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::time::Duration;

use ringway::ErrorKind;
use ringway_tests::{HANG_TIMEOUT, Target, assert_fails, eventually, is_full_run, scenario};
use tracing::{Event, Metadata, Subscriber, span};

/// A waker or a `tracing` subscriber that runs the closure whenever it is called.
struct Callback<F>(F);

impl<F: Fn()> Wake for Callback<F> {
    fn wake(self: Arc<Self>) {
        self.0();
    }
}

impl<F: Fn() + 'static> Subscriber for Callback<F> {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        *metadata.level() <= tracing::Level::INFO
    }

    fn event(&self, _: &Event<'_>) {
        self.0();
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

static MISBEHAVIOURS: AtomicUsize = AtomicUsize::new(0);

/// Blocks for ever or panics, as the process's argument says.
fn misbehaviour(t: &Target) -> impl Fn() + Send + Sync + use<> {
    let blocks = t.arg == "block";
    move || {
        MISBEHAVIOURS.fetch_add(1, SeqCst);
        assert!(blocks, "the application panics on purpose");
        loop {
            thread::park();
        }
    }
}

/// Runs `scenario` in a process for each misbehaviour. That process must also be able to exit.
fn with_each_misbehaviour(t: &Target, scenario: fn(&Target)) {
    for how in ["block", "panic"] {
        t.peer().arg(how).alone(scenario);
    }
}

fn runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

/// Accepts, losses and both kinds of close all need the background thread.
fn assert_background_works(t: &Target) {
    let (a, mut b) = t.pair();
    a.abort();
    assert_fails(b.recv_timeout(HANG_TIMEOUT), ErrorKind::PeerLost, &[]);
    assert_fails(b.close(), ErrorKind::PeerLost, &[]);
    let (a, b) = t.pair();
    runtime().block_on(ringway::tokio::Connection::from(a).close()).unwrap();
    b.close().unwrap();
}

/// Starts async closes until one returns `Pending`. Then calls `waiting` with that connection's
/// receiver, and with a function that polls the close again.
fn while_closing(
    t: &Target,
    waker: &Waker,
    waiting: impl FnOnce(ringway::Receiver, &mut dyn FnMut() -> Poll<ringway::Result<()>>),
) {
    let runtime = runtime();
    let _inside = runtime.enter();
    loop {
        let (a, _b) = t.pair();
        let (tx, rx) = a.into_split();
        let mut close = pin!(ringway::tokio::Sender::from(tx).close());
        let mut poll = || close.as_mut().poll(&mut Context::from_waker(waker));
        // If it is ready, the background thread was quicker than the poll, so try again.
        if poll().is_pending() {
            return waiting(rx, &mut poll);
        }
    }
}

#[scenario(fewer_cards)]
fn a_waker_that_blocks_or_panics_holds_up_nobody_else(t: &Target) {
    with_each_misbehaviour(t, |t| {
        let waker = Waker::from(Arc::new(Callback(misbehaviour(t))));
        while_closing(t, &waker, |rx, poll| {
            eventually("the waker is called", || MISBEHAVIOURS.load(SeqCst) > 0);
            assert_background_works(t);
            assert!(matches!(poll(), Poll::Ready(Ok(()))));
            drop(rx);
        });
    });
}

#[scenario(fewer_cards)]
fn a_subscriber_that_blocks_or_panics_holds_up_no_connection(t: &Target) {
    with_each_misbehaviour(t, |t| {
        tracing::subscriber::set_global_default(Callback(misbehaviour(t))).unwrap();
        let (mut a, b) = t.pair();
        b.abort();
        assert_fails(a.recv_timeout(HANG_TIMEOUT), ErrorKind::PeerLost, &[]);
        eventually("the failure is logged", || MISBEHAVIOURS.load(SeqCst) > 0);
        assert_background_works(t);
    });
}

#[scenario(on(tcp, tls, rdma), fewer_cards, because = "shared memory copies the buffer at once")]
fn an_owner_that_panics_lets_the_close_and_the_exit_finish(t: &Target) {
    struct Owner(Vec<u8>);
    impl Drop for Owner {
        fn drop(&mut self) {
            MISBEHAVIOURS.fetch_add(1, SeqCst);
            panic!("the application panics on purpose");
        }
    }
    t.alone(|t| {
        let (mut a, b) = t.pair();
        // More than both of TCP's socket buffers hold.
        let mut owner = Owner(vec![1; 24 << 20]);
        let memory = NonNull::from(owner.0.as_mut_slice());
        // SAFETY: the vector owns the memory, and is given away with it.
        let buf = unsafe { a.pool().register(memory, owner) };
        a.send_buf(buf).unwrap();
        assert_fails(a.close_timeout(Duration::from_millis(10)), ErrorKind::Undelivered, &[]);
        eventually("the owner is dropped", || MISBEHAVIOURS.load(SeqCst) > 0);
        drop(b);
        assert_background_works(t);
    });
}

#[scenario(fewer_cards)]
fn a_close_keeps_its_outcome_when_the_receiver_is_dropped(t: &Target) {
    for _ in 0..10 {
        let (report, woken) = mpsc::channel();
        let waker = Waker::from(Arc::new(Callback(move || report.send(()).unwrap())));
        while_closing(t, &waker, |rx, poll| {
            woken.recv_timeout(HANG_TIMEOUT).unwrap();
            // Dropping the receiver starts a background delivery of its own, with no time limit.
            // The close must not wait for that delivery.
            drop(rx);
            assert!(matches!(poll(), Poll::Ready(Ok(()))));
        });
    }
}

/// The names of the threads that were started since `before` and would take SIGTERM.
fn threads_open_to_signals(before: &[String]) -> Vec<String> {
    let is_open = |id: &String| {
        let status = fs::read_to_string(format!("/proc/self/task/{id}/status")).ok()?;
        let field = |name| status.lines().find_map(|line| line.strip_prefix(name)).unwrap().trim();
        let blocked = u64::from_str_radix(field("SigBlk:"), 16).unwrap();
        // A thread that has ended shows an empty mask, and no threads in its process.
        let is_alive = field("Threads:") != "0";
        (is_alive && blocked >> (libc::SIGTERM - 1) & 1 == 0).then(|| field("Name:").to_owned())
    };
    thread_ids().iter().filter(|id| !before.contains(id)).filter_map(is_open).collect()
}

fn thread_ids() -> Vec<String> {
    let tasks = fs::read_dir("/proc/self/task").unwrap();
    tasks.map(|task| task.unwrap().file_name().into_string().unwrap()).collect()
}

#[scenario(on(sockets, tls, device), because = "the model starts a thread of its own")]
fn no_thread_of_the_library_is_ever_open_to_signals(t: &Target) {
    // A thread that blocked its signals only after it had started would be open to them for just a
    // moment, so this takes many tries.
    let rounds = if is_full_run() { 1000 } else { t.scale(50) };
    for _ in 0..rounds {
        t.alone(|t| {
            let before = thread_ids();
            let assert_quiet = || {
                for _ in 0..20 {
                    assert_eq!(threads_open_to_signals(&before), [""; 0]);
                }
            };
            let listener = t.listen();
            assert_quiet();
            if t.is_tcp() {
                let port = listener.local_addr().port().unwrap();
                let _resolving = ringway::Connecting::start(format!("tcp://localhost:{port}"));
                assert_quiet();
            }
            let _events = t.is_rdma().then(|| ringway::fabric::Events::new().unwrap());
            assert_quiet();
            let _reactor = ringway::reactor::Reactor::<()>::start(|_, _, _| {}).unwrap();
            assert_quiet();
            // The thread that has started them takes signals again. The harness's own thread may not yet,
            // since `pthread_create` blocks all of them until it returns.
            let own_id = rustix::thread::gettid().as_raw_nonzero().to_string();
            let mut others = thread_ids();
            others.retain(|id| *id != own_id);
            assert_eq!(threads_open_to_signals(&others).len(), 1);
        });
    }
}
