//! The workloads, written once for every transport that runs in our own two processes.

use std::time::{Duration, Instant};

use ringway_benches::Result;
use rustix::time::{ClockId, clock_gettime};

/// The messages in a burst.
const BURST: u64 = 100;
/// How long the sender makes no call after a burst. A message that waits for the sender's next call
/// shows as a delay of this length.
const PAUSE: Duration = Duration::from_millis(5);
/// The time between the messages of [`Workload::Paced`].
const INTERVAL: Duration = Duration::from_micros(200);

const NOT_ONE_SIDED: &str = "a channel has no one-sided access";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Workload {
    RoundTrip,
    /// Two sends, and then a reply.
    TwoPartRequest,
    Stream,
    /// Bursts, each timed from the start of its last send to that message's arrival.
    Burst(Pause),
    /// One message in each `INTERVAL`. Its figure is the receiving process's share of a core.
    Paced,
    /// One-sided requests for `PAGES_PER_REQUEST` pages, one at a time.
    Pages,
    /// One-sided requests over a link with a long delay, where the time matters and not the rate.
    DelayedPages,
}

/// What the sender does after a burst.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pause {
    Sleep,
    Compute,
}

/// What one end has measured in a turn. [`Workload::figures`] says what that is.
pub(crate) type Readings = Vec<f64>;

impl Workload {
    pub(crate) fn is_one_sided(self) -> bool {
        matches!(self, Self::Pages | Self::DelayedPages)
    }

    /// Whether its figures are shown as rates.
    pub(crate) fn is_rate(self) -> bool {
        matches!(self, Self::Stream | Self::Pages)
    }

    /// The bursts or messages in a turn, if the workload sets its own pace.
    pub(crate) fn fixed_count(self) -> Option<u64> {
        match self {
            Self::Burst(_) => Some(8),
            Self::Paced => Some(150),
            _ => None,
        }
    }

    /// The figures of a turn, from both ends' readings. Less is better in all of them.
    pub(crate) fn figures(self, client: Readings, server: Readings) -> Vec<f64> {
        match self {
            // The nanoseconds per message or request.
            Self::RoundTrip | Self::TwoPartRequest | Self::Stream => client,
            // The nanoseconds of each request.
            Self::Pages | Self::DelayedPages => client,
            // The nanoseconds from each time of sending to the time of arrival.
            Self::Burst(_) => {
                server.iter().zip(client).map(|(arrived, sent)| arrived - sent).collect()
            }
            // The share of a core.
            Self::Paced => server,
        }
    }
}

/// One end of a transport. `send` writes every byte once, and `recv` reads and checks every byte once.
pub(crate) trait Channel {
    fn send(&mut self, len: usize, serial: u64) -> Result;
    fn recv(&mut self, len: usize, serial: u64) -> Result;

    /// Sends a message that another follows at once.
    fn send_first_part(&mut self, len: usize, serial: u64) -> Result {
        self.send(len, serial)
    }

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

/// One end of anything that can run a workload: a [`Channel`], an external program, or one-sided access.
pub(crate) trait Endpoint {
    /// Sends `count` messages, requests or bursts.
    fn run_client(&mut self, workload: Workload, len: usize, count: u64) -> Result<Readings>;

    /// The other end's part of `run_client` and of `run_client_timed`.
    fn run_server(&mut self, _workload: Workload, _len: usize, _count: u64) -> Result<Readings> {
        Ok(Readings::new())
    }

