//! The list of comparisons: which transports run which workload.

pub(crate) mod one_sided;

use ringway::{RdmaMode, Wait};
use ringway_benches::size_name;

use crate::channels::Kind;
use crate::external::Program;
use crate::one_sided::Transport;
use crate::paths::{Path, Ringway};
use crate::placement::Placement;
use crate::tls::Buffering;
use crate::workload::{Pause, Workload};

pub(crate) const FLOOR: &str = "floor";
pub(crate) const ICEORYX2: &str = "iceoryx2";
pub(crate) const RUSTLS: &str = "rustls";
pub(crate) const BUFFERED_RUSTLS: &str = "rustls, `BufWriter`";
pub(crate) const SOCKET: &str = "socket";
pub(crate) const UCX: &str = "UCX";
pub(crate) const ZEROMQ: &str = "ZeroMQ";
pub(crate) const PERFTEST: &str = "perftest";

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

pub(crate) const FLOOR_SIZES: [usize; 6] = [8, 64, 256, KIB, 4 * KIB, 16 * KIB];
pub(crate) const SMALL_STREAM_SIZES: [usize; 2] = [64, 4 * KIB];
pub(crate) const OWNED_SIZES: [usize; 3] = [64, 256, 4 * KIB];
pub(crate) const BIG_STREAM_SIZES: [usize; 3] = [256 * KIB, MIB, 4 * MIB];
pub(crate) const BIG_ROUND_TRIP_SIZES: [usize; 2] = [MIB, 4 * MIB];
pub(crate) const TCP_SIZES: [usize; 8] =
    [64, 256, KIB, 4 * KIB, 16 * KIB, 64 * KIB, 256 * KIB, MIB];
pub(crate) const TLS_SIZES: [usize; 6] = [64, 4 * KIB, 16 * KIB, 64 * KIB, 256 * KIB, MIB];

/// One transport in a comparison.
pub(crate) struct Entry {
    /// Of several entries with one name, the one with the best median counts.
    pub(crate) name: &'static str,
    /// What sets it apart from the other entries of its name.
    pub(crate) variant: &'static str,
    pub(crate) kind: Kind,
    pub(crate) placement: Placement,
}

impl Entry {
    pub(crate) fn is_external(&self) -> bool {
        matches!(self.kind, Kind::External(_))
    }

    pub(crate) fn is_python(&self) -> bool {
        matches!(self.kind, Kind::OneSided(Transport::Python(_), _))
    }

    pub(crate) fn is_ringway(&self) -> bool {
        matches!(self.kind, Kind::Ringway(_) | Kind::OneSided(Transport::Ringway(_), _))
    }
}

pub(crate) struct Comparison {
    pub(crate) title: String,
    pub(crate) workload: Workload,
    pub(crate) len: usize,
    /// The first is Ringway on the path that the title names.
    pub(crate) entries: Vec<Entry>,
    ringway: Ringway,
    placement: Placement,
}

impl Comparison {
    /// The title has the form `LINK, PATH SIZE WORK`.
    fn new(link: &Link, path: Path, len: usize, workload: Workload) -> Self {
        let path_name = match path {
            Path::Plain => "plain",
            Path::Borrowed => "borrowed",
            Path::InPlace => "in-place",
            Path::Batched => "batched",
            Path::Untouched => "untouched",
        };
        let work = match workload {
            Workload::RoundTrip => "round trip",
            Workload::TwoPartRequest => "request in two parts",
            Workload::Stream => "stream",
            Workload::Burst(Pause::Sleep) => "burst, then sleeping",
            Workload::Burst(Pause::Compute) => "burst, then computing",
            Workload::Paced => "every 200 µs",
            Workload::Pages | Workload::DelayedPages => "pages",
        };
        let title = format!("{}, {path_name} {} {work}", link.name, size_name(len));
        let mut comparison = Self::empty(title, link, len, workload);
        comparison.ringway.path = path;
        comparison.with_path(path)
    }

    fn empty(title: String, link: &Link, len: usize, workload: Workload) -> Self {
        let Link { address, wait, mode, placement, .. } = link.clone();
        let ringway = Ringway { address, path: Path::Plain, wait, mode };
        Self { title, workload, len, entries: Vec::new(), ringway, placement }
    }

