//! The one rdma_cm event channel of all established connections.
//!
//! A background task reads it, records each event for its connection, and schedules that connection's own
//! task. It takes no lock of a connection, so no connection can hold up another's events.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use super::errors::{fatal_verb_error, verb_failed};
use crate::background::{Task, TaskHandle, TaskStatus};
use crate::error::{Error, Result};
use crate::sys::linux::poll::{READABLE, WaitSet};
use crate::sys::linux::process::{ForkGeneration, PerProcess};
use crate::sys::lock;
use crate::sys::verbs::cm::{self, CmChannel, CmId, CmIdKey};

/// Events read in one turn, so that a flood of them leaves time for other tasks.
const EVENTS_PER_TURN: usize = 256;
/// How soon to try again to read an event for which there was no memory.
const RETRY_PERIOD: Duration = Duration::from_millis(1);

/// The channel for new connections. It lives for as long as a `CmSubscription` holds it.
static CURRENT: PerProcess<Weak<SharedChannel>> = PerProcess::new();

/// The events that one connection has had since it last asked.
pub(super) struct CmEvents {
    /// One bit for each `RDMA_CM_EVENT_*` value. A repeat tells nothing new, so this needs no limit.
    kinds: u64,
    /// Why no further event will come.
    pub(super) error: Option<Error>,
}

impl CmEvents {
    pub(super) fn contains(&self, kind: u32) -> bool {
        self.kinds & 1 << kind != 0
    }
}

#[derive(Default)]
struct Subscriber {
    /// As `CmEvents::kinds`.
    kinds: u64,
    /// `None` until the connection has been built.
    task: Option<TaskHandle>,
}

#[derive(Default)]
struct Subscribers {
    by_id: HashMap<CmIdKey, Subscriber>,
    /// Why the channel cannot be read any more.
    error: Option<Error>,
}

impl Subscribers {
    fn of(&mut self, id: &CmId) -> &mut Subscriber {
        self.by_id.get_mut(&id.key()).expect("there until its subscription is dropped")
    }
}

struct SharedChannel {
    channel: Arc<CmChannel>,
    subscribers: Arc<Mutex<Subscribers>>,
    reader: TaskHandle,
}

impl SharedChannel {
    /// The channel for new connections. It is opened if there is none that works.
    fn current() -> Result<Arc<Self>> {
        let mut current = lock(CURRENT.get());
        if let Some(shared) = current.upgrade()
            && lock(&shared.subscribers).error.is_none()
        {
            return Ok(shared);
        }
        let reader = TaskHandle::new()?;
        let channel = CmChannel::new(cm::load()?)
            .map_err(|cause| verb_failed("create an rdma_cm event channel", cause))?;
        let subscribers = Arc::<Mutex<Subscribers>>::default();
        reader.start(EventReader { channel: channel.clone(), subscribers: subscribers.clone() });
        let shared = Arc::new(Self { channel, subscribers, reader });
        *current = Arc::downgrade(&shared);
        Ok(shared)
    }
}

impl Drop for SharedChannel {
    fn drop(&mut self) {
        self.reader.cancel();
    }
}

struct EventReader {
    channel: Arc<CmChannel>,
    subscribers: Arc<Mutex<Subscribers>>,
}

impl EventReader {
    /// Returns false if there was none.
    fn route_one_event(&self) -> io::Result<bool> {
        // Locked before the read, so that the event's key cannot pass to a new id in between.
        let mut subscribers = lock(&self.subscribers);
        let Some(event) = self.channel.next_event()? else { return Ok(false) };
        if let Some(subscriber) = subscribers.by_id.get_mut(&event.id) {
            subscriber.kinds |= 1u64.checked_shl(event.kind).unwrap_or(0);
            subscriber.task.iter().for_each(TaskHandle::schedule);
        }
        Ok(true)
    }

    fn fail_all(&self, error: Error) -> TaskStatus {
        let mut subscribers = lock(&self.subscribers);
        subscribers.error = Some(error);
        for subscriber in subscribers.by_id.values() {
            subscriber.task.iter().for_each(TaskHandle::schedule);
        }
        TaskStatus::Done
    }
}

impl Task for EventReader {
    fn run(&mut self, waits: &mut WaitSet) -> TaskStatus {
        for _ in 0..EVENTS_PER_TURN {
            match self.route_one_event() {
                Ok(true) => {}
                Ok(false) => break,
                // librdmacm allocates each event before it reads it, so none is lost.
                Err(cause) if cause.raw_os_error() == Some(libc::ENOMEM) => {
                    return TaskStatus::Wait(Some(Instant::now() + RETRY_PERIOD));
                }
                Err(cause) => {
                    return self.fail_all(fatal_verb_error("read a connection event", cause));
                }
            }
        }
        waits.add(self.channel.clone(), READABLE);
        TaskStatus::Wait(None)
    }

    fn handle_panic(&mut self, error: Error) -> TaskStatus {
        self.fail_all(error)
    }
}

/// Collects the events of one id on the shared channel.
pub(super) struct CmSubscription {
    /// Held so that no other id can have its key.
    pub(super) id: Arc<CmId>,
    shared: Arc<SharedChannel>,
    fork_generation: ForkGeneration,
}

impl CmSubscription {
    /// Moves `id` to the shared channel, with the events that wait for it.
    pub(super) fn new(id: &Arc<CmId>) -> Result<Self> {
        let shared = SharedChannel::current()?;
        lock(&shared.subscribers).by_id.insert(id.key(), Subscriber::default());
        let this = Self { id: id.clone(), shared, fork_generation: ForkGeneration::current() };
        id.move_to(&this.shared.channel)
            .map_err(|cause| verb_failed("move a connection to the event channel", cause))?;
        Ok(this)
    }

    /// Has each further event schedule `task`.
    pub(super) fn notify(&self, task: &TaskHandle) {
        lock(&self.shared.subscribers).of(&self.id).task = Some(task.clone());
    }

    pub(super) fn take_events(&self) -> CmEvents {
        let mut subscribers = lock(&self.shared.subscribers);
        let kinds = std::mem::take(&mut subscribers.of(&self.id).kinds);
        CmEvents { kinds, error: subscribers.error.clone() }
    }
}

impl Drop for CmSubscription {
    fn drop(&mut self) {
        // In a forked child the lock may be held for good.
        if self.fork_generation.is_current() {
            lock(&self.shared.subscribers).by_id.remove(&self.id.key());
        }
    }
}
