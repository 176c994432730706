//! The ways from one host to the other. The addresses and devices are those of `scripts/two-hosts`.

use ringway::{Backend, Config, Info, RdmaMode};

/// One of the two hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    A = 1,
    B = 2,
}

impl Side {
    pub(crate) fn other(self) -> Self {
        if self == Self::A { Self::B } else { Self::A }
    }
}

/// A link between the hosts, with an RDMA device at each end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cable {
    /// It also carries the control channel, so it is never cut.
    First = 0,
    Second = 1,
}

impl Cable {
    pub(crate) fn ip(self, side: Side) -> String {
        format!("{}.{}", ["192.0.2", "198.51.100"][self as usize], side as u8)
    }

    /// Every transport on this cable.
    pub(crate) fn routes(self) -> [Route; 3] {
        [Some(RdmaMode::WriteRing), Some(RdmaMode::SendReceive), None]
            .map(|mode| Route { cable: self, mode })
    }
}

/// A transport on a cable.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Route {
    pub(crate) cable: Cable,
    /// `None` is TCP.
    pub(crate) mode: Option<RdmaMode>,
}

impl Route {
    /// Every transport on both cables.
    pub(crate) fn all() -> Vec<Self> {
        [Cable::First.routes(), Cable::Second.routes()].concat()
    }

    pub(crate) fn backend(self) -> Backend {
        if self.mode.is_some() { Backend::Rdma } else { Backend::Tcp }
    }

    pub(crate) fn address(self, side: Side, port: u16) -> String {
        format!("{}://{}:{port}", self.backend(), self.cable.ip(side))
    }

    /// A client's settings: the defaults, with the RDMA mode. A server takes its client's mode.
    pub(crate) fn config(self) -> Config {
        Config::default().rdma_mode(self.mode.unwrap_or_default())
    }

    /// Checks that the connection of which `side` has this `info` takes this route.
    #[track_caller]
    pub(crate) fn assert_taken(self, side: Side, info: &Info) {
        assert_eq!(info.backend, self.backend());
        assert_eq!(info.peer_addr.host(), Some(&*self.cable.ip(side.other())));
        assert_eq!(
            info.rdma.as_ref().map(|rdma| (rdma.device.clone(), rdma.mode)),
            self.mode.map(|mode| (format!("rxe{}", self.cable as u8), mode))
        );
    }
}