    /// RDMA runs on an emulated machine, so its turns must be longer.
    pub(crate) fn is_rdma(&self) -> bool {
        self.ringway.address.starts_with("rdma://")
    }

    /// Whether the distance between the two cores can be measured, and matters.
    pub(crate) fn has_distance(&self) -> bool {
        self.placement != Placement::OneCore && !self.is_rdma()
    }

    pub(crate) fn is_untouched(&self) -> bool {
        self.ringway.path == Path::Untouched
    }

    pub(crate) fn is_tls(&self) -> bool {
        self.ringway.is_tls()
    }

    fn is_tcp(&self) -> bool {
        self.ringway.address.starts_with("tcp://")
    }

    fn with_path(self, path: Path) -> Self {
        let ringway = Ringway { path, ..self.ringway.clone() };
        self.against(path.name(), Kind::Ringway(ringway))
    }

    fn against(self, name: &'static str, kind: Kind) -> Self {
        self.against_variant(name, "", kind)
    }

    fn against_variant(mut self, name: &'static str, variant: &'static str, kind: Kind) -> Self {
        self.entries.push(Entry { name, variant, kind, placement: self.placement });
        self
    }

    fn against_iceoryx2(self) -> Self {
        self.against(ICEORYX2, Kind::Iceoryx2)
    }

    fn against_socket(self) -> Self {
        let kind = if self.is_tcp() { Kind::Tcp } else { Kind::Unix };
        self.against(SOCKET, kind)
    }

    /// Bare rustls, with a write for each message.
    fn against_rustls(self) -> Self {
        self.against_variant(RUSTLS, "unbuffered", Kind::Rustls(Buffering::None)).against_variant(
            RUSTLS,
            "buffered reads",
            Kind::Rustls(Buffering::Reads),
        )
    }

    /// ZeroMQ in each placement, since the best one for its I/O threads depends on the work.
    fn against_zeromq(mut self) -> Self {
        let endpoint = if self.is_tcp() { "tcp://127.0.0.1:*" } else { "ipc://*" };
        for (variant, placement) in [
            ("I/O threads free", Placement::MainPinned),
            ("all threads pinned", Placement::AllPinned),
            ("all threads free", Placement::Free),
        ] {
            let kind = Kind::ZeroMq(endpoint);
            self.entries.push(Entry { name: ZEROMQ, variant, kind, placement });
        }
        self
    }

    /// UCX by tag matching and by active messages.
    fn against_ucx(mut self) -> Self {
        let transports = if self.is_tcp() { "tcp" } else { "sm,self" };
        for family in ["tag", "ucp_am"] {
            let program = Program::Ucx { transports, family, host: "127.0.0.1".into() };
            self = self.against_variant(UCX, family, Kind::External(program));
        }
        self
    }

    /// A perftest program, both spinning and sleeping: on a software device, spinning takes a core
    /// from the driver.
    fn against_perftest(mut self, name: &'static str, host: &str) -> Self {
        for (variant, uses_events) in [("spinning", false), ("sleeping", true)] {
            let program = Program::Perftest { name, uses_events, host: host.into() };
            self = self.against_variant(PERFTEST, variant, Kind::External(program));
        }
        self
    }
}

/// A back end, and the settings with which it runs.
#[derive(Clone)]
struct Link {
    name: &'static str,
    address: String,
    wait: Wait,
    mode: RdmaMode,
    placement: Placement,
}

impl Link {
    fn new(name: &'static str, address: &str) -> Self {
        Self {
            name,
            address: address.into(),
            wait: Wait::default(),
            mode: RdmaMode::default(),
            placement: Placement::MainPinned,
        }
    }

    fn round_trip(&self, path: Path, len: usize) -> Comparison {
        Comparison::new(self, path, len, Workload::RoundTrip)
    }

    fn stream(&self, path: Path, len: usize) -> Comparison {
        Comparison::new(self, path, len, Workload::Stream)
    }

    /// The delay at the end of a burst, and the cost of waiting for messages that come seldom.
    fn light_traffic(&self) -> [Comparison; 3] {
        let new = |workload| Comparison::new(self, Path::Plain, 64, workload).against_zeromq();
        [
            new(Workload::Burst(Pause::Sleep)),
            new(Workload::Burst(Pause::Compute)),
            new(Workload::Paced).against_socket(),
        ]
    }
}

