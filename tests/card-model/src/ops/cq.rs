//! Completion queues and their channels.
//!
//! Invariant: a slot of a send or receive queue is freed here, by a poll, and nowhere else.

use std::collections::VecDeque;

use ringway_verbs_sys::*;
use smallvec::SmallVec;

use crate::event_queue::{EventQueue, Fetched};
use crate::objects::cq::{CompChannel, Completion, Cq, FreedSlots, NotifyState};
use crate::objects::table::ObjectKind;
use crate::raw::{self, CStruct, Handle, VerbResult};
use crate::world::World;
use crate::{CompletionQueue, Rule, Timing};

/// The size of an entry on mlx5.
const CQE_BYTES: usize = 64;

/// mlx5 adds an entry, and rounds up to a power of two.
fn queue_bytes(depth: usize) -> usize {
    raw::pages(0, (depth + 1).next_power_of_two() * CQE_BYTES).len()
}

impl World {
    pub(crate) fn create_comp_channel(&mut self, context: Handle) -> VerbResult<Handle> {
        self.begin_kernel_verb("ibv_create_comp_channel", context, ObjectKind::Context)?;
        let events = EventQueue::new()?;
        let c_struct =
            CStruct::new(ibv_comp_channel { context: context as _, fd: events.fd(), refcnt: 0 });
        self.register_in(c_struct.handle(), ObjectKind::CompChannel, context);
        Ok(self.comp_channels.add(c_struct.handle(), CompChannel { c_struct, events }))
    }

    pub(crate) fn destroy_comp_channel(&mut self, handle: Handle) -> VerbResult {
        self.begin_verb("ibv_destroy_comp_channel", handle, ObjectKind::CompChannel)?;
        if self.cqs.any(|cq| cq.channel == Some(handle)) {
            let detail = "ibv_destroy_comp_channel before its CQ";
            return self.fail_with_violation(handle, Rule::DestroyOrder, libc::EBUSY, detail);
        }
        let channel = self.comp_channels.take(handle);
        // libibverbs closes the descriptor that the struct names now.
        if get!(channel.c_struct, fd) != channel.events.fd() {
            channel.events.leave_fd_open();
        }
        self.quarantine(handle, channel.c_struct);
        Ok(())
    }

    /// `attr` holds the context, channel, user pointer and depth.
    pub(crate) fn create_cq(&mut self, attr: ibv_cq, vector: i32) -> VerbResult<Handle> {
        let context = attr.context as Handle;
        self.begin_kernel_verb("ibv_create_cq", context, ObjectKind::Context)?;
        let channel = Some(attr.channel as Handle).filter(|&channel| channel != 0);
        if let Some(channel) = channel {
            self.check("ibv_create_cq", channel, ObjectKind::CompChannel)?;
        }
        let card = self.card_of(context);
        let profile = &self.cards[card].profile;
        if !(1..=profile.max_cqe).contains(&(attr.cqe as u32))
            || vector as u32 >= profile.comp_vectors
            || channel.is_some_and(|channel| self.context_of(channel) != context)
        {
            return Err(libc::EINVAL);
        }
        self.check_object_limit(&self.cqs, context, profile.max_cq)?;
        let settings = CompletionQueue { depth: attr.cqe as usize, vector: vector as u32 };
        self.pin(card, queue_bytes(settings.depth))?;
        let c_struct = CStruct::new(attr);
        self.register_in(c_struct.handle(), ObjectKind::Cq, context);
        let cq = Cq {
            c_struct,
            settings,
            qps: Vec::new(),
            entries: VecDeque::with_capacity(settings.depth),
            card,
            channel,
            notify_state: NotifyState::Off,
            overrun: false,
        };
        Ok(self.cqs.add(cq.c_struct.handle(), cq))
    }

