use std::collections::{HashMap, HashSet};
use std::time::Duration;

use super::*;
use crate::wire::Header;

#[test]
fn every_call_ends_once_and_no_id_comes_back_whatever_happens() {
    let mut random = fastrand::Rng::with_seed(2);
    let mut now = Instant::now();
    let mut table = CallTable::default();
    let mut open = HashMap::new();
    let mut used = HashSet::new();
    let mut recent = Vec::new();
    for _ in 0..200_000 {
        let recent_id = random.choice(&recent[recent.len().saturating_sub(20)..]).copied();
        match (random.u8(..16), recent_id) {
            (0..4, _) | (_, None) => {
                let deadline = now + Duration::from_millis(random.u64(..50));
                let message =
                    QueuedMessage::header_only(Header::new(Kind::Call, table.next_id().0));
                let id = table.add_queued(QueuedCall {
                    message,
                    deadline: Some(deadline),
                    queued_at: None,
                });
                assert!(used.insert(id));
                open.insert(id, deadline);
                recent.push(id);
            }
            (4..6, _) => {
                if let Some(id) = table.first_queued().map(|call| call.message.header.id) {
                    let oldest = recent[recent.len().saturating_sub(200)..].iter();
                    let oldest = oldest.copied().find(|&id| table.state(id) == CallState::Queued);
                    assert_eq!(oldest, Some(CallId(id)));
                    table.mark_sent(CallId(id));
                }
            }
            (6..8, Some(id)) if table.state(id) == CallState::Sent => table.end(id, Ok(None)),
            (8..10, Some(id)) => {
                let state = table.state(id);
                let cancels_before = table.unsent_cancels.len();
                assert_eq!(table.cancel(id), open.remove(&id).is_some());
                assert_eq!(
                    table.unsent_cancels.len() - cancels_before,
                    usize::from(state == CallState::Sent)
                );
            }
            (10, _) => {
                now += Duration::from_millis(5);
                table.expire(now, None);
                assert!(
                    open.iter().all(|(&id, &at)| at > now || table.state(id) == CallState::Ended)
                );
            }
            _ => {
                if let Some(id) = table.first_ended() {
                    let deadline = open.remove(&id).expect("a call ended twice");
                    assert!(table.take(id).is_ok() || deadline <= now);
                }
            }
        }
        assert_eq!(table.open, open.len());
        let longest =
            table.send_queue.len().max(table.ended_queue.len()).max(table.deadlines.len());
        assert!(longest <= 2 * table.entries.len() + SWEEP_SLACK + 1);
    }
    assert!(table.entries.len() < 200, "entries are used again");
}

#[test]
fn an_entry_is_retired_before_its_generation_wraps() {
    let mut table = CallTable::default();
    table.next_id();
    table.free = vec![CallId::new(0, u32::MAX)];
    let last = table.add_sent(None);
    table.remove(last);
    assert_eq!(table.next_id(), CallId::new(1, 0));
}
