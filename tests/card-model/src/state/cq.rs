//! Completion queues and their channels. A queue slot is freed here, by a poll, and nowhere else.

use std::collections::VecDeque;

use ringway_verbs_sys::*;
use smallvec::SmallVec;

use super::{Kind, Outcome, World};
use crate::mailbox::{Fetched, Mailbox};
use crate::raw::{self, Key, Shared};
use crate::{CompletionQueue, Rule, Timing};

/// The size of an entry on mlx5.
const ENTRY_BYTES: usize = 64;

pub(super) struct CompChannel {
    c: Shared<ibv_comp_channel>,
    pub(super) events: Mailbox<Key>,
}

pub(crate) struct Cq {
    c: Shared<ibv_cq>,
    pub(crate) settings: CompletionQueue,
    pub(super) qps: Vec<Key>,
    pub(super) entries: VecDeque<Completion>,
    card: usize,
    channel: Option<Key>,
    alarm: Alarm,
    overrun: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Alarm {
    Off,
    Solicited,
    Any,
    /// An event waits to be fetched. mlx5 learns of that only in `ibv_get_cq_event`, and until
    /// then arms with a stale sequence number, which the card ignores.
    Rung,
}

pub(super) struct Completion {
    pub(super) qp: Key,
    pub(super) wc: ibv_wc,
    pub(super) frees: Slots,
}

/// What polling a completion frees.
#[derive(Clone, Copy)]
pub(super) enum Slots {
    /// The sends with a sequence number below this.
    SendsBefore(u64),
    OneReceive,
}

fn ring_bytes(depth: usize) -> usize {
    raw::pages(0, depth * ENTRY_BYTES).len()
}

impl World {
    pub(crate) fn create_comp_channel(&mut self, context: Key) -> Outcome<Key> {
        self.begin_on_device("ibv_create_comp_channel", context, Kind::Context)?;
        let events = Mailbox::new()?;
        let c = Shared::new(ibv_comp_channel { context: context as _, fd: events.fd(), refcnt: 0 });
        self.register_in(c.key(), Kind::CompChannel, context);
        Ok(self.comp_channels.add(c.key(), CompChannel { c, events }))
    }

    pub(crate) fn destroy_comp_channel(&mut self, key: Key) -> Outcome {
        self.begin("ibv_destroy_comp_channel", key, Kind::CompChannel)?;
        if self.cqs.any(|cq| cq.channel == Some(key)) {
            let detail = "ibv_destroy_comp_channel before its CQ";
            return self.refuse(key, Rule::DestroyOrder, libc::EBUSY, detail);
        }
        let channel = self.comp_channels.take(key);
        self.bury(key, channel.c);
        Ok(())
    }

    /// `wanted` holds the context, channel, user pointer and depth.
    pub(crate) fn create_cq(&mut self, wanted: ibv_cq, vector: i32) -> Outcome<Key> {
        let context = wanted.context as Key;
        self.begin_on_device("ibv_create_cq", context, Kind::Context)?;
        let channel = Some(wanted.channel as Key).filter(|&channel| channel != 0);
        if let Some(channel) = channel {
            self.check("ibv_create_cq", channel, Kind::CompChannel)?;
        }
        let card = self.card_of(context);
        let profile = &self.cards[card].profile;
        if !(1..=profile.max_cqe).contains(&(wanted.cqe as u32))
            || vector as u32 >= profile.comp_vectors
            || channel.is_some_and(|channel| self.context_of(channel) != context)
        {
            return Err(libc::EINVAL);
        }
        self.room_in(&self.cqs, context, profile.max_cq)?;
        let settings = CompletionQueue { depth: wanted.cqe as usize, vector: vector as u32 };
        self.pin(card, ring_bytes(settings.depth))?;
        let c = Shared::new(wanted);
        self.register_in(c.key(), Kind::Cq, context);
        let (qps, entries) = (Vec::new(), VecDeque::with_capacity(settings.depth));
        let cq = Cq { c, settings, qps, entries, card, channel, alarm: Alarm::Off, overrun: false };
        Ok(self.cqs.add(cq.c.key(), cq))
    }

    pub(crate) fn destroy_cq(&mut self, key: Key) -> Outcome {
        self.begin("ibv_destroy_cq", key, Kind::Cq)?;
        if !self.cqs[key].qps.is_empty() {
            return self.refuse(
                key,
                Rule::DestroyOrder,
                libc::EBUSY,
                "ibv_destroy_cq before its QP",
            );
        }
        self.expect_acked("ibv_destroy_cq", key);
        self.forget_async_events(key);
        let (outcome, cq) = (self.device_present(key), self.cqs.take(key));
        if let Some(channel) = cq.channel {
            self.comp_channels[channel].events.extract(|&about| about == key);
        }
        self.cards[cq.card].pinned -= ring_bytes(cq.settings.depth);
        self.bury(key, cq.c);
        outcome
    }