    /// As on mlx5, the new buffer is locked before the old one is freed.
    pub(crate) fn resize_cq(&mut self, handle: Handle, depth: i32) -> VerbResult {
        self.begin_kernel_verb("ibv_resize_cq", handle, ObjectKind::Cq)?;
        let Cq { card, settings, ref entries, .. } = self.cqs[handle];
        let depths = entries.len().max(1)..=self.cards[card].profile.max_cqe as usize;
        if !depths.contains(&(depth as usize)) {
            return Err(libc::EINVAL);
        }
        self.pin(card, queue_bytes(depth as usize))?;
        self.cards[card].pinned -= queue_bytes(settings.depth);
        self.cqs[handle].settings.depth = depth as usize;
        set!(self.cqs[handle].c_struct, cqe = depth);
        Ok(())
    }

    pub(crate) fn destroy_cq(&mut self, handle: Handle) -> VerbResult {
        self.begin_verb("ibv_destroy_cq", handle, ObjectKind::Cq)?;
        if !self.cqs[handle].qps.is_empty() {
            return self.fail_with_violation(
                handle,
                Rule::DestroyOrder,
                libc::EBUSY,
                "ibv_destroy_cq before its QP",
            );
        }
        self.check_events_acked("ibv_destroy_cq", handle);
        self.forget_async_events(handle);
        let result = self.check_device_present(handle);
        let cq = self.cqs.take(handle);
        if let Some(channel) = cq.channel {
            self.comp_channels[channel].events.extract(|&cq_handle| cq_handle == handle);
        }
        self.cards[cq.card].pinned -= queue_bytes(cq.settings.depth);
        self.quarantine(handle, cq.c_struct);
        result
    }

    /// A completion with the four fields that are always valid, and junk in the others.
    pub(super) fn minimal_wc(&mut self, qp: Handle, wr_id: u64, status: u32) -> ibv_wc {
        let card = self.qps[qp].card_port.card;
        let qp_num = self.qps[qp].number;
        let junk = self.fabric_of(card).random.u32(..) | 1 << 31;
        // The junk is plausible, so that code which trusts it goes wrong.
        let opcodes = [IBV_WC_SEND, IBV_WC_RDMA_READ, IBV_WC_RECV, IBV_WC_RECV_RDMA_WITH_IMM];
        ibv_wc {
            wr_id,
            status,
            qp_num,
            vendor_err: status,
            opcode: opcodes[(junk >> 8) as usize % opcodes.len()],
            byte_len: junk,
            imm_data: junk,
            src_qp: junk,
            wc_flags: junk & (IBV_WC_GRH | IBV_WC_WITH_IMM),
            pkey_index: junk as u16,
            slid: junk as u16,
            sl: junk as u8,
            dlid_path_bits: junk as u8,
        }
    }

    /// Adds a completion to its CQ, and raises an event if the CQ is armed for it.
    pub(super) fn complete(&mut self, completion: Completion) {
        let qp = &self.qps[completion.qp];
        let counters = &mut self.cards[qp.card_port.card].counters;
        let (handle, counter) = match completion.frees {
            FreedSlots::SendsBefore(_) => (qp.send_cq, &mut counters.send_completions),
            FreedSlots::OneReceive => (qp.recv_cq, &mut counters.receive_completions),
        };
        let cq = &mut self.cqs[handle];
        if cq.overrun {
            return;
        }
        if cq.entries.len() == cq.settings.depth {
            return self.overrun(handle);
        }
        *counter += 1;
        let counts_as_solicited = completion.is_solicited || completion.wc.status != IBV_WC_SUCCESS;
        cq.entries.push_back(completion);
        let raises_event = cq.notify_state == NotifyState::Any
            || (cq.notify_state == NotifyState::Solicited && counts_as_solicited);
        if raises_event && let Some(channel) = cq.channel {
            cq.notify_state = NotifyState::EventPending;
            counters.cq_events += 1;
            self.comp_channels[channel].events.push(handle);
        }
    }

