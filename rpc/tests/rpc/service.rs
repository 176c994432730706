//! One set of methods, served by the reactor or by tokio, so that a scenario can try both.

use std::fmt::Debug;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Instant;

use ringway::{Address, Config, Pool};
use ringway_rpc::tokio as asynchronous;
use ringway_rpc::{
    Client, ClientOptions, Error, ErrorKind, InPlace, Method, Monitor, Responder, Response, Result,
    Router, Server, ServerOptions,
};
use ringway_tests::{Target, eventually, fill};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::oneshot;

/// Answers with the call's own body and attachment.
pub(crate) const ECHO: u16 = 1;
/// Echoes the body when the test calls `HeldCall::release`.
pub(crate) const HOLD: u16 = 2;
/// Panics: with an empty body at once, and otherwise while it writes the reply.
pub(crate) const PANIC: u16 = 3;
/// Fails with the application error 403.
pub(crate) const REFUSE: u16 = 4;
/// Takes a length, and answers with that much of the pattern of seed 1.
pub(crate) const SIZED: u16 = 5;
/// The body is the number of `COUNT` calls that came before. The call is counted only if that is
/// right, so the count also checks the order.
pub(crate) const COUNT: u16 = 6;
pub(crate) const DIVIDE: Method<(i64, i64), i64> = Method::new(7);
/// The reactor only: returns without an answer.
pub(crate) const SILENT: u16 = 8;
/// The reactor only: ends the caller's connection.
pub(crate) const HANG_UP: u16 = 9;

/// What runs a server.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Flavor {
    Reactor,
    Tokio,
    /// A tokio runtime with two worker threads.
    TokioThreads,
}

pub(crate) const FLAVORS: [Flavor; 2] = [Flavor::Reactor, Flavor::Tokio];
pub(crate) const ALL_FLAVORS: [Flavor; 3] = [Flavor::Reactor, Flavor::Tokio, Flavor::TokioThreads];

/// How a held call gets its reply.
enum ReplyPath {
    Responder(Responder),
    Task(oneshot::Sender<()>),
}

/// A call of `HOLD`.
pub(crate) struct HeldCall {
    pub(crate) body: Vec<u8>,
    pub(crate) deadline: Option<Instant>,
    reply_path: ReplyPath,
}

impl HeldCall {
    pub(crate) fn is_cancelled(&self) -> bool {
        match &self.reply_path {
            ReplyPath::Responder(responder) => responder.is_cancelled(),
            ReplyPath::Task(task) => task.is_closed(),
        }
    }

    pub(crate) fn release(self) {
        match self.reply_path {
            ReplyPath::Responder(responder) => responder.send(self.body).unwrap(),
            ReplyPath::Task(task) => drop(task.send(())),
        }
    }
}

/// What the handlers share with the test.
#[derive(Default)]
pub(crate) struct ServiceState {
    pub(crate) held: Mutex<Vec<HeldCall>>,
    pub(crate) counted: AtomicU64,
}

impl ServiceState {
    /// Waits for exactly `count` calls of `HOLD`, and takes them.
    #[track_caller]
    pub(crate) fn take_held(&self, count: usize) -> Vec<HeldCall> {
        eventually("the calls are held", || self.held.lock().unwrap().len() >= count);
        let held = std::mem::take(&mut *self.held.lock().unwrap());
        assert_eq!(held.len(), count);
        held
    }

    fn hold(&self, body: &[u8], deadline: Option<Instant>, reply_path: ReplyPath) {
        self.held.lock().unwrap().push(HeldCall { body: body.to_vec(), deadline, reply_path });
    }

    fn count(&self, body: &[u8]) -> [u8; 0] {
        let _ = self.counted.compare_exchange(number(body), number(body) + 1, SeqCst, SeqCst);
        []
    }
}

pub(crate) fn number(body: &[u8]) -> u64 {
    u64::from_le_bytes(*body.first_chunk().unwrap())
}

fn echo<B: ringway_rpc::Body>(
    body: B,
    attached: Option<&[u8]>,
    pool: &Pool,
) -> Result<Response<B>> {
    let Some(attached) = attached else { return Ok(Response::new(body)) };
    let mut buf = pool.alloc(attached.len())?;
    buf.copy_from_slice(attached);
    Ok(Response::new(body).attach(buf))
}

fn sized(body: &[u8]) -> Response<impl ringway_rpc::Body + use<>> {
    Response::new(InPlace::new(number(body) as usize, |to| fill(to, 1)))
}

fn divide((a, b): (i64, i64)) -> Result<i64> {
    a.checked_div(b).ok_or_else(|| Error::application(22, "division by zero"))
}

/// Panics without printing anything.
pub(crate) fn panic_silently() -> ! {
    std::panic::resume_unwind(Box::new("a secret"))
}

fn router(state: &Arc<ServiceState>) -> Router {
    let holds = state.clone();
    let counts = state.clone();
    Router::new()
        .raw(ECHO, |call, answer| answer.send(echo(call.body(), call.attachment(), call.pool())?))
        .raw(HOLD, move |call, answer| {
            holds.hold(call.body(), call.deadline(), ReplyPath::Responder(answer.defer()));
            Ok(())
        })
        .raw(PANIC, |call, answer| match call.body() {
            b"" => panic_silently(),
            _ => answer.send(InPlace::new(8, |_| panic_silently())),
        })
        .raw(REFUSE, |_, _| Err(Error::application(403, "non è permesso")))
        .raw(SIZED, |call, answer| answer.send(sized(call.body())))
        .raw(COUNT, move |call, answer| answer.send(counts.count(call.body())))
        .typed(DIVIDE, divide)
        .raw(SILENT, |_, _| Ok(()))
        .raw(HANG_UP, |_, answer| {
            answer.abort_connection();
            Ok(())
        })
}

