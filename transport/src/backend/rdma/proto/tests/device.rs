//! One end's queue pair and memory. It asserts the rules of a real device.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::atomic::Ordering;

use ringway_ring::Memory;

use crate::backend::rdma::proto::{
    Completion, ReadRequest, SendOpcode, SendRequest, Sizes, WorkRequest,
};

pub(super) struct Words(Vec<Cell<u64>>);

impl Words {
    fn new(len: usize) -> Self {
        Self(vec![Cell::new(0); len / 8])
    }

    pub(super) fn get(&self, offset: usize) -> u64 {
        self.0[offset / 8].get()
    }

    pub(super) fn set(&self, offset: usize, value: u64) {
        self.0[offset / 8].set(value);
    }
}

impl Memory for Words {
    fn load(&self, offset: usize, _: Ordering) -> u64 {
        self.get(offset)
    }

    fn store(&self, offset: usize, value: u64, _: Ordering) {
        self.set(offset, value);
    }

    fn swap(&self, offset: usize, value: u64, _: Ordering) -> u64 {
        self.0[offset / 8].replace(value)
    }
}

pub(super) struct Device {
    sizes: Sizes,
    read_depth: u8,
    pub(super) send_ring: Words,
    pub(super) recv_memory: Words,
    /// Whether the queue pair can receive. A client's cannot before the listener's answer has come.
    pub(super) is_ready: bool,
    /// Requests that have been posted and have not reached the peer.
    unsent: VecDeque<WorkRequest>,
    /// Requests that have reached the peer, with the completion that the acknowledgement will give.
    unacknowledged: VecDeque<Option<Completion>>,
    used_slots: u32,
    /// Acknowledged requests since the last signaled one. They keep their slots until its successor's
    /// completion is polled.
    unsignaled_slots: u32,
    reads_in_flight: u8,
    receives: VecDeque<u16>,
    /// Each with the send-queue slots that polling it frees.
    completions: VecDeque<(Completion, u32)>,
}

impl Device {
    pub(super) fn new(sizes: Sizes, read_depth: u8, is_ready: bool) -> Self {
        Self {
            sizes,
            read_depth,
            send_ring: Words::new(sizes.send_ring_len),
            recv_memory: Words::new(sizes.recv_memory_len()),
            is_ready,
            unsent: VecDeque::new(),
            unacknowledged: VecDeque::new(),
            used_slots: 0,
            unsignaled_slots: 0,
            reads_in_flight: 0,
            receives: (0..sizes.recv_depth as u16).collect(),
            completions: VecDeque::new(),
        }
    }

    pub(super) fn post(&mut self, request: WorkRequest) {
        self.used_slots += 1;
        assert!(self.used_slots <= self.sizes.send_depth, "the send queue has overrun");
        match &request {
            WorkRequest::Read(_) => {
                self.reads_in_flight += 1;
                assert!(self.reads_in_flight <= self.read_depth, "too many reads are in flight");
            }
            WorkRequest::Send(send) => {
                let is_empty_write =
                    send.bytes.is_empty() && send.opcode != SendOpcode::SendWithImmediate;
                assert!(
                    !is_empty_write || self.reads_in_flight == 0,
                    "an empty write after a read"
                );
            }
        }
        self.unsent.push_back(request);
    }

    pub(super) fn post_receives(&mut self, indices: &[u16]) {
        for &index in indices {
            let has_buffer = self.sizes.recv_buffer_len > 0;
            assert!(!has_buffer || !self.receives.contains(&index), "a buffer is posted twice");
            self.receives.push_back(index);
        }
        let depth = self.sizes.recv_depth as usize;
        assert!(self.receives.len() <= depth, "the receive queue has overrun");
    }

    /// Whether one more send would find a receive at `peer`, even if that posts no more.
    pub(super) fn has_spare_receive(&self, peer: &Self) -> bool {
        let takes_receive = |request: &&WorkRequest| matches!(request, WorkRequest::Send(send) if send.opcode != SendOpcode::Write);
        self.unsent.iter().filter(takes_receive).count() < peer.receives.len()
    }

    pub(super) fn can_transmit(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Carries the oldest request to `peer`. A read is returned, for the caller to check.
    pub(super) fn transmit(&mut self, peer: &mut Self) -> Option<ReadRequest> {
        assert!(peer.is_ready, "a request was posted before the peer could receive");
        match self.unsent.pop_front()? {
            WorkRequest::Read(read) => {
                self.unacknowledged.push_back(Some(Completion::Read));
                Some(read)
            }
            WorkRequest::Send(send) => {
                if send.opcode != SendOpcode::Write {
                    peer.receive(&send, &self.send_ring);
                }
                self.unacknowledged.push_back(send.is_signaled.then_some(Completion::Send));
                None
            }
        }
    }

    /// The bytes are copied only now, so a sender that reuses its ring too early corrupts them.
    fn receive(&mut self, send: &SendRequest, source: &Words) {
        let index = self.receives.pop_front().expect("receiver not ready");
        let len = send.bytes.len();
        let is_write = send.opcode == SendOpcode::WriteWithImmediate;
        let start = if is_write {
            assert!(send.bytes.end <= self.sizes.recv_ring_len, "a write outside the ring");
            send.bytes.start
        } else {
            assert!(len <= self.sizes.recv_buffer_len, "a send is longer than its receive");
            usize::from(index) * self.sizes.recv_buffer_len
        };
        for offset in (0..len).step_by(8) {
            self.recv_memory.set(start + offset, source.get(send.bytes.start + offset));
        }
        self.complete(Completion::Recv { index, len, immediate: send.immediate, is_write }, 0);
    }

    pub(super) fn can_acknowledge(&self) -> bool {
        !self.unacknowledged.is_empty()
    }

    pub(super) fn acknowledge(&mut self) {
        self.unsignaled_slots += 1;
        if let Some(Some(completion)) = self.unacknowledged.pop_front() {
            if matches!(completion, Completion::Read) {
                self.reads_in_flight -= 1;
            }
            let slots = std::mem::take(&mut self.unsignaled_slots);
            self.complete(completion, slots);
        }
    }

    fn complete(&mut self, completion: Completion, slots: u32) {
        self.completions.push_back((completion, slots));
        let capacity = self.sizes.max_completions() as usize;
        assert!(self.completions.len() <= capacity, "the completion queue has overrun");
    }

    pub(super) fn has_completions(&self) -> bool {
        !self.completions.is_empty()
    }

    pub(super) fn poll(&mut self) -> Option<Completion> {
        let (completion, slots) = self.completions.pop_front()?;
        self.used_slots -= slots;
        Some(completion)
    }
}
