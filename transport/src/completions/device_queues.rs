//! A group's completion channel and completion queues on one device.
//!
//! A queue is locked memory, so it starts small and is doubled as connections join. A further queue is made
//! only for another vector, at the device's limit, or where a queue cannot be enlarged safely.

use std::io;
use std::sync::Arc;

use super::channel_wait::ChannelWait;
use crate::error::{Error, Result};
use crate::sys::verbs::channel::CompletionChannel;
use crate::sys::verbs::cm::CmId;
use crate::sys::verbs::completion::WorkCompletion;
use crate::sys::verbs::cq::{CompletionQueue, PollBatch};
use crate::sys::verbs::device::{BROADCOM_VENDOR, MELLANOX_VENDOR, SOFT_ROCE_VENDOR};

/// What `ibv_resize_cq` can be trusted with on a device.
#[derive(Clone, Copy, PartialEq)]
enum Resize {
    Works,
    /// Soft-RoCE unmaps the old queue before it maps the new one, so an error may leave none.
    ErrorBreaksQueue,
    /// Broadcom's provider frees the live queue on an error. Intel's keeps pointers to destroyed queue pairs
    /// in the old one. The others have not been examined.
    Unusable,
}

/// A verb that has failed on a completion queue or its channel. It ends every connection that uses them.
#[derive(Clone, Copy)]
pub(crate) struct FailedVerb {
    pub(crate) action: &'static str,
    errno: i32,
}

impl FailedVerb {
    pub(crate) fn polling(cause: io::Error) -> Self {
        Self::new("poll the completion queue", &cause)
    }

    pub(crate) fn arming(cause: io::Error) -> Self {
        Self::new("arm the completion queue", &cause)
    }

    pub(crate) fn reading_events(cause: io::Error) -> Self {
        Self::new("read the completion channel", &cause)
    }

    fn new(action: &'static str, cause: &io::Error) -> Self {
        Self { action, errno: cause.raw_os_error().unwrap_or(libc::EIO) }
    }

    pub(crate) fn cause(self) -> io::Error {
        io::Error::from_raw_os_error(self.errno)
    }
}

/// The completion vector of a connection that joins a group.
#[derive(Clone, Copy)]
pub(crate) enum VectorChoice<'a> {
    Fixed(u32),
    /// The group's own vector on the device. The function chooses it, if there is none yet.
    OfGroup(&'a dyn Fn() -> Result<u32>),
}

struct SharedQueue {
    cq: Arc<CompletionQueue>,
    vector: u32,
    members: usize,
}

pub(super) struct DeviceQueues {
    queues: Vec<SharedQueue>,
    pub(super) channel: Arc<CompletionChannel>,
    pub(super) wait: Arc<ChannelWait>,
    group_vector: Option<u32>,
    /// The device's `max_cqe`.
    max_capacity: u32,
    vendor: u32,
    /// Once this is set the queues are no longer used, and stay only until their members have left.
    pub(super) failure: Option<FailedVerb>,
}

impl DeviceQueues {
    pub(super) fn new(id: &Arc<CmId>) -> Result<Self> {
        let (device, _) = id.device().expect("the id has been given a device");
        let attributes = device.attributes()?;
        let (wait, channel) = ChannelWait::with_new_channel(id)?;
        Ok(Self {
            queues: Vec::new(),
            channel,
            wait,
            group_vector: None,
            max_capacity: attributes.max_cqe.max(0) as u32,
            vendor: attributes.vendor_id,
            failure: None,
        })
    }

    pub(super) fn is_unused(&self) -> bool {
        self.queues.is_empty()
    }

    pub(super) fn vector(&mut self, choice: VectorChoice<'_>) -> Result<u32> {
        match (choice, self.group_vector) {
            (VectorChoice::Fixed(vector), _) | (_, Some(vector)) => Ok(vector),
            (VectorChoice::OfGroup(choose), None) => Ok(*self.group_vector.insert(choose()?)),
        }
    }

    /// Returns a queue on `vector` that has `entries` free, and counts one more member of it. The caller must
    /// poll the queues next, and check `failure`.
    pub(super) fn add_member(&mut self, entries: u32, vector: u32) -> Result<Arc<CompletionQueue>> {
        let has_room =
            |queue: &SharedQueue| queue.vector == vector && queue.cq.free_entries() >= entries;
        let index = match self.queues.iter().position(has_room) {
            Some(index) => index,
            None => self.make_room(entries, vector)?,
        };
        self.queues[index].members += 1;
        Ok(self.queues[index].cq.clone())
    }