    #[cold]
    fn overrun(&mut self, handle: Handle) {
        self.cqs[handle].overrun = true;
        let detail = format!("a CQ of {} entries was full", self.cqs[handle].settings.depth);
        self.record_violation(handle, Rule::CqOverrun, detail);
        self.raise_async_event(handle, IBV_EVENT_CQ_ERR);
        for qp in self.cqs[handle].qps.clone() {
            self.raise_async_event(qp, IBV_EVENT_QP_FATAL);
            self.fail_qp(qp, IBV_WC_WR_FLUSH_ERR);
        }
    }

    /// With seeded timing, applies `work` half the time to this CQ's QPs and their peers.
    fn maybe_progress_qps(&mut self, handle: Handle, work: fn(&mut Self, Handle)) {
        let fabric = self.fabric_of(self.cqs[handle].card);
        if fabric.timing == Timing::Seeded && fabric.random.bool() {
            let both_ends =
                self.cqs[handle].qps.iter().flat_map(|&qp| [Some(qp), self.qps[qp].peer]);
            let qps: SmallVec<[Handle; 4]> = both_ends.flatten().collect();
            for qp in qps {
                work(self, qp);
            }
        }
    }

    /// Hands up to `max_entries` completions to `take`, and returns how many.
    pub(crate) fn poll_cq(
        &mut self,
        handle: Handle,
        max_entries: usize,
        mut take: impl FnMut(usize, ibv_wc),
    ) -> VerbResult<usize> {
        self.begin_verb("ibv_poll_cq", handle, ObjectKind::Cq)?;
        if self.cqs[handle].entries.is_empty() {
            self.maybe_progress_qps(handle, Self::step);
        }
        if self.cqs[handle].overrun {
            return Err(libc::EOVERFLOW);
        }
        for index in 0..max_entries {
            let Some(entry) = self.cqs[handle].entries.pop_front() else { return Ok(index) };
            match entry.frees {
                FreedSlots::SendsBefore(end) => self.free_sends(entry.qp, end),
                FreedSlots::OneReceive => self.qps[entry.qp].receive_slots_used -= 1,
            }
            take(index, entry.wc);
        }
        Ok(max_entries)
    }

    pub(crate) fn arm_cq(&mut self, handle: Handle, solicited_only: bool) -> VerbResult {
        self.begin_verb("ibv_req_notify_cq", handle, ObjectKind::Cq)?;
        // A completion that is added now raises no event. This is the race for which an application
        // must poll again after it arms.
        self.maybe_progress_qps(handle, Self::run);
        let cq = &mut self.cqs[handle];
        match cq.notify_state {
            NotifyState::EventPending
                if cq.channel.is_some_and(|channel| {
                    self.comp_channels[channel].events.was_read_directly()
                }) =>
            {
                self.record_violation(
                    handle,
                    Rule::RawChannelRead,
                    "an event bypassed ibv_get_cq_event",
                );
            }
            NotifyState::EventPending | NotifyState::Any => {}
            _ => {
                cq.notify_state =
                    if solicited_only { NotifyState::Solicited } else { NotifyState::Any }
            }
        }
        Ok(())
    }

    /// Returns the next event's CQ and that CQ's `cq_context`.
    pub(crate) fn fetch_cq_event(
        &mut self,
        channel: Handle,
    ) -> VerbResult<Fetched<(Handle, usize)>> {
        self.begin_kernel_verb("ibv_get_cq_event", channel, ObjectKind::CompChannel)?;
        let events = &mut self.comp_channels[channel].events;
        let Some(cq) = events.pop() else { return Ok(Fetched::Empty(events.fd())) };
        self.cqs[cq].notify_state = NotifyState::Off;
        self.record_event_fetched(cq);
        Ok(Fetched::Event((cq, get!(self.cqs[cq].c_struct, cq_context) as usize)))
    }

    pub(crate) fn ack_cq_events(&mut self, cq: Handle, count: u32) -> VerbResult {
        self.check("ibv_ack_cq_events", cq, ObjectKind::Cq)?;
        // Any excess is one violation, however large `count` is.
        let one_too_many = self.registry[cq].unacked.len() + 1;
        for _ in 0..one_too_many.min(count as usize) {
            self.record_event_acked(cq);
        }
        Ok(())
    }
}
