//! How many connections one reactor core holds, what each costs, and whether the last costs as much as the
//! first.

use std::time::{Duration, Instant};

use ringway::{Config, Connection, Poller};
use ringway_benches::{Result, quantile};
use rustix::process::{Pid, Resource, Rlimit, prlimit};

use crate::harness::{SMALLEST_RING, Variant, compare, echo};
use crate::servers::{Server, Setup};

/// The usual `ulimit -n`. An RDMA server gets no more.
const USUAL_NOFILE: u64 = 1024;
/// Long enough for several round trips on an emulated device.
const TURN: Duration = Duration::from_millis(40);
/// The default of `Config::liveness`, which is a multiple of the period of every check.
const IDLE_TIME: Duration = Duration::from_secs(10);

/// A server, and the client ends of its connections.
struct Service {
    server: Server,
    config: Config,
    clients: Vec<Connection>,
}

impl Service {
    fn start(setup: &Setup) -> Result<Self> {
        let server = Server::start(setup, "reactor")?;
        if setup.is_rdma() {
            let limit = Rlimit { current: Some(USUAL_NOFILE), maximum: Some(USUAL_NOFILE) };
            prlimit(Pid::from_raw(server.pid() as i32), Resource::Nofile, limit)?;
        }
        let config =
            Config::default().ring_size(SMALLEST_RING).share_completion_queue(&Poller::new()?);
        Ok(Self { server, config, clients: Vec::new() })
    }

    fn connect(&self) -> Result<Connection> {
        let mut conn = Connection::connect_with(&self.server.address, &self.config)?;
        echo(&mut conn, 0)?;
        Ok(conn)
    }

    fn grow_to(&mut self, count: usize) -> Result {
        while self.clients.len() < count {
            self.clients.push(self.connect()?);
        }
        Ok(())
    }

    /// Repeats `work`, and reports the median time, which a rare liveness check does not move.
    fn variant(&mut self, work: Work) -> Variant<'_> {
        let mut serial = 0;
        Box::new(move |time| {
            let start = Instant::now();
            let mut nanos = Vec::new();
            while start.elapsed() < time {
                let before = Instant::now();
                work(self, serial)?;
                nanos.push(before.elapsed().as_nanos() as f64);
                serial += 1;
            }
            Ok(quantile(&nanos, 0.5))
        })
    }
}

type Work = fn(&mut Service, u64) -> Result;

const WORKS: [(&str, Work); 3] = [
    ("Round trip of one busy connection", |service, serial| echo(&mut service.clients[0], serial)),
    ("Round trip, with all connections busy in turn", |service, serial| {
        let index = serial as usize % service.clients.len();
        echo(&mut service.clients[index], serial)
    }),
    ("One more connect, round trip and close", |service, _| Ok(service.connect()?.close()?)),
];

pub(crate) fn run(setup: &Setup) -> Result {
    let count = if setup.is_rdma() { 2000 } else { 10_000 };
    let mut few = Service::start(setup)?;
    few.grow_to(10)?;
    let mut many = Service::start(setup)?;
    many.grow_to(1)?;
    let costs = |server: &Server| {
        Result::Ok([server.fd_count()?, server.status_kib("VmRSS")?, server.status_kib("VmPin")?])
    };
    let before = costs(&many.server)?;
    many.grow_to(count)?;
    let after = costs(&many.server)?;
    let [fds, resident, locked] = [0, 1, 2].map(|i| (after[i] - before[i]) / (count - 1) as f64);
    println!("{count} connections on one reactor core, with {} descriptors in all", after[0]);
    println!(
        "  each has {fds:.2} descriptors, {resident:.1} KiB resident and {locked:.1} KiB locked"
    );
    std::thread::sleep(IDLE_TIME / 2);
    println!("  idle, they use {:.3}% of a core", 100.0 * many.server.cpu_share(IDLE_TIME)?);

    let name = format!("among {count}");
    for (title, work) in WORKS {
        compare(title, TURN, &mut [("among 10", few.variant(work)), (&name, many.variant(work))])?;
    }
    Ok(())
}
