//! Completion queues, their entries and their channels.

use std::collections::VecDeque;

use ringway_verbs_sys::*;

use crate::CompletionQueue;
use crate::event_queue::EventQueue;
use crate::raw::{CStruct, Handle};

pub(crate) struct CompChannel {
    pub(crate) c_struct: CStruct<ibv_comp_channel>,
    pub(crate) events: EventQueue<Handle>,
}

pub(crate) struct Cq {
    pub(crate) c_struct: CStruct<ibv_cq>,
    pub(crate) settings: CompletionQueue,
    /// The QPs that complete on this CQ.
    pub(crate) qps: Vec<Handle>,
    pub(crate) entries: VecDeque<Completion>,
    pub(crate) card: usize,
    pub(crate) channel: Option<Handle>,
    pub(crate) notify_state: NotifyState,
    /// The CQ has overrun, and every poll fails.
    pub(crate) overrun: bool,
}

/// Which completions raise an event, as `ibv_req_notify_cq` has asked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum NotifyState {
    Off,
    Solicited,
    Any,
    /// An event waits to be fetched. mlx5 learns of the event only in `ibv_get_cq_event`. Until
    /// then it arms with a stale sequence number, which the card ignores.
    EventPending,
}

pub(crate) struct Completion {
    pub(crate) qp: Handle,
    pub(crate) wc: ibv_wc,
    pub(crate) frees: FreedSlots,
    /// The completion is of a receive whose sender set `IBV_SEND_SOLICITED`.
    pub(crate) is_solicited: bool,
}

/// What polling a completion frees.
#[derive(Clone, Copy)]
pub(crate) enum FreedSlots {
    /// The sends with a sequence number below this.
    SendsBefore(u64),
    OneReceive,
}
