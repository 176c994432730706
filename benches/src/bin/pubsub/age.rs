//! How old the samples are that a slow `Latest` subscriber gets, from the call of `publish_in_place` to the
//! return of the receive.

use std::time::{Duration, Instant};

use ringway_benches::{Result, quantile, size_name};
use ringway_pubsub::{Delivery, Publisher, Subscriber};
use rustix::time::{ClockId, clock_gettime};

use crate::feed::TOPIC;
use crate::peer::Peer;
use crate::tables::print_header;

const WORK_PER_SAMPLE: Duration = Duration::from_millis(50);
const SAMPLES: usize = 60;
const FORMS: [&str; 3] = ["recv", "try_recv", "tokio"];

fn now_ns() -> u64 {
    let time = clock_gettime(ClockId::Monotonic);
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

pub(crate) fn table() -> Result {
    print_header(&["Age, median and greatest", "`recv`", "`try_recv`", "tokio"]);
    for (scheme, address) in [("shm", "shm://"), ("tcp", "tcp://127.0.0.1:0")] {
        for (len, period_us) in [(64, 0), (64, 1000), (1 << 20, 1000), (6 << 20, 10_000)] {
            let period = Duration::from_micros(period_us);
            let cells = FORMS
                .iter()
                .map(|form| measure(address, form, len, period))
                .collect::<Result<Vec<_>>>()?;
            let pace =
                if period.is_zero() { "with no pause".into() } else { format!("every {period:?}") };
            println!("| {scheme}, {} {pace} | {} |", size_name(len), cells.join(" | "));
        }
    }
    Ok(())
}

fn measure(address: &str, form: &str, len: usize, period: Duration) -> Result<String> {
    let mut publisher = Publisher::bind(address)?;
    let mut peer = Peer::start(&["--slow-subscriber", publisher.local_addr().as_str(), form])?;
    let answer = std::thread::spawn(move || peer.answer());
    let mut due_at = Instant::now();
    while !answer.is_finished() {
        let stamp = now_ns().to_le_bytes();
        publisher.publish_in_place(TOPIC, len, |bytes| bytes[..8].copy_from_slice(&stamp))?;
        due_at += period;
        std::thread::sleep(due_at.saturating_duration_since(Instant::now()));
    }
    answer.join().expect("waiting does not panic")
}

/// The main function of the subscriber's process.
pub(crate) fn run_subscriber(address: &str, form: &str) -> Result {
    let mut subscriber = Subscriber::connect(address, "", Delivery::Latest)?;
    let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
    let _context = runtime.enter();
    let mut receive: Box<dyn FnMut() -> ringway::Result<_>> = match form {
        "recv" => Box::new(|| subscriber.recv()),
        "try_recv" => Box::new(|| Ok(subscriber.try_recv()?.message())),
        _ => {
            let mut subscriber = ringway_pubsub::tokio::Subscriber::try_from(subscriber)?;
            let runtime = &runtime;
            Box::new(move || runtime.block_on(subscriber.recv()))
        }
    };
    let mut ages = Vec::new();
    while ages.len() < SAMPLES {
        std::thread::sleep(WORK_PER_SAMPLE);
        // A call that gives nothing counts as one that gives a sample of endless age.
        let stamp = receive()?.and_then(|sample| sample.first_chunk().copied());
        ages.push(
            stamp
                .map_or(f64::INFINITY, |stamp| (now_ns() - u64::from_le_bytes(stamp)) as f64 / 1e6),
        );
    }
    println!("{:.2} ms, {:.2} ms", quantile(&ages, 0.5), quantile(&ages, 1.0));
    Ok(())
}
