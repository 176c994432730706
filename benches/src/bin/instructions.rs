//! The work that `scripts/count-instructions` has callgrind count: 64-byte messages sent and received
//! in one thread, on the card model or on another address.
//!
//! `instructions write-ring|send-receive|ADDRESS single|batch COUNT`

use std::hint::black_box;

use ringway::{Config, Connection, RdmaMode};
use ringway_benches::Result;
use ringway_card_model::{Fabric, Profile, Timing};

/// Messages sent before the receiver takes them, as in a one-way stream.
const BURST: usize = 32;

/// How messages are sent and received.
#[derive(Clone, Copy, PartialEq)]
enum SendPath {
    Single,
    Batch,
}

/// Callgrind counts inside this function, which the script selects by name.
#[inline(never)]
fn counted(
    a: &mut Connection,
    b: &mut Connection,
    path: SendPath,
    count: usize,
) -> ringway::Result<()> {
    let message = black_box([7; 64]);
    for _ in 0..count / BURST {
        if path == SendPath::Batch {
            let mut batch = a.batch();
            (0..BURST).try_for_each(|_| batch.send(&message))?;
            batch.flush()?;
            assert_eq!(b.drain(|message| _ = black_box(message.as_ptr()))?, Some(BURST));
        } else {
            // In halves, since send/receive mode may have credit for fewer than a whole burst.
            for _ in 0..2 {
                (0..BURST / 2).try_for_each(|_| a.send(&message))?;
                for _ in 0..BURST / 2 {
                    assert_eq!(b.recv_ref()?.map(|message| message.len()), Some(64));
                }
            }
        }
    }
    Ok(())
}

fn main() -> Result {
    let [target, path, count] = <[_; 3]>::try_from(Vec::from_iter(std::env::args().skip(1)))
        .map_err(|_| "usage: instructions write-ring|send-receive|ADDRESS single|batch COUNT")?;
    let fabric = Fabric::new(Profile::connectx_roce(), 1);
    fabric.set_timing(Timing::Immediate);
    let model = format!("rdma://{}:0", fabric.card(0).ipv4());
    let (address, mode) = match target.as_str() {
        "write-ring" => (model, RdmaMode::WriteRing),
        "send-receive" => (model, RdmaMode::SendReceive),
        _ => (target, RdmaMode::default()),
    };
    let (mut a, mut b) = Connection::pair_with(address, &Config::default().rdma_mode(mode))?;
    let count = count.parse()?;
    let path = if path == "batch" { SendPath::Batch } else { SendPath::Single };
    counted(&mut a, &mut b, path, count)?;
    let per_message = |total: u64| total as f64 / count as f64;
    let a = a.stats();
    let b = b.stats();
    let posts = a.doorbells + b.doorbells;
    let completions = a.send_completions + b.send_completions;
    println!("{:.3} | {:.3}", per_message(posts), per_message(completions));
    Ok(())
}