    /// A completion with the four fields that are always valid, and junk in the others.
    pub(super) fn bare_completion(&mut self, qp: Key, wr_id: u64, status: u32) -> ibv_wc {
        let (card, qp_num) = (self.qps[qp].place.card, self.qps[qp].number);
        let junk = self.fabric_of(card).random.u32(..) | 1 << 31;
        // Plausible, so that code which trusts it goes wrong.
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

    pub(super) fn complete(&mut self, completion: Completion, solicited: bool) {
        let qp = &self.qps[completion.qp];
        let counters = &mut self.cards[qp.place.card].counters;
        let (key, counter) = match completion.frees {
            Slots::SendsBefore(_) => (qp.send_cq, &mut counters.send_completions),
            Slots::OneReceive => (qp.recv_cq, &mut counters.receive_completions),
        };
        let cq = &mut self.cqs[key];
        if cq.overrun {
            return;
        }
        if cq.entries.len() == cq.settings.depth {
            return self.overrun(key);
        }
        *counter += 1;
        let urgent = solicited || completion.wc.status != IBV_WC_SUCCESS;
        cq.entries.push_back(completion);
        let rings = cq.alarm == Alarm::Any || (cq.alarm == Alarm::Solicited && urgent);
        if let Some(channel) = cq.channel.filter(|_| rings) {
            cq.alarm = Alarm::Rung;
            counters.cq_events += 1;
            self.comp_channels[channel].events.push(key);
        }
    }

    #[cold]
    fn overrun(&mut self, key: Key) {
        self.cqs[key].overrun = true;
        let detail = format!("a CQ of {} entries was full", self.cqs[key].settings.depth);
        self.violate(key, Rule::CqOverrun, detail);
        self.raise_on(key, IBV_EVENT_CQ_ERR);
        for qp in self.cqs[key].qps.clone() {
            self.raise_on(qp, IBV_EVENT_QP_FATAL);
            self.fail_qp(qp, IBV_WC_WR_FLUSH_ERR);
        }
    }

    /// Half the time, applies `work` to the QPs that feed this CQ.
    fn maybe_drive(&mut self, key: Key, work: fn(&mut Self, Key)) {
        let fabric = self.fabric_of(self.cqs[key].card);
        if fabric.timing == Timing::Seeded && fabric.random.bool() {
            let both_ends = self.cqs[key].qps.iter().flat_map(|&qp| [Some(qp), self.qps[qp].peer]);
            both_ends
                .flatten()
                .collect::<SmallVec<[Key; 4]>>()
                .into_iter()
                .for_each(|qp| work(self, qp));
        }
    }

    /// Hands up to `most` completions to `take`, and returns how many.
    pub(crate) fn poll_cq(
        &mut self,
        key: Key,
        most: usize,
        mut take: impl FnMut(usize, ibv_wc),
    ) -> Outcome<usize> {
        self.begin("ibv_poll_cq", key, Kind::Cq)?;
        if self.cqs[key].entries.is_empty() {
            self.maybe_drive(key, Self::step);
        }
        if self.cqs[key].overrun {
            return Err(libc::EOVERFLOW);
        }
        for index in 0..most {
            let Some(entry) = self.cqs[key].entries.pop_front() else { return Ok(index) };
            match entry.frees {
                Slots::SendsBefore(end) => self.free_sends(entry.qp, end),
                Slots::OneReceive => self.qps[entry.qp].receive_slots_used -= 1,
            }
            take(index, entry.wc);
        }
        Ok(most)
    }

    pub(crate) fn arm_cq(&mut self, key: Key, solicited_only: bool) -> Outcome {
        self.begin("ibv_req_notify_cq", key, Kind::Cq)?;
        // What lands now raises no event: the race that polling after the arm is there for.
        self.maybe_drive(key, Self::run);
        let cq = &mut self.cqs[key];
        match cq.alarm {
            Alarm::Rung
                if cq.channel.is_some_and(|c| self.comp_channels[c].events.was_robbed()) =>
            {
                self.violate(key, Rule::RawChannelRead, "an event bypassed ibv_get_cq_event");
            }
            Alarm::Rung | Alarm::Any => {}
            _ => cq.alarm = if solicited_only { Alarm::Solicited } else { Alarm::Any },
        }
        Ok(())
    }

    /// The next event's CQ and its user pointer.
    pub(crate) fn fetch_cq_event(&mut self, channel: Key) -> Outcome<Fetched<(Key, usize)>> {
        self.begin_on_device("ibv_get_cq_event", channel, Kind::CompChannel)?;
        let events = &mut self.comp_channels[channel].events;
        let Some(cq) = events.pop() else { return Ok(Fetched::Empty(events.fd())) };
        self.cqs[cq].alarm = Alarm::Off;
        self.note_fetched(cq);
        Ok(Fetched::Event((cq, get!(self.cqs[cq].c, cq_context) as usize)))
    }

    pub(crate) fn ack_cq_events(&mut self, cq: Key, count: u32) -> Outcome {
        self.check("ibv_ack_cq_events", cq, Kind::Cq)?;
        let one_too_many = self.registry[cq].unacked.len() + 1;
        (0..one_too_many.min(count as usize)).for_each(|_| self.note_acked(cq));
        Ok(())
    }
}
