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

/// Registers the application's own vector as a buffer of `pool`, without copying it.
fn register(pool: &Pool, mut tensor: Vec<f32>) -> Buf {
    let memory = NonNull::from(bytemuck::cast_slice_mut(&mut tensor));
    // SAFETY: the vector owns the memory, and the pool now owns the vector.
    unsafe { pool.register(memory, tensor) }
}

fn train(mut conn: Connection) -> Result<()> {
    let mut tensors = Vec::new();
    for (name, len) in TENSORS {
        tensors.push((name, register(conn.pool(), vec![0.0; len])));
    }
    for _ in 0..STEPS {
        let mut in_flight = Vec::new();
        for (name, mut tensor) in tensors.drain(..) {
            for value in bytemuck::cast_slice_mut::<u8, f32>(&mut tensor) {
                *value += 1.0;
            }
            let tensor = tensor.freeze();
            conn.send_shared(name.as_bytes(), &tensor)?;
            in_flight.push((name, tensor));
        }
        for (name, tensor) in in_flight {
            // This waits until the peer has released the tensor, and makes it writable again.
            tensors.push((name, tensor.reclaim()?));
        }
    }
    println!("the sender made {} copies", conn.stats().copies);
    conn.close()
}

fn main() -> Result<()> {
    let address = std::env::args().nth(1).unwrap_or("shm://".into());
    let listener = Listener::bind(address)?;
    let address = listener.local_addr();
    let trainer = std::thread::spawn(move || train(Connection::connect(address)?));

    let mut conn = listener.accept()?;
    let start = Instant::now();
    let mut model = HashMap::new();
    // `peek` shows the name and the length before the payload is received, so we can choose its buffer.
    while let Some(next) = conn.peek()? {
        let name = String::from_utf8_lossy(next.header).into_owned();
        let elements = next.len / size_of::<f32>();
        let landing_buffer = match model.remove(&name) {
            Some(buffer) => buffer,
            None => register(conn.pool(), vec![0.0; elements]),
        };
        conn.land_in(landing_buffer)?;
        let tensor = conn.recv()?.expect("peek has shown it");
        model.insert(name, tensor.into_buf().expect("it landed in our buffer"));
    }
    let stats = conn.stats();
    let time = start.elapsed();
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
