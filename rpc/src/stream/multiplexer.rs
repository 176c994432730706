//! Sends what the streams of one connection have queued, one message of each in turn.
//!
//! Invariant: the multiplexer lets go of a channel whose call has been ended before it takes on a new one, so it
//! holds no more than were open, however long the connection is full.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::Waker;

use super::channel::{Channel, Role};
use crate::error::Error;
use crate::lock;
use crate::send::{Limits, QueuedMessage};
use crate::sink::{MessageSink, SendError, Stall};

/// What a channel has for the multiplexer.
pub(super) enum Output {
    Message(QueuedMessage),
    Answer(QueuedMessage),
}

/// Why [`Multiplexer::send`] has stopped. After the last three, call it again.
pub(crate) enum MultiplexerEvent {
    Idle,
    Stalled(Stall),
    Disconnected(Error),
    /// All items of a server's call have gone, and this is to follow them.
    Answer(QueuedMessage),
    /// An item of the call with this id can never be sent, so the call must be ended.
    Rejected(u64, Error),
}

/// What channels have told the multiplexer since it last looked.
pub(super) struct Inbox {
    notices: Mutex<Vec<Notice>>,
    /// Whether `notices` has any. The lock and the waker order the accesses, so they are `Relaxed`.
    has_notices: AtomicBool,
    /// Of whoever drives the session.
    waker: Mutex<Waker>,
}

pub(super) enum Notice {
    /// The channel has something to send.
    Ready(Arc<Channel>),
    /// The client's application has given up the call with this id.
    Cancelled(u64),
    /// The call with this id has been ended, and sends nothing more.
    Ended(u64),
}

impl Inbox {
    pub(super) fn push(&self, notice: Notice) {
        let mut notices = lock(&self.notices);
        notices.push(notice);
        if !self.has_notices.swap(true, Relaxed) {
            lock(&self.waker).wake_by_ref();
        }
    }
}

/// A channel that may have something to send.
struct Active {
    channel: Arc<Channel>,
    /// Its message that the connection has not taken yet.
    unsent: Option<QueuedMessage>,
}

pub(crate) struct Multiplexer {
    inbox: Arc<Inbox>,
    active: VecDeque<Active>,
    drained_count: u64,
    /// Our window for each stream.
    window: usize,
}

impl Multiplexer {
    pub(crate) fn new(window: usize, waker: Waker) -> Self {
        let inbox = Inbox {
            notices: Mutex::default(),
            has_notices: false.into(),
            waker: Mutex::new(waker),
        };
        Self { inbox: Arc::new(inbox), active: VecDeque::new(), drained_count: 0, window }
    }

    /// Has `waker` woken when there is something new to send.
    #[cfg(feature = "tokio")]
    pub(crate) fn set_waker(&self, waker: &Waker) {
        lock(&self.inbox.waker).clone_from(waker);
    }

    pub(crate) fn new_channel(&self, id: u64, role: Role) -> Arc<Channel> {
        Channel::new(id, role, self.window, Arc::downgrade(&self.inbox))
    }

    #[inline]
    pub(crate) fn owns(&self, channel: &Channel) -> bool {
        channel.inbox.as_ptr() == Arc::as_ptr(&self.inbox)
    }

    #[inline]
    pub(crate) fn has_output(&self) -> bool {
        !self.active.is_empty() || self.inbox.has_notices.load(Relaxed)
    }

    /// Whether `channel` may have something left to send, as far as the notices that were read tell.
    pub(crate) fn has_output_of(&self, channel: &Channel) -> bool {
        self.active.iter().any(|active| active.channel.id == channel.id)
    }

    /// A number that changes whenever a channel has sent all that it had.
    pub(crate) fn drained_count(&self) -> u64 {
        self.drained_count
    }

    /// Takes in what the channels have told it. Call it before [`send`](Self::send) and before
    /// [`new_channel`](Self::new_channel). Returns the ids of the calls that a client's application has given
    /// up, which must now be ended.
    pub(crate) fn read_notices(&mut self) -> Vec<u64> {
        let mut cancelled = Vec::new();
        if !self.inbox.has_notices.load(Relaxed) {
            return cancelled;
        }
        let mut notices = lock(&self.inbox.notices);
        self.inbox.has_notices.store(false, Relaxed);
        for notice in notices.drain(..) {
            match notice {
                Notice::Ready(channel) => self.active.push_back(Active { channel, unsent: None }),
                Notice::Cancelled(id) => cancelled.push(id),
                Notice::Ended(id) => self.active.retain(|active| active.channel.id != id),
            }
        }
        cancelled
    }

    /// Sends until something happens. Credit bounds how long that can take.
    pub(crate) fn send(&mut self, sink: &mut impl MessageSink, limits: Limits) -> MultiplexerEvent {
        // The channels at the back that have stalled since anything was last sent.
        let mut stalled = 0;
        while let Some(Active { channel, unsent }) = self.active.front_mut() {
            let message = match unsent {
                Some(message) => message,
                None => match channel.take_output() {
                    Some(Output::Message(message)) => unsent.insert(message),
                    Some(Output::Answer(answer)) => return MultiplexerEvent::Answer(answer),
                    None => {
                        self.active.pop_front();
                        self.drained_count += 1;
                        continue;
                    }
                },
            };
            let stall = match message.send(sink, limits) {
                Ok(()) => None,
                Err(SendError::Full) => Some(Stall::Room(message.room_needed())),
                Err(SendError::NoMemory) => Some(Stall::Memory),
                Err(SendError::Rejected(error)) => {
                    *unsent = None;
                    return MultiplexerEvent::Rejected(channel.id, error);
                }
                Err(SendError::Disconnected(error)) => {
                    *unsent = None;
                    return MultiplexerEvent::Disconnected(error);
                }
            };
            match stall {
                None => {
                    *unsent = None;
                    stalled = 0;
                }
                // While a large message waits for the pool, the other streams can still use the ring.
                Some(stall) => {
                    let is_ring_full =
                        matches!(stall, Stall::Room(len) if len <= limits.max_ring_message);
                    stalled += 1;
                    if is_ring_full || stalled >= self.active.len() {
                        return MultiplexerEvent::Stalled(stall);
                    }
                }
            }
            self.active.rotate_left(1);
        }
        MultiplexerEvent::Idle
    }
}
