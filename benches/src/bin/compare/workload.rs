//! The workloads, written once for every transport that runs in our own two processes.

use std::time::Instant;

use ringway_benches::Result;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Workload {
    RoundTrip,
    Stream,
}

/// One end of a transport. `send` writes every byte once, and `recv` reads and checks every byte once.
pub(crate) trait Channel {
    fn send(&mut self, len: usize, serial: u64) -> Result;
    fn recv(&mut self, len: usize, serial: u64) -> Result;

    fn send_many(&mut self, len: usize, count: u64) -> Result {
        for serial in 0..count {
            self.send(len, serial)?;
        }
        Ok(())
    }

    fn recv_many(&mut self, len: usize, count: u64) -> Result {
        for serial in 0..count {
            self.recv(len, serial)?;
        }
        Ok(())
    }
}

pub(crate) type BoxedEndpoint = Box<dyn Endpoint>;

/// One end of anything that can run a workload: a [`Channel`], or an external program.
pub(crate) trait Endpoint {
    /// Sends `count` messages, and returns the nanoseconds per message.
    fn run_client(&mut self, workload: Workload, len: usize, count: u64) -> Result<f64>;

    /// The other end's part of `run_client` and of `run_client_timed`.
    fn run_server(&mut self, _workload: Workload, _len: usize, _count: u64) -> Result {
        Ok(())
    }

    /// Makes round trips, and adds the nanoseconds of each to `times`, if it can time them singly.
    fn run_client_timed(&mut self, _len: usize, _count: u64, _times: &mut Vec<f64>) -> Result {
        Ok(())
    }
}

impl<C: Channel> Endpoint for C {
    fn run_client(&mut self, workload: Workload, len: usize, count: u64) -> Result<f64> {
        // The server sends one message when it is ready, and the clock starts after that.
        self.recv(len, 0)?;
        let start = Instant::now();
        if workload == Workload::Stream {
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

    fn run_server(&mut self, workload: Workload, len: usize, count: u64) -> Result {
        self.send(len, 0)?;
        if workload == Workload::Stream {
            self.recv_many(len, count)?;
            return self.send(len, 0);
        }
        for serial in 0..count {
            self.recv(len, serial)?;
            self.send(len, serial)?;
        }
        Ok(())
    }

    fn run_client_timed(&mut self, len: usize, count: u64, times: &mut Vec<f64>) -> Result {
        times.reserve(count as usize);
        self.recv(len, 0)?;
        let mut last = Instant::now();
        for serial in 0..count {
            self.send(len, serial)?;
            self.recv(len, serial)?;
            let now = Instant::now();
            times.push((now - last).as_nanos() as f64);
            last = now;
        }
        Ok(())
    }
}
