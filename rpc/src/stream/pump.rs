//! Sends what the streams of one connection have queued, one message of each in turn.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::task::Waker;

use super::channel::{Channel, Role};
use crate::error::Error;
use crate::lock;
use crate::send::{Limits, QueuedMessage};
use crate::sink::{MessageSink, SendError, Stall};

/// What a channel has for the pump.
pub(super) enum Output {
    Message(QueuedMessage),
    Answer(QueuedMessage),
    Cancel,
}

/// Why [`Pump::send`] has stopped. After the last three, call it again.
pub(crate) enum PumpEvent {
    Idle,
    Stalled(Stall),
    Disconnected(Error),
    /// All items of a server's call have gone, and this is to follow them.
    Answer(QueuedMessage),
    /// The client's application has given up the call with this id, which must now be ended.
    Cancel(u64),
    /// An item of the call with this id can never be sent, so the call must be ended.
    Rejected(u64, Error),
}

/// The channels that have been scheduled since the pump last looked.
pub(super) struct ReadyList {
    channels: Mutex<Vec<Arc<Channel>>>,
    /// Whether `channels` has any. The lock and the waker order the accesses, so they are `Relaxed`.
    has_channels: AtomicBool,
    /// Of whoever drives the session.
    waker: Mutex<Waker>,
}

impl ReadyList {
    pub(super) fn push(&self, channel: Arc<Channel>) {
        let mut channels = lock(&self.channels);
        channels.push(channel);
        if !self.has_channels.swap(true, Relaxed) {
            lock(&self.waker).wake_by_ref();
        }
    }
}

pub(crate) struct Pump {
    ready: Arc<ReadyList>,
    active: VecDeque<Arc<Channel>>,
    /// A message that the connection has not taken yet.
    unsent: Option<QueuedMessage>,
    /// Our window for each stream.
    window: usize,
}

impl Pump {
    pub(crate) fn new(window: usize, waker: Waker) -> Self {
        let ready = ReadyList {
            channels: Mutex::default(),
            has_channels: AtomicBool::new(false),
            waker: Mutex::new(waker),
        };
        Self { ready: Arc::new(ready), active: VecDeque::new(), unsent: None, window }
    }

    /// Has `waker` woken when there is something new to send.
    #[cfg(feature = "tokio")]
    pub(crate) fn set_waker(&self, waker: &Waker) {
        lock(&self.ready.waker).clone_from(waker);
    }

    pub(crate) fn new_channel(&self, id: u64, role: Role) -> Arc<Channel> {
        Channel::new(id, role, self.window, Arc::downgrade(&self.ready))
    }

    #[inline]
    pub(crate) fn owns(&self, channel: &Channel) -> bool {
        channel.ready.as_ptr() == Arc::as_ptr(&self.ready)
    }

    #[inline]
    pub(crate) fn has_output(&self) -> bool {
        // A channel stays in `active` while its message is in `unsent`.
        !self.active.is_empty() || self.ready.has_channels.load(Relaxed)
    }

    /// Forgets the message that a connection did not take before it ended.
    pub(crate) fn discard_unsent(&mut self) {
        self.unsent = None;
    }

    /// Sends until something happens. Credit bounds how long that can take.
    pub(crate) fn send(&mut self, sink: &mut impl MessageSink, limits: Limits) -> PumpEvent {
        if self.ready.has_channels.load(Relaxed) {
            let mut channels = lock(&self.ready.channels);
            self.ready.has_channels.store(false, Relaxed);
            self.active.extend(channels.drain(..));
        }
        loop {
            if let Some(mut message) = self.unsent.take() {
                let stall = match message.send(sink, limits) {
                    Ok(()) => continue,
                    Err(SendError::Full) => Stall::Room(message.room_needed()),
                    Err(SendError::NoMemory) => Stall::Memory,
                    Err(SendError::Rejected(error)) => {
                        return PumpEvent::Rejected(message.header.id, error);
                    }
                    Err(SendError::Disconnected(error)) => return PumpEvent::Disconnected(error),
                };
                self.unsent = Some(message);
                return PumpEvent::Stalled(stall);
            }
            let Some(channel) = self.active.pop_front() else { return PumpEvent::Idle };
            let Some(output) = channel.take_output() else { continue };
            let id = channel.id;
            self.active.push_back(channel);
            match output {
                Output::Message(message) => self.unsent = Some(message),
                Output::Answer(answer) => return PumpEvent::Answer(answer),
                Output::Cancel => return PumpEvent::Cancel(id),
            }
        }
    }
}
