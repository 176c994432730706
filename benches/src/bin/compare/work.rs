//! The work, written once for every contestant that runs in our two processes.

use std::time::Instant;

use ringway_benches::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Work {
    RoundTrip,
    Stream,
}

/// One end. `send` writes every byte once, and `recv` reads and checks every byte once.
pub(crate) trait Channel {
    fn send(&mut self, len: usize, serial: u64) -> Result;
    fn recv(&mut self, len: usize, serial: u64) -> Result;

    fn send_many(&mut self, len: usize, count: u64) -> Result {
        (0..count).try_for_each(|serial| self.send(len, serial))
    }

    fn recv_many(&mut self, len: usize, count: u64) -> Result {
        (0..count).try_for_each(|serial| self.recv(len, serial))
    }
}

pub(crate) trait Contestant {
    /// Returns the nanoseconds per message.
    fn lead(&mut self, work: Work, len: usize, count: u64) -> Result<f64>;

    fn follow(&mut self, _work: Work, _len: usize, _count: u64) -> Result {
        Ok(())
    }

    /// Leads round trips and times each, if it can.
    fn lead_timed(&mut self, _len: usize, _count: u64, _times: &mut Vec<f64>) -> Result {
        Ok(())
    }
}

impl<C: Channel> Contestant for C {
    fn lead(&mut self, work: Work, len: usize, count: u64) -> Result<f64> {
        // The clock starts once the other end is there.
        self.recv(len, 0)?;
        let start = Instant::now();
        if work == Work::Stream {
            self.send_many(len, count)?;
            self.recv(len, 0)?;
        } else {
            for serial in 0..count {
                self.send(len, serial)?;
                self.recv(len, serial)?;
            }
        }
        Ok(start.elapsed().as_nanos() as f64 / count as f64)
    }

    fn follow(&mut self, work: Work, len: usize, count: u64) -> Result {
        self.send(len, 0)?;
        if work == Work::Stream {
            self.recv_many(len, count)?;
            return self.send(len, 0);
        }
        (0..count)
            .try_for_each(|serial| self.recv(len, serial).and_then(|()| self.send(len, serial)))
    }

    fn lead_timed(&mut self, len: usize, count: u64, times: &mut Vec<f64>) -> Result {
        times.reserve(count as usize);
        self.recv(len, 0)?;
        let mut last = Instant::now();
        for serial in 0..count {
            self.send(len, serial)?;
            self.recv(len, serial)?;
            let now = Instant::now();
            times.push((now - std::mem::replace(&mut last, now)).as_nanos() as f64);
        }
        Ok(())
    }
}