fn async_router(state: &Arc<ServiceState>) -> asynchronous::Router {
    let holds = state.clone();
    let counts = state.clone();
    asynchronous::Router::new()
        .raw(ECHO, async |call| echo(call.body().to_vec(), call.attachment(), call.pool()))
        .raw(HOLD, move |call| {
            let (task, released) = oneshot::channel();
            holds.hold(call.body(), call.deadline(), ReplyPath::Task(task));
            async move {
                released.await.unwrap_or_else(|_| panic_silently());
                Ok(Response::new(call.into_payload()))
            }
        })
        .raw(PANIC, async |call| match call.body() {
            b"" => panic_silently(),
            _ => Ok(Response::new(InPlace::new(8, |_| panic_silently()))),
        })
        .raw(REFUSE, async |_| Err::<Response, _>(Error::application(403, "non è permesso")))
        .raw(SIZED, async |call| Ok(sized(call.body())))
        .raw(COUNT, move |call| std::future::ready(Ok(Response::new(counts.count(call.body())))))
        .typed(DIVIDE, async |pair| divide(pair))
}

pub(crate) fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().unwrap()
}

/// Pauses tokio's clock. A paused clock jumps ahead whenever the runtime is idle, unless a blocking
/// task is running. So this starts one, which runs until the returned sender is dropped.
pub(crate) fn hold_clock() -> mpsc::Sender<()> {
    tokio::time::pause();
    let (hold, held) = mpsc::channel();
    tokio::task::spawn_blocking(move || held.recv());
    hold
}

pub(crate) type Routers = (Router, asynchronous::Router);

/// A running server, which shuts down when it is dropped.
pub(crate) struct Service {
    pub(crate) address: Address,
    pub(crate) state: Arc<ServiceState>,
    pub(crate) monitor: Monitor,
    stop: Option<Box<dyn FnOnce() -> Result<()> + Send>>,
}

impl Service {
    pub(crate) fn start(t: &Target, flavor: Flavor) -> Self {
        Self::with_config(t, flavor, &t.config())
    }

    pub(crate) fn with_config(t: &Target, flavor: Flavor, config: &Config) -> Self {
        Self::at(t, &t.address, flavor, ServerOptions::default().config(config))
    }

    pub(crate) fn at(t: &Target, address: &str, flavor: Flavor, options: ServerOptions) -> Self {
        let state = Arc::default();
        let routers = (router(&state), async_router(&state));
        Self::serve(t, address, flavor, options, state, routers)
    }

    /// Serves other methods than the usual ones.
    pub(crate) fn of(t: &Target, flavor: Flavor, routers: Routers) -> Self {
        Self::of_with(t, flavor, &t.config(), routers)
    }

    pub(crate) fn of_with(t: &Target, flavor: Flavor, config: &Config, routers: Routers) -> Self {
        let options = ServerOptions::default().config(config);
        Self::serve(t, &t.address, flavor, options, Arc::default(), routers)
    }

    /// Serves the usual methods, and those that `add` adds.
    pub(crate) fn extended(
        t: &Target,
        flavor: Flavor,
        options: ServerOptions,
        add: impl FnOnce(Routers) -> Routers,
    ) -> Self {
        let state = Arc::default();
        let routers = add((router(&state), async_router(&state)));
        Self::serve(t, &t.address, flavor, options, state, routers)
    }

    fn serve(
        t: &Target,
        address: &str,
        flavor: Flavor,
        options: ServerOptions,
        state: Arc<ServiceState>,
        routers: Routers,
    ) -> Self {
        if flavor == Flavor::Reactor {
            let server = Server::bind_with(address, routers.0, &options).unwrap();
            let address = server.local_addr();
            let monitor = server.monitor();
            return Self { address, state, monitor, stop: Some(Box::new(|| server.shutdown())) };
        }
        let mut runtime = runtime();
        if flavor == Flavor::TokioThreads {
            let t = t.clone();
            let mut builder = Builder::new_multi_thread();
            builder.worker_threads(2).on_thread_start(move || t.enter());
            runtime = builder.enable_all().build().unwrap();
        }
        let router = routers.1;
        let t = t.clone();
        let server = runtime.block_on(asynchronous::Server::bind_with(address, &options)).unwrap();
        let address = server.local_addr();
        let monitor = server.monitor();
        let (stop, stopped) = oneshot::channel::<()>();
        let thread = thread::spawn(move || {
            t.enter();
            runtime.block_on(server.serve_with_shutdown(router, async { drop(stopped.await) }))
        });
        let stop = move || {
            drop(stop);
            thread.join().unwrap()
        };
        Self { address, state, monitor, stop: Some(Box::new(stop)) }
    }

    pub(crate) fn client(&self, t: &Target) -> Client {
        Client::connect_with(&self.address, &options(t)).unwrap()
    }

    pub(crate) fn shutdown(mut self) -> Result<()> {
        self.stop.take().unwrap()()
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.state.held.lock().unwrap_or_else(|poisoned| poisoned.into_inner()).clear();
        if let Some(stop) = self.stop.take() {
            // A scenario that cares about the result calls `shutdown`.
            let _ = stop();
        }
    }
}

pub(crate) fn options(t: &Target) -> ClientOptions {
    ClientOptions::default().config(&t.config())
}

pub(crate) fn server_options(t: &Target) -> ServerOptions {
    ServerOptions::default().config(&t.config())
}

#[track_caller]
pub(crate) fn assert_rpc_fails(result: Result<impl Debug>, kind: ErrorKind) -> Error {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    error
}