    /// Undoes `add_member`. A queue goes with its last member.
    pub(super) fn remove_member(&mut self, cq: &Arc<CompletionQueue>) {
        self.queues.retain_mut(|queue| {
            queue.members -= usize::from(Arc::ptr_eq(&queue.cq, cq));
            queue.members > 0
        });
    }

    /// The capacity to ask for, to have at least `entries`. Drivers add an entry and round up to a power of two.
    fn round_up(&self, entries: u32) -> u32 {
        ((entries + 1).next_power_of_two() - 1).min(self.max_capacity)
    }

    /// Enlarges a queue or adds one, and returns its index.
    fn make_room(&mut self, entries: u32, vector: u32) -> Result<usize> {
        let newest = self.queues.iter().rposition(|queue| queue.vector == vector);
        let index = match newest {
            Some(index) if self.grow(index, entries)? => index,
            _ => self.add_queue(entries, vector)?,
        };
        // Somebody may be asleep on the channel.
        let solicited_only = false;
        self.failure = self.queues[index].cq.arm(solicited_only).err().map(FailedVerb::arming);
        Ok(index)
    }

    /// Tries to enlarge a queue so that it has `entries` free.
    fn grow(&mut self, index: usize, entries: u32) -> Result<bool> {
        let resize = match self.vendor {
            MELLANOX_VENDOR => Resize::Works,
            SOFT_ROCE_VENDOR => Resize::ErrorBreaksQueue,
            _ => Resize::Unusable,
        };
        let cq = &self.queues[index].cq;
        let needed = cq.capacity() - cq.free_entries() + entries;
        if resize == Resize::Unusable || needed > self.max_capacity {
            return Ok(false);
        }
        match cq.grow(self.round_up(needed)) {
            Err(cause) if resize == Resize::ErrorBreaksQueue => {
                let failure = FailedVerb::new("enlarge the completion queue", &cause);
                self.failure = Some(failure);
                Err(Error::os(failure.action, cause))
            }
            grown => Ok(grown.is_ok()),
        }
    }

    /// Returns the index of a new queue. It is as large as the others together, so that there are few, unless
    /// there is no memory for that.
    fn add_queue(&mut self, entries: u32, vector: u32) -> Result<usize> {
        let on_vector = self.queues.iter().filter(|queue| queue.vector == vector);
        let total = on_vector.map(|queue| queue.cq.capacity()).fold(0, u32::saturating_add);
        let mut capacity = self.round_up(total.min(self.max_capacity).max(entries));
        let cq = loop {
            match CompletionQueue::new(&self.channel, capacity, vector) {
                Err(_) if capacity / 2 >= entries => capacity /= 2,
                made => break made?,
            }
        };
        if self.vendor == BROADCOM_VENDOR {
            // Until 2026 its provider could crash if one thread destroyed a queue pair while another polled.
            cq.stop_polls_during_destroys();
        }
        self.queues.push(SharedQueue { cq, vector, members: 0 });
        Ok(self.queues.len() - 1)
    }

    #[inline]
    pub(super) fn drain(
        &self,
        batch: &mut PollBatch,
        mut route: impl FnMut(&mut [WorkCompletion]),
    ) -> Result<(), FailedVerb> {
        let drain = |queue: &SharedQueue| queue.cq.drain(batch, &mut route);
        self.queues.iter().try_for_each(drain).map_err(FailedVerb::polling)
    }

    /// Like `drain`, and frees the entries of members that have left.
    pub(super) fn reclaim_entries(
        &self,
        batch: &mut PollBatch,
        mut route: impl FnMut(&mut [WorkCompletion]),
    ) -> Result<(), FailedVerb> {
        let reclaim = |queue: &SharedQueue| queue.cq.reclaim_entries(batch, &mut route);
        self.queues.iter().try_for_each(reclaim).map_err(FailedVerb::polling)
    }

    /// Empties the channel, and arms every queue.
    pub(super) fn arm(&self, solicited_only: bool) -> Result<(), FailedVerb> {
        self.channel.take_events().map_err(FailedVerb::reading_events)?;
        let arm = |queue: &SharedQueue| queue.cq.arm(solicited_only);
        self.queues.iter().try_for_each(arm).map_err(FailedVerb::arming)
    }
}
