//! The ring and the pool on their own, in one thread.
#![allow(missing_docs, reason = "Criterion's macros make public items")]

use std::cell::Cell;
use std::hint::black_box;
use std::sync::atomic::Ordering;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use ringway::Pool;
use ringway_benches::size_name;
use ringway_ring::{Header, Kind, Memory, Reader, Space, Writer, frame_size};

const RING: usize = 128 << 10;

struct Words(Vec<Cell<u64>>);

impl Memory for Words {
    fn load(&self, offset: usize, _: Ordering) -> u64 {
        self.0[offset / 8].get()
    }
    fn store(&self, offset: usize, value: u64, _: Ordering) {
        self.0[offset / 8].set(value);
    }
    fn swap(&self, offset: usize, value: u64, _: Ordering) -> u64 {
        self.0[offset / 8].replace(value)
    }
}

/// The cost of the cursors alone: one ring's worth of frames is written and read, with no payload touched.
fn ring(criterion: &mut Criterion) {
    let memory = Words(vec![Cell::new(0); RING / 8]);
    let mut group = criterion.benchmark_group("ring");
    for len in [8, 64, 1024, 32 << 10] {
        let frames = (RING - 16) / frame_size(len);
        group.throughput(Throughput::Elements(frames as u64));
        group.bench_function(size_name(len), |bencher| {
            bencher.iter(|| {
                let mut writer = Writer::default();
                let mut reader = Reader::default();
                Space::polled(RING).widen(&mut writer, 0);
                reader.open(0..RING, RING);
                for _ in 0..frames {
                    writer.commit(&memory, Header::new(Kind::Data, black_box(len) as u32));
                    writer.publish(&memory);
                    assert_eq!(reader.take_data(&memory).map(|place| place.len()), Some(len));
                }
            });
        });
    }
}

fn pool(criterion: &mut Criterion) {
    let pool = Pool::new();
    let mut group = criterion.benchmark_group("pool/alloc and free");
    for len in [8, 4 << 10, 1 << 20, 64 << 20] {
        group.bench_function(size_name(len), |bencher| {
            bencher.iter(|| pool.alloc(black_box(len)).unwrap())
        });
    }
}

criterion_group!(benches, ring, pool);
criterion_main!(benches);