    /// Makes round trips, and returns the nanoseconds of each, if it can time them singly.
    fn run_client_timed(&mut self, _len: usize, _count: u64) -> Result<Readings> {
        Ok(Readings::new())
    }
}

impl<C: Channel> Endpoint for C {
    fn run_client(&mut self, workload: Workload, len: usize, count: u64) -> Result<Readings> {
        // The server sends one message when it is ready, and the clock starts after that.
        self.recv(len, 0)?;
        let start = Instant::now();
        match workload {
            Workload::RoundTrip => {
                for serial in 0..count {
                    self.send(len, serial)?;
                    self.recv(len, serial)?;
                }
            }
            Workload::TwoPartRequest => {
                for serial in 0..count {
                    self.send_first_part(len, !serial)?;
                    self.send(len, serial)?;
                    self.recv(len, serial)?;
                }
            }
            Workload::Stream => {
                self.send_many(len, count)?;
                self.recv(len, 0)?;
            }
            Workload::Burst(pause) => return send_bursts(self, len, count, pause),
            Workload::Paced => return send_paced(self, len, count),
            Workload::Pages | Workload::DelayedPages => return Err(NOT_ONE_SIDED.into()),
        }
        let time = start.elapsed().as_nanos() as f64 / count as f64;
        Ok(vec![time])
    }

    fn run_server(&mut self, workload: Workload, len: usize, count: u64) -> Result<Readings> {
        let mut readings = Readings::new();
        self.send(len, 0)?;
        match workload {
            Workload::RoundTrip => {
                for serial in 0..count {
                    self.recv(len, serial)?;
                    self.send(len, serial)?;
                }
            }
            Workload::TwoPartRequest => {
                for serial in 0..count {
                    self.recv(len, !serial)?;
                    self.recv(len, serial)?;
                    self.send(len, serial)?;
                }
            }
            Workload::Stream => {
                self.recv_many(len, count)?;
                self.send(len, 0)?;
            }
            Workload::Burst(_) => {
                for _ in 0..count {
                    self.recv_many(len, BURST)?;
                    readings.push(nanoseconds(ClockId::Monotonic));
                }
                self.send(len, 0)?;
            }
            Workload::Paced => {
                let start = Instant::now();
                let cpu_before = nanoseconds(ClockId::ProcessCPUTime);
                self.recv_many(len, count)?;
                let cpu = nanoseconds(ClockId::ProcessCPUTime) - cpu_before;
                readings.push(cpu / start.elapsed().as_nanos() as f64);
                self.send(len, 0)?;
            }
            Workload::Pages | Workload::DelayedPages => return Err(NOT_ONE_SIDED.into()),
        }
        Ok(readings)
    }

    fn run_client_timed(&mut self, len: usize, count: u64) -> Result<Readings> {
        // Not zeros, which the kernel would map only when they are first written.
        let mut times = vec![f64::NAN; count as usize];
        self.recv(len, 0)?;
        let mut last = Instant::now();
        for (serial, time) in (0..).zip(&mut times) {
            self.send(len, serial)?;
            self.recv(len, serial)?;
            let now = Instant::now();
            *time = (now - last).as_nanos() as f64;
            last = now;
        }
        Ok(times)
    }
}

/// Returns the time at which each burst's last send began, by a clock that both processes share.
fn send_bursts(
    channel: &mut impl Channel,
    len: usize,
    count: u64,
    pause: Pause,
) -> Result<Readings> {
    let mut times = Readings::with_capacity(count as usize);
    for _ in 0..count {
        channel.send_many(len, BURST - 1)?;
        times.push(nanoseconds(ClockId::Monotonic));
        channel.send(len, BURST - 1)?;
        match pause {
            Pause::Sleep => std::thread::sleep(PAUSE),
            Pause::Compute => {
                let start = Instant::now();
                while start.elapsed() < PAUSE {}
            }
        }
    }
    channel.recv(len, 0)?;
    Ok(times)
}

fn send_paced(channel: &mut impl Channel, len: usize, count: u64) -> Result<Readings> {
    let mut due = Instant::now();
    for serial in 0..count {
        due += INTERVAL;
        std::thread::sleep(due.saturating_duration_since(Instant::now()));
        channel.send(len, serial)?;
    }
    channel.recv(len, 0)?;
    Ok(Readings::new())
}

fn nanoseconds(clock: ClockId) -> f64 {
    let time = clock_gettime(clock);
    time.tv_sec as f64 * 1e9 + time.tv_nsec as f64
}
