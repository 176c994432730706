//! Who meets whom on which work, and the target against each.

use ringway::{RdmaMode, Wait};
use ringway_benches::size_name;

use crate::channels::{Kind, Path, Ringway};
use crate::outside::Program;
use crate::work::Work;

pub(crate) struct Entry {
    /// Of several entries with one name, the best counts in each round.
    pub(crate) name: &'static str,
    pub(crate) kind: Kind,
    pub(crate) len: usize,
    /// For round trips the most that Ringway's time may be, for streams the least that its rate may
    /// be, as a multiple of this entry's.
    pub(crate) target: Option<f64>,
}

pub(crate) struct Match {
    pub(crate) title: String,
    pub(crate) work: Work,
    /// Ringway comes first.
    pub(crate) entries: Vec<Entry>,
    pub(crate) one_core: bool,
    /// On an emulated machine the cores' distance means nothing, and rounds must be longer.
    pub(crate) emulated: bool,
}

impl Match {
    fn new(title: impl Into<String>, work: Work, len: usize, ringway: Ringway) -> Self {
        let first = Entry { name: "Ringway", kind: Kind::Ringway(ringway), len, target: None };
        Self { title: title.into(), work, entries: vec![first], one_core: false, emulated: false }
    }

    fn against(mut self, name: &'static str, kind: Kind, target: impl Into<Option<f64>>) -> Self {
        self.entries.push(Entry { name, kind, len: self.entries[0].len, target: target.into() });
        self
    }

    /// UCX by tag matching and by active messages.
    fn against_ucx(self, transports: &'static str, target: impl Into<Option<f64>> + Copy) -> Self {
        ["tag", "ucp_am"].into_iter().fold(self, |contest, family| {
            let program = Program::Ucx { transports, family, host: "127.0.0.1".into() };
            contest.against("UCX", Kind::Outside(program), target)
        })
    }
}

fn ringway(address: &str, path: Path) -> Ringway {
    Ringway { address: address.into(), path, wait: Wait::default(), mode: RdmaMode::default() }
}

/// Streams at these sizes meet every peer. They lie on both sides of the step from ring to pool.
const BIG: [usize; 5] = [4 << 10, 32 << 10, 64 << 10, 1 << 20, 16 << 20];
/// These meet the floor alone, to show that no size has a cliff.
const BETWEEN: [usize; 7] = [8, 256, 1 << 10, 16 << 10, 33 << 10, 256 << 10, 64 << 20];

pub(crate) fn on_one_host() -> Vec<Match> {
    use Work::{RoundTrip, Stream};
    let (shm, tcp) = (|path| ringway("shm://", path), |path| ringway("tcp://127.0.0.1:0", path));
    let sleeping = Ringway { wait: Wait::Sleep, ..shm(Path::Single) };
    let mut handover =
        Match::new("shm, untouched 64 MiB round trip", RoundTrip, 64 << 20, shm(Path::Untouched));
    handover.entries.push(Entry {
        name: "Ringway, 64 B",
        kind: Kind::Ringway(shm(Path::Single)),
        len: 64,
        target: Some(3.0),
    });
    let mut all = vec![
        Match::new("shm, 64 B round trip", RoundTrip, 64, shm(Path::Single))
            .against("floor", Kind::Floor, 1.25)
            .against("iceoryx2", Kind::Iceoryx2, 0.33)
            .against_ucx("sm,self", 0.75)
            .against("rtrb", Kind::Rtrb, None)
            .against("Unix socket", Kind::Unix, None)
            .against("TCP socket", Kind::Tcp, None),
        Match::new("shm, 64 B stream, one send each", Stream, 64, shm(Path::Single))
            .against("floor", Kind::Floor, None)
            .against("iceoryx2", Kind::Iceoryx2, 10.0)
            .against_ucx("sm,self", 2.0),
        Match::new("shm, 64 B stream, batch and drain", Stream, 64, shm(Path::Batch)).against(
            "rtrb",
            Kind::Rtrb,
            1.0,
        ),
        Match::new("shm, 64 B, both ends sleeping", RoundTrip, 64, sleeping).against(
            "Unix socket",
            Kind::Unix,
            1.0,
        ),
        Match {
            one_core: true,
            ..Match::new("shm, 64 B, both on one core", RoundTrip, 64, shm(Path::Single))
        }
        .against("Unix socket", Kind::Unix, 1.0),
        handover,
    ];
    let mut sizes = [&BIG[..], &BETWEEN[..]].concat();
    sizes.sort_unstable();
    all.extend(sizes.into_iter().map(|len| {
        let contest =
            Match::new(format!("shm, {} stream", size_name(len)), Stream, len, shm(Path::Single));
        if !BIG.contains(&len) {
            return contest.against("floor", Kind::Floor, None);
        }
        contest
            .against("floor", Kind::Floor, 0.9)
            .against("iceoryx2", Kind::Iceoryx2, 1.0)
            .against_ucx("sm,self", 1.5)
    }));
    // The work that ucx_perftest does: it neither writes nor reads a payload.
    all.extend([4 << 10, 64 << 10, 1 << 20].map(|len| {
        let title = format!("shm, untouched {} stream", size_name(len));
        Match::new(title, Stream, len, shm(Path::Untouched)).against_ucx("sm,self", None)
    }));
    all.extend([
        Match::new("TCP, 64 B round trip", RoundTrip, 64, tcp(Path::Single))
            .against("TCP socket", Kind::Tcp, 1.1)
            .against_ucx("tcp", 1.0),
        Match::new("TCP, 64 B stream, batch and drain", Stream, 64, tcp(Path::Batch)).against(
            "TCP socket",
            Kind::Tcp,
            10.0,
        ),
        Match::new("TCP, 1 MiB stream", Stream, 1 << 20, tcp(Path::Single)).against(
            "TCP socket",
            Kind::Tcp,
            None,
        ),
        Match::new("TCP, untouched 1 MiB stream", Stream, 1 << 20, tcp(Path::Untouched))
            .against_ucx("tcp", 1.0),
    ]);
    all
}

pub(crate) fn over_rdma(host: &str) -> Vec<Match> {
    // Spinning and sleeping: on a software device, a spinner takes a core from the driver.
    let perftest = |contest, name, target| {
        [false, true].into_iter().fold(contest, |contest: Match, sleeps| {
            contest.against(
                name,
                Kind::Outside(Program::Perftest { name, sleeps, host: host.into() }),
                target,
            )
        })
    };
    let ucx =
        Kind::Outside(Program::Ucx { transports: "rc_verbs", family: "am", host: host.into() });
    let modes = [("write ring", RdmaMode::WriteRing), ("send/receive", RdmaMode::SendReceive)];
    let in_mode = |(name, mode)| {
        let new = |title: &str, work, len, path| {
            let ringway = Ringway { mode, ..ringway(&format!("rdma://{host}:0"), path) };
            Match { emulated: true, ..Match::new(format!("{name}, {title}"), work, len, ringway) }
        };
        [
            perftest(
                new("64 B round trip", Work::RoundTrip, 64, Path::Single),
                "ib_send_lat",
                1.15,
            )
            .against("UCX", ucx.clone(), None),
            perftest(
                new("64 B stream, batched", Work::Stream, 64, Path::Batch),
                "ib_send_bw",
                10.0,
            ),
            perftest(
                new("untouched 1 MiB stream", Work::Stream, 1 << 20, Path::Untouched),
                "ib_read_bw",
                0.85,
            ),
        ]
    };
    modes.into_iter().flat_map(in_mode).collect()
}
