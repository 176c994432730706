//! Whether a message costs more at ten times the count, and a byte at ten times the size. All calls are plain.

use std::time::Instant;

use ringway::Connection;
use ringway_benches::{Result, check, fill};

use crate::harness::{LEN, TURN, Variant, compare};
use crate::servers::{Server, Setup};

/// `bursts` times, sends `burst` messages of `len` bytes and then receives their echoes.
#[derive(Clone, Copy)]
struct Work {
    bursts: u64,
    burst: u64,
    len: usize,
}

impl Work {
    fn run(self, conn: &mut Connection, bytes: &mut [u8]) -> Result {
        for _ in 0..self.bursts {
            for serial in 0..self.burst {
                fill(bytes, serial);
                conn.send(bytes)?;
            }
            for serial in 0..self.burst {
                check(&conn.recv()?.ok_or("closed")?, self.len, serial);
            }
        }
        Ok(())
    }

    /// Does the work once in each turn, and gives the nanoseconds for each `unit` bytes.
    fn variant(self, server: &Server, unit: usize) -> Result<Variant<'static>> {
        let mut conn = Connection::connect(&server.address)?;
        let mut bytes = vec![0; self.len];
        let units = (self.bursts * self.burst) as f64 * self.len as f64 / unit as f64;
        Ok(Box::new(move |_| {
            let start = Instant::now();
            self.run(&mut conn, &mut bytes)?;
            Ok(start.elapsed().as_nanos() as f64 / units)
        }))
    }
}

pub(super) fn run(setup: &Setup) -> Result {
    let server = Server::start(setup, "reactor")?;
    let round_trips = |bursts, len| Work { bursts, burst: 1, len };
    let bursts = |bursts, burst| Work { bursts, burst, len: LEN };
    for (title, unit, once, tenfold) in [
        ("A message, of 300 round trips", LEN, round_trips(300, LEN), round_trips(3000, LEN)),
        ("A message, in bursts of 100", LEN, bursts(100, 100), bursts(10, 1000)),
        (
            "A KiB, in round trips of 1 KiB",
            1024,
            round_trips(200, 1 << 10),
            round_trips(200, 10 << 10),
        ),
        (
            "A KiB, in round trips of 100 KiB",
            1024,
            round_trips(50, 100 << 10),
            round_trips(5, 1000 << 10),
        ),
        (
            "A KiB, in round trips of 1 MiB",
            1024,
            round_trips(10, 1 << 20),
            round_trips(1, 10 << 20),
        ),
    ] {
        let mut variants = [
            ("as named", once.variant(&server, unit)?),
            ("tenfold", tenfold.variant(&server, unit)?),
        ];
        compare(title, TURN, &mut variants)?;
    }
    Ok(())
}
