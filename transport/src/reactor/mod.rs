//! One pinned thread per core, which calls a handler for each connection's events.
//!
//! ```
//! use ringway::Connection;
//! use ringway::reactor::{Event, Reactor};
//! use std::time::Duration;
//!
//! // Each connection's state is the count of its messages.
//! let reactor = Reactor::start(|conn, count: &mut u64, event| {
//!     if let Event::Message(message) = event {
//!         *count += 1;
//!         if conn.send(&message).is_err() {
//!             conn.close();
//!         }
//!     }
//! })?;
//! let address = reactor.listen("shm://", || 0)?;
//!
//! let mut client = Connection::connect(address)?;
//! client.send(b"hello")?;
//! assert_eq!(&client.recv()?.unwrap()[..], b"hello");
//! client.close()?;
//! reactor.shutdown(Duration::from_secs(5))?;
//! # Ok::<(), ringway::Error>(())
//! ```

// docs/architecture.md says how these fit together. `event_loop` is the place to start reading.
mod conn_entry;
mod conn_state;
mod context;
mod control;
mod dispatcher;
mod event;
mod event_loop;
mod handle;
mod inbox;
mod lifecycle;
mod mailbox;
mod send_backlog;

use std::fmt;
use std::ops::Deref;
use std::sync::mpsc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

pub use context::Context;
pub use control::Control;
use dispatcher::Dispatcher;
pub use event::{Admission, Event};
use event_loop::{CoreSource, EventLoop};
pub use handle::Handle;
pub use inbox::Placement;
use mailbox::IS_REACTOR_THREAD;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::config::Wait;
use crate::error::{Error, ErrorContext, ErrorKind, Result};
use crate::poll::PollSet;
use crate::sys::linux::process::{allow_own_signals, spawn_without_signals};

/// Settings for a [`Reactor`]. They are checked when it starts.
#[derive(Clone, Debug)]
#[must_use]
pub struct Builder {
    cores: Option<Vec<usize>>,
    wait: Wait,
    queue_limit: usize,
}

impl Default for Builder {
    fn default() -> Self {
        Self { cores: None, wait: Wait::default(), queue_limit: 1024 }
    }
}

impl Builder {
    /// The cores to run on, one thread each. By default they are all that the affinity mask allows,
    /// as the starting thread has it.
    pub fn cores(self, cores: impl IntoIterator<Item = usize>) -> Self {
        Self { cores: Some(cores.into_iter().collect()), ..self }
    }

    /// How an idle core waits.
    pub fn wait(self, wait: Wait) -> Self {
        Self { wait, ..self }
    }

    /// How many messages a connection's [`Handle`]s may have waiting, and how many
    /// [`Context::send`] may: 1,024 each by default.
    pub fn queue_limit(self, messages: usize) -> Self {
        Self { queue_limit: messages, ..self }
    }

    /// Starts the threads. Each gets a clone of `handler`.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) for a core that does not exist, lies outside the
    /// affinity mask or is named twice; [`ResourceLimit`](ErrorKind::ResourceLimit).
    pub fn start<S, H>(self, handler: H) -> Result<Reactor<S>>
    where
        S: Send + 'static,
        H: FnMut(&mut Context<'_, S>, &mut S, Event<'_>) + Clone + Send + 'static,
    {
        self.start_per_core(|_| handler.clone())
    }

    /// Like [`start`](Self::start), with a handler that `make` makes for each core's number.
    ///
    /// # Errors
    /// As for `start`.
    pub fn start_per_core<S, H>(self, mut make: impl FnMut(usize) -> H) -> Result<Reactor<S>>
    where
        S: Send + 'static,
        H: FnMut(&mut Context<'_, S>, &mut S, Event<'_>) + Send + 'static,
    {
        if self.queue_limit == 0 {
            return Err(Error::invalid("a reactor's queue_limit must not be zero"));
        }
        let cores = check_cores(self.cores)?;
        let poll_sets = cores.iter().map(|_| PollSet::<CoreSource<S>>::new(self.wait));
        let poll_sets = poll_sets.collect::<Result<Vec<_>>>()?;
        let wakers = poll_sets.iter().map(|poll_set| poll_set.waker().clone()).collect();
        let groups = poll_sets.iter().map(|poll_set| poll_set.group().clone()).collect();
        let control = Control::new(&cores, wakers, groups, self.queue_limit);
        // After an error, dropping this stops the threads that did start.
        let mut reactor = Reactor { control: control.clone(), threads: Vec::new() };
        for (core_index, (poll_set, core)) in poll_sets.into_iter().zip(cores).enumerate() {
            let dispatcher = Dispatcher {
                handler: make(core),
                control: control.clone(),
                core_index,
                core,
                is_stopping: false,
            };
            let event_loop = EventLoop::new(poll_set, dispatcher);
            reactor.threads.push(spawn_pinned(core, move || event_loop.run())?);
        }
        Ok(reactor)
    }
}