/// The comparisons over RDMA if the device's IP address is given, and otherwise those on one host.
pub(crate) fn all(rdma_host: Option<&str>) -> Vec<Comparison> {
    match rdma_host {
        Some(host) => over_rdma(host),
        None => over_shm().into_iter().chain(over_tcp()).chain(over_tls()).collect(),
    }
}

fn over_shm() -> Vec<Comparison> {
    let shm = Link::new("shm", "shm://");
    let sleeping = Link { name: "shm with sleeping ends", wait: Wait::Sleep, ..shm.clone() };
    let one_core = Link { name: "shm on one core", placement: Placement::OneCore, ..shm.clone() };
    let mut all = vec![
        shm.round_trip(Path::Plain, 64)
            .with_path(Path::InPlace)
            .against_iceoryx2()
            .against_zeromq()
            .against_socket()
            .against_ucx(),
        sleeping.round_trip(Path::Plain, 64).against_socket(),
        one_core.round_trip(Path::Plain, 64).against_socket(),
    ];
    for len in FLOOR_SIZES {
        all.push(shm.round_trip(Path::InPlace, len).against(FLOOR, Kind::Floor));
    }
    for len in BIG_ROUND_TRIP_SIZES {
        all.push(shm.round_trip(Path::InPlace, len).with_path(Path::Plain).against_iceoryx2());
    }
    for len in SMALL_STREAM_SIZES {
        let ours = shm.stream(Path::Plain, len).with_path(Path::InPlace).with_path(Path::Batched);
        all.push(ours.against_iceoryx2().against_zeromq().against_ucx());
    }
    for len in OWNED_SIZES {
        let title = format!("shm, owned {} stream", size_name(len));
        all.push(Comparison { title, ..shm.stream(Path::Plain, len).with_path(Path::Borrowed) });
    }
    for len in BIG_STREAM_SIZES {
        let ours = shm.stream(Path::InPlace, len).with_path(Path::Plain);
        all.push(ours.against_iceoryx2().against_zeromq());
    }
    all.push(shm.stream(Path::Untouched, MIB));
    all.push(shm.round_trip(Path::Untouched, 64 * MIB));
    all.extend(shm.light_traffic());
    all.extend(one_sided::over_shm());
    all
}

fn over_tcp() -> Vec<Comparison> {
    let tcp = Link::new("TCP", "tcp://127.0.0.1:0");
    let two_parts = Comparison::new(&tcp, Path::Plain, 64, Workload::TwoPartRequest);
    let mut all = vec![
        tcp.round_trip(Path::Plain, 64).against_zeromq().against_socket().against_ucx(),
        two_parts.against_zeromq().against_socket(),
    ];
    for len in TCP_SIZES {
        let ours = tcp.stream(Path::Plain, len).with_path(Path::Batched);
        all.push(ours.against_zeromq().against_socket());
    }
    all.extend(tcp.light_traffic());
    all.extend(one_sided::over_tcp());
    all
}

fn over_tls() -> Vec<Comparison> {
    let tls = Link::new("TLS", "tls://127.0.0.1:0");
    let mut all = vec![tls.round_trip(Path::Plain, 64).against_rustls()];
    for len in TLS_SIZES {
        let ours = tls.stream(Path::Plain, len).with_path(Path::Batched);
        all.push(
            ours.against_rustls().against(BUFFERED_RUSTLS, Kind::Rustls(Buffering::ReadsAndWrites)),
        );
    }
    all
}

fn over_rdma(host: &str) -> Vec<Comparison> {
    let ucx = Program::Ucx { transports: "rc_verbs", family: "am", host: host.into() };
    let mut all = Vec::new();
    for (name, mode) in
        [("write ring", RdmaMode::WriteRing), ("send/receive", RdmaMode::SendReceive)]
    {
        let link = Link { mode, ..Link::new(name, &format!("rdma://{host}:0")) };
        all.extend([
            link.round_trip(Path::Plain, 64)
                .against_perftest("ib_send_lat", host)
                .against(UCX, Kind::External(ucx.clone())),
            link.stream(Path::Plain, 64)
                .with_path(Path::Batched)
                .against_perftest("ib_send_bw", host),
            link.stream(Path::Untouched, MIB).against_perftest("ib_read_bw", host),
        ]);
    }
    all.extend(one_sided::over_rdma(host));
    all
}
