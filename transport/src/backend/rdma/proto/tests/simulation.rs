//! The scheduler: it takes one possible step after another, at random, until none is possible.

use std::time::Instant;

use fastrand::Rng;

use super::end::{End, HalfState};
use super::plan::Plan;
use crate::backend::rdma::proto::reads::HEARTBEAT_PERIOD;

/// Far more steps than any plan needs. More than that is a livelock.
const MAX_STEPS: u32 = 1_000_000;
/// Probes and the polls that go with them would end a deadlock, so they stop after some steps.
const MAX_STEPS_WITH_PROBES: u32 = 2_000;

#[derive(Clone, Copy, Debug)]
enum Step {
    /// rdma_cm reports that the connection is established.
    Establish,
    Send,
    Receive,
    /// The background thread polls for completions.
    PollInBackground,
    /// The background thread posts the deferred frames, whatever the sender is doing.
    FlushInBackground,
    Probe,
    Transmit,
    Acknowledge,
}

const STEPS: [Step; 8] = [
    Step::Establish,
    Step::Send,
    Step::Receive,
    Step::PollInBackground,
    Step::FlushInBackground,
    Step::Probe,
    Step::Transmit,
    Step::Acknowledge,
];

pub(super) fn run(plan: &Plan, mut rng: Rng) {
    // Only differences between times matter.
    let start = Instant::now();
    let mut ends = [0, 1].map(|i| End::new(plan.params, plan.ends[i], i == 0, rng.fork(), start));
    let steps_with_probes = rng.u32(..MAX_STEPS_WITH_PROBES);
    let mut weights = [[1; STEPS.len()]; 2];
    let mut possible = Vec::new();
    for count in 0..MAX_STEPS {
        // Some steps are starved for a while, which is what fills queues and drains credits.
        if count == 0 || rng.u8(..) == 0 {
            weights = weights.map(|weights| weights.map(|_| [1, 30, 1000][rng.usize(..3)]));
        }
        possible.clear();
        for side in 0..2 {
            for step in STEPS {
                if is_possible(step, &ends[side], &ends[1 - side], count < steps_with_probes) {
                    possible.push((side, step));
                }
            }
        }
        let weight = |&(side, step): &(usize, Step)| weights[side][step as usize];
        let Some((side, step)) = choose(&possible, weight, &mut rng) else {
            return assert_finished(plan, &ends);
        };
        let [client, server] = &mut ends;
        let (end, peer) = if side == 0 { (client, server) } else { (server, client) };
        end.now += HEARTBEAT_PERIOD / 8 * rng.u32(..4);
        take(step, end, peer);
        // The end could abort after any step.
        if end.send_queue.has_receive_for_abort_reason() {
            assert!(end.device.has_spare_receive(&peer.device), "no receive for an abort's reason");
        }
    }
    panic!("livelock");
}

fn choose<T: Copy>(choices: &[T], weight: impl Fn(&T) -> u32, rng: &mut Rng) -> Option<T> {
    let total: u32 = choices.iter().map(&weight).sum();
    let mut point = rng.u32(..total.max(1));
    for choice in choices {
        if point < weight(choice) {
            return Some(*choice);
        }
        point -= weight(choice);
    }
    None
}

fn is_possible(step: Step, end: &End, peer: &End, has_probes: bool) -> bool {
    let can_run = |half| match half {
        HalfState::Running => true,
        HalfState::Asleep => end.device.has_completions(),
        HalfState::Closed => false,
    };
    match step {
        Step::Establish => {
            !end.device.is_ready || (peer.device.is_ready && !end.send_queue.is_peer_ready())
        }
        _ if !end.device.is_ready => false,
        Step::Send => can_run(end.sender),
        Step::Receive => can_run(end.receiver) && end.may_receive(),
        Step::PollInBackground => {
            end.device.has_completions() && (end.is_retry_scheduled || end.is_lingering())
        }
        Step::FlushInBackground => end.send_queue.deferred_len() > 0,
        Step::Probe => has_probes,
        Step::Transmit => end.device.can_transmit(),
        Step::Acknowledge => end.device.can_acknowledge(),
    }
}

fn take(step: Step, end: &mut End, peer: &mut End) {
    match step {
        Step::Establish => {
            end.device.is_ready = true;
            end.send_queue.handle_peer_ready();
            end.post_pending_sends();
        }
        Step::Send => end.step_sender(),
        Step::Receive => end.step_receiver(),
        Step::PollInBackground => {
            end.poll();
            end.is_retry_scheduled = end.send_queue.keep_retrying();
        }
        Step::FlushInBackground => {
            let request = end.send_queue.end_congestion();
            end.post(request);
        }
        Step::Probe => {
            end.poll();
            let probe = end.send_queue.probe();
            end.post(probe);
        }
        Step::Transmit => {
            if let Some(read) = end.device.transmit(&mut peer.device) {
                peer.serve_read(&read);
            }
        }
        Step::Acknowledge => end.device.acknowledge(),
    }
}

fn assert_finished(plan: &Plan, ends: &[End; 2]) {
    let halves = ends.each_ref().map(|end| [end.sender, end.receiver]);
    assert_eq!(halves, [[HalfState::Closed; 2]; 2], "deadlock");
    for side in 0..2 {
        let (end, peer) = (&ends[side], &ends[1 - side]);
        assert!(!end.is_lingering(), "the close of end {side} never ends");
        let planned = plan.ends[1 - side].messages;
        let expected = plan.ends[side].stops_after.map_or(planned, |count| count.min(planned));
        assert_eq!(end.received, expected, "end {side} has lost messages");
        assert!(!end.has_seen_finish || end.received == peer.sent);
    }
}
