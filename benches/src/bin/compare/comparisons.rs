//! The list of comparisons: which transports run which workload, and Ringway's target against each.

use ringway::{RdmaMode, Wait};
use ringway_benches::size_name;

use crate::channels::{Kind, Ringway, SendPath};
use crate::external::Program;
use crate::workload::Workload;

/// One transport in a comparison.
pub(crate) struct Entry {
    /// Of several entries with one name, the best counts in each round.
    pub(crate) name: &'static str,
    pub(crate) kind: Kind,
    pub(crate) len: usize,
    /// As a multiple of this entry's figure: for round trips, the most that Ringway's time may be, and
    /// for streams, the least that its rate may be.
    pub(crate) target: Option<f64>,
}

impl Entry {
    pub(crate) fn is_external(&self) -> bool {
        matches!(self.kind, Kind::External(_))
    }
}

pub(crate) struct Comparison {
    pub(crate) title: String,
    pub(crate) workload: Workload,
    /// Ringway comes first.
    pub(crate) entries: Vec<Entry>,
    pub(crate) is_on_one_core: bool,
    /// On an emulated machine the cores' distance means nothing, and rounds must be longer.
    pub(crate) is_emulated: bool,
}

impl Comparison {
    fn new(title: impl Into<String>, workload: Workload, len: usize, ringway: Ringway) -> Self {
        let first = Entry { name: "Ringway", kind: Kind::Ringway(ringway), len, target: None };
        Self {
            title: title.into(),
            workload,
            entries: vec![first],
            is_on_one_core: false,
            is_emulated: false,
        }
    }

    fn against(mut self, name: &'static str, kind: Kind, target: impl Into<Option<f64>>) -> Self {
        self.entries.push(Entry { name, kind, len: self.entries[0].len, target: target.into() });
        self
    }

    /// UCX by tag matching and by active messages.
    fn against_ucx(
        mut self,
        transports: &'static str,
        target: impl Into<Option<f64>> + Copy,
    ) -> Self {
        for family in ["tag", "ucp_am"] {
            let program = Program::Ucx { transports, family, host: "127.0.0.1".into() };
            self = self.against("UCX", Kind::External(program), target);
        }
        self
    }

    /// A perftest program, both spinning and sleeping: on a software device, spinning takes a core
    /// from the driver.
    fn against_perftest(mut self, name: &'static str, host: &str, target: f64) -> Self {
        for uses_events in [false, true] {
            let program = Program::Perftest { name, uses_events, host: host.into() };
            self = self.against(name, Kind::External(program), target);
        }
        self
    }
}

fn ringway(address: &str, path: SendPath) -> Ringway {
    Ringway { address: address.into(), path, wait: Wait::default(), mode: RdmaMode::default() }
}

/// Streams of these sizes are compared with every peer. They lie on both sides of the size at which
/// messages move from the ring to the pool.
const MAIN_SIZES: [usize; 5] = [4 << 10, 32 << 10, 64 << 10, 1 << 20, 16 << 20];
/// Streams of these sizes are compared with the floor alone, to show that no size is much slower.
const FLOOR_ONLY_SIZES: [usize; 7] = [8, 256, 1 << 10, 16 << 10, 33 << 10, 256 << 10, 64 << 20];

/// The comparisons over RDMA if the device's IP address is given, and otherwise those on one host.
pub(crate) fn all(rdma_host: Option<&str>) -> Vec<Comparison> {
    rdma_host.map_or_else(on_one_host, over_rdma)
}

