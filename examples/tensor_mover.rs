//! Moves a model's tensors from memory that the sender owns into memory that the receiver chooses.
//!
//! `cargo run --release --example tensor_mover [ADDRESS]`, such as `tcp://127.0.0.1:0` or
//! `rdma://192.0.2.1:0`. RDMA uses that memory directly. So does TCP, except for the start of a
//! payload that it has read ahead. Shared memory cannot map another process's heap, so there each end
//! copies once; buffers from `Pool::alloc` would spare the sender that.

use std::collections::HashMap;
use std::ptr::NonNull;
use std::time::Instant;

use ringway::{Buf, Connection, Listener, Pool, Result};

/// Names and element counts, small enough for the default limit on locked memory.
const TENSORS: [(&str, usize); 3] = [("embedding", 400_000), ("attention", 200_000), ("bias", 512)];
const STEPS: u32 = 20;

/// Turns the application's own vector into a buffer of `pool`, where it lies.
fn adopt(pool: &Pool, mut tensor: Vec<f32>) -> Buf {
    let memory = NonNull::from(bytemuck::cast_slice_mut(&mut tensor));
    // SAFETY: the vector owns the memory, and is given away with it.
    unsafe { pool.register(memory, tensor) }
}

fn train(mut conn: Connection) -> Result<()> {
    let mut tensors =
        Vec::from(TENSORS.map(|(name, len)| (name, adopt(conn.pool(), vec![0.0; len]))));
    for _ in 0..STEPS {
        let mut in_flight = Vec::new();
        for (name, mut tensor) in tensors {
            bytemuck::cast_slice_mut(&mut tensor).iter_mut().for_each(|x: &mut f32| *x += 1.0);
            let tensor = tensor.freeze();
            conn.send_shared(name.as_bytes(), &tensor)?;
            in_flight.push((name, tensor));
        }
        // A tensor becomes writable again once the peer is done with it.
        let reclaimed = in_flight.into_iter().map(|(name, tensor)| Ok((name, tensor.reclaim()?)));
        tensors = reclaimed.collect::<Result<_>>()?;
    }
    println!("the sender made {} copies", conn.stats().copies);
    conn.close()
}

fn main() -> Result<()> {
    let listener = Listener::bind(std::env::args().nth(1).unwrap_or("shm://".into()))?;
    let address = listener.local_addr();
    let trainer = std::thread::spawn(move || train(Connection::connect(address)?));

    let (mut conn, start) = (listener.accept()?, Instant::now());
    let mut model = HashMap::new();
    // The name and the length come first, and decide where the payload goes.
    while let Some(next) = conn.peek()? {
        let (name, len) = (String::from_utf8_lossy(next.header).into_owned(), next.len);
        let home = model.remove(&name).unwrap_or_else(|| adopt(conn.pool(), vec![0.0; len / 4]));
        conn.land_in(home)?;
        let tensor = conn.recv()?.expect("peek has shown it");
        model.insert(name, tensor.into_buf().expect("it landed in our buffer"));
    }
    let (stats, time) = (conn.stats(), start.elapsed());
    trainer.join().expect("the trainer does not panic")?;

    for (name, len) in TENSORS {
        assert_eq!(bytemuck::cast_slice::<u8, f32>(&model[name]), vec![STEPS as f32; len]);
    }
    println!(
        "the receiver made {} copies: {} tensors, {} MB, in {time:.1?} over {}",
        stats.copies,
        stats.messages_received,
        stats.bytes_received / 1_000_000,
        listener.local_addr()
    );
    Ok(())
}