/// Returns the `chosen` cores if they are valid, and by default all that the affinity mask allows.
fn check_cores(chosen: Option<Vec<usize>>) -> Result<Vec<usize>> {
    let mask = sched_getaffinity(None).cannot("read the affinity mask")?;
    let allowed: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&core| mask.is_set(core)).collect();
    let Some(cores) = chosen else { return Ok(allowed) };
    for (position, core) in cores.iter().enumerate() {
        if !allowed.contains(core) {
            return Err(Error::invalid(format_args!(
                "core {core} does not exist, or the affinity mask excludes it; choose among \
                 {allowed:?}"
            )));
        }
        if cores[..position].contains(core) {
            return Err(Error::invalid(format_args!("core {core} is named twice")));
        }
    }
    if cores.is_empty() { Err(Error::invalid("a reactor needs a core")) } else { Ok(cores) }
}

/// Starts a reactor thread on `core`, and waits until the thread has pinned itself there.
fn spawn_pinned(
    core: usize,
    work: impl FnOnce() -> Result<()> + Send + 'static,
) -> Result<JoinHandle<Result<()>>> {
    let (pinned_tx, pinned_rx) = mpsc::channel();
    let body = move || {
        allow_own_signals();
        let mut mask = CpuSet::new();
        mask.set(core);
        let pinned = sched_setaffinity(None, &mask).cannot(format_args!("run on core {core}"));
        let _ = pinned_tx.send(pinned.clone());
        IS_REACTOR_THREAD.set(true);
        crate::pool::mark_reactor_thread();
        pinned.and_then(|()| work())
    };
    let thread = spawn_without_signals(&format!("ringway-core{core}"), body)?;
    // The channel is closed only if the thread has panicked, which joining it will report.
    pinned_rx.recv().unwrap_or(Ok(()))?;
    Ok(thread)
}

/// Serves connections on one pinned thread per core. `S` is each connection's own state. It
/// dereferences to [`Control`], which listens and connects.
///
/// - **Callbacks on one core never run concurrently**, nor inside one another, and an established
///   connection stays on its core. They must not block: the whole core waits for them.
/// - A panic in a callback aborts that connection alone. The handler is used again afterwards.
/// - Its threads block all signals but those of their own faults and `SIGPROF`. A thread or a process
///   that a callback starts inherits that mask.
/// - On RDMA a core's connections share its completion queue, and take no file descriptor. Each core uses a
///   completion vector of its own, one whose interrupt is routed to it if there is one. With too few
///   vectors, cores share them evenly.
///
/// Dropping it is a [`shutdown`](Self::shutdown) with no grace period.
pub struct Reactor<S> {
    control: Control<S>,
    threads: Vec<JoinHandle<Result<()>>>,
}

impl Reactor<()> {
    /// Default settings, to change and then start with.
    pub fn builder() -> Builder {
        Builder::default()
    }
}

impl<S> Reactor<S> {
    /// Starts with default settings; see [`Builder::start`].
    ///
    /// # Errors
    /// [`ResourceLimit`](ErrorKind::ResourceLimit) if the process is out of file descriptors or threads.
    pub fn start<H>(handler: H) -> Result<Self>
    where
        S: Send + 'static,
        H: FnMut(&mut Context<'_, S>, &mut S, Event<'_>) + Clone + Send + 'static,
    {
        Builder::default().start(handler)
    }

    /// A [`Control`] to keep, for other threads.
    pub fn control(&self) -> Control<S> {
        self.control.clone()
    }

    /// Stops listening, tells every connection [`Stopping`](Event::Stopping), and serves them until
    /// all have closed or `grace` has passed. Then it closes the rest in order, and aborts those whose
    /// peers do not take what is left within half a second.
    ///
    /// It blocks until each has had its `Closed`, except inside a callback.
    ///
    /// # Errors
    /// [`Undelivered`](ErrorKind::Undelivered) if any connection ended with that meanwhile.
    /// [`Forked`](ErrorKind::Forked) in a forked child, where it stops nothing.
    pub fn shutdown(mut self, grace: Duration) -> Result<()> {
        self.stop(grace)
    }

    fn stop(&mut self, grace: Duration) -> Result<()> {
        let mut threads = std::mem::take(&mut self.threads);
        if let Err(forked) = self.control.fork_generation().check() {
            // The threads are the parent's, and can be neither joined nor detached here.
            std::mem::forget(threads);
            return Err(forked);
        }
        if !threads.is_empty() {
            self.control.stop(Instant::now().checked_add(grace));
        }
        if IS_REACTOR_THREAD.get() {
            // A callback must not block, and might be joining its own thread. This detaches them.
            threads.clear();
        }
        let panicked = |_| Err(Error::new(ErrorKind::Other, "a reactor's thread panicked"));
        let mut first_error = Ok(());
        for thread in threads {
            let result = thread.join().unwrap_or_else(panicked);
            first_error = first_error.and(result);
        }
        first_error
    }
}

impl<S> Deref for Reactor<S> {
    type Target = Control<S>;

    fn deref(&self) -> &Control<S> {
        &self.control
    }
}

impl<S> Drop for Reactor<S> {
    fn drop(&mut self) {
        // The handler has had each error in a `Closed` event.
        let _ = self.stop(Duration::ZERO);
    }
}

impl<S> fmt::Debug for Reactor<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Reactor").field("cores", &self.cores()).finish()
    }
}
