//! Both ends send at once, by every send path, and receive by every receive path.

use ringway::Result;

use crate::round::{Role, Round};
use crate::side::{Side, assert_unused};

/// How many messages `role` sends. One direction may have far fewer than the other.
fn count_from(round: Round, role: Role) -> u64 {
    let has_fewer = !round.is_endless() && round.seed >> 16 & 1 == role as u64;
    round.count >> if has_fewer { round.seed >> 17 & 7 } else { 0 }
}

pub(crate) fn run(side: &Side<'_>) -> Result<()> {
    let Side { round, role, .. } = *side;
    let (mut tx, mut rx) = side.connection()?.into_split();
    let pool = tx.pool().clone();
    let (mut out, mut back) = (round.traffic(role), round.traffic(role.other()));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            side.check_end(out.send_until(&mut tx, count_from(round, role)));
            if round.is_endless() || round.seed & 16 == 0 {
                side.check_end(tx.close());
            } else {
                // The background thread delivers the rest.
                drop(tx);
            }
        });
        let first = back.receive_until(&mut rx, 1);
        side.mark_started();
        side.check_end(first.and_then(|_| back.receive_all(&mut rx)));
    });
    side.check_total(back.done, count_from(round, role.other()));
    side.count("messages", out.done + back.done);
    side.count("bytes", out.bytes + back.bytes);
    drop(rx);
    assert_unused(&pool);
    Ok(())
}