fn on_one_host() -> Vec<Comparison> {
    use Workload::{RoundTrip, Stream};
    let shm = |path| ringway("shm://", path);
    let tcp = |path| ringway("tcp://127.0.0.1:0", path);
    let sleeping = Ringway { wait: Wait::Sleep, ..shm(SendPath::Single) };
    let mut zero_copy = Comparison::new(
        "shm, untouched 64 MiB round trip",
        RoundTrip,
        64 << 20,
        shm(SendPath::Untouched),
    );
    zero_copy.entries.push(Entry {
        name: "Ringway, 64 B",
        kind: Kind::Ringway(shm(SendPath::Single)),
        len: 64,
        target: Some(3.0),
    });
    let mut all = vec![
        Comparison::new("shm, 64 B round trip", RoundTrip, 64, shm(SendPath::Single))
            .against("floor", Kind::Floor, 1.25)
            .against("iceoryx2", Kind::Iceoryx2, 0.33)
            .against_ucx("sm,self", 0.75)
            .against("rtrb", Kind::Rtrb, None)
            .against("Unix socket", Kind::Unix, None)
            .against("TCP socket", Kind::Tcp, None),
        Comparison::new("shm, 64 B stream, one send each", Stream, 64, shm(SendPath::Single))
            .against("floor", Kind::Floor, None)
            .against("iceoryx2", Kind::Iceoryx2, 10.0)
            .against_ucx("sm,self", 2.0),
        Comparison::new("shm, 64 B stream, batch and drain", Stream, 64, shm(SendPath::Batch))
            .against("rtrb", Kind::Rtrb, 1.0),
        Comparison::new("shm, 64 B, both ends sleeping", RoundTrip, 64, sleeping).against(
            "Unix socket",
            Kind::Unix,
            1.0,
        ),
        Comparison {
            is_on_one_core: true,
            ..Comparison::new("shm, 64 B, both on one core", RoundTrip, 64, shm(SendPath::Single))
        }
        .against("Unix socket", Kind::Unix, 1.0),
        zero_copy,
    ];
    let mut sizes = [&MAIN_SIZES[..], &FLOOR_ONLY_SIZES[..]].concat();
    sizes.sort_unstable();
    all.extend(sizes.into_iter().map(|len| {
        let comparison = Comparison::new(
            format!("shm, {} stream", size_name(len)),
            Stream,
            len,
            shm(SendPath::Single),
        );
        if !MAIN_SIZES.contains(&len) {
            return comparison.against("floor", Kind::Floor, None);
        }
        comparison
            .against("floor", Kind::Floor, 0.9)
            .against("iceoryx2", Kind::Iceoryx2, 1.0)
            .against_ucx("sm,self", 1.5)
    }));
    // The work that ucx_perftest does: it neither writes nor reads a payload.
    all.extend([4 << 10, 64 << 10, 1 << 20].map(|len| {
        let title = format!("shm, untouched {} stream", size_name(len));
        Comparison::new(title, Stream, len, shm(SendPath::Untouched)).against_ucx("sm,self", None)
    }));
    all.extend([
        Comparison::new("TCP, 64 B round trip", RoundTrip, 64, tcp(SendPath::Single))
            .against("TCP socket", Kind::Tcp, 1.1)
            .against_ucx("tcp", 1.0),
        Comparison::new("TCP, 64 B stream, batch and drain", Stream, 64, tcp(SendPath::Batch))
            .against("TCP socket", Kind::Tcp, 10.0),
        Comparison::new("TCP, 1 MiB stream", Stream, 1 << 20, tcp(SendPath::Single)).against(
            "TCP socket",
            Kind::Tcp,
            None,
        ),
        Comparison::new("TCP, untouched 1 MiB stream", Stream, 1 << 20, tcp(SendPath::Untouched))
            .against_ucx("tcp", 1.0),
    ]);
    all
}

fn over_rdma(host: &str) -> Vec<Comparison> {
    let ucx =
        Kind::External(Program::Ucx { transports: "rc_verbs", family: "am", host: host.into() });
    let modes = [("write ring", RdmaMode::WriteRing), ("send/receive", RdmaMode::SendReceive)];
    let in_mode =
        |(name, mode)| {
            let new = |title: &str, workload, len, path| {
                let ringway = Ringway { mode, ..ringway(&format!("rdma://{host}:0"), path) };
                Comparison {
                    is_emulated: true,
                    ..Comparison::new(format!("{name}, {title}"), workload, len, ringway)
                }
            };
            [
                new("64 B round trip", Workload::RoundTrip, 64, SendPath::Single)
                    .against_perftest("ib_send_lat", host, 1.15)
                    .against("UCX", ucx.clone(), None),
                new("64 B stream, batched", Workload::Stream, 64, SendPath::Batch)
                    .against_perftest("ib_send_bw", host, 10.0),
                new("untouched 1 MiB stream", Workload::Stream, 1 << 20, SendPath::Untouched)
                    .against_perftest("ib_read_bw", host, 0.85),
            ]
        };
    modes.into_iter().flat_map(in_mode).collect()
}
