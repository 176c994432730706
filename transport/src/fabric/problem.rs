//! Descriptions of what keeps RDMA from working. Every problem has a remedy with a command in it.

use std::fmt;

use super::device::Device;
use super::port::{LinkLayer, Port, PortState};
use crate::error::{Error, ErrorKind};

/// The cause of a [`Problem`], for a program to act on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ProblemKind {
    /// libibverbs or librdmacm cannot be loaded.
    NoLibrary,
    /// A kernel module is not loaded.
    NoKernelSupport,
    /// The kernel has no RDMA device.
    NoDevice,
    /// libibverbs has no provider for a device.
    NoProvider,
    /// A file in `/dev/infiniband` is missing, as in a container that was not given it.
    NodeMissing,
    /// This user may not open a file in `/dev/infiniband`.
    NodeForbidden,
    /// A device cannot be opened or queried for another reason, or is neither InfiniBand nor RoCE.
    DeviceUnusable,
    /// A port has no link.
    PortDown,
    /// No subnet manager has configured an InfiniBand port.
    NoSubnetManager,
    /// No RDMA port has the address, or a route to it.
    NoRoute,
}

/// Something that keeps RDMA from working, with its remedy.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Problem {
    kind: ProblemKind,
    device: Option<String>,
    cause: String,
    remedy: String,
}

impl Problem {
    pub(super) fn new(kind: ProblemKind, cause: impl ToString, remedy: impl ToString) -> Self {
        Self { kind, device: None, cause: cause.to_string(), remedy: remedy.to_string() }
    }

    pub(super) fn with_device(self, device: &str) -> Self {
        Self { device: Some(device.to_owned()), ..self }
    }

    /// Why the port cannot carry data, or `None` if it can.
    pub(super) fn of_port(device: &Device, port: &Port) -> Option<Self> {
        let name = device.name();
        let number = port.number();
        let problem = match (port.state(), port.link_layer()) {
            _ if device.is_iwarp() => Self::new(
                ProblemKind::DeviceUnusable,
                format_args!("{name} speaks iWARP, which rdma:// does not support"),
                "use tcp://, or switch the card to RoCE if it can; `devlink dev param show` tells",
            ),
            (_, LinkLayer::Unspecified) => Self::new(
                ProblemKind::DeviceUnusable,
                format_args!("{name} is neither InfiniBand nor RoCE, so rdma:// cannot use it"),
                format_args!(
                    "use tcp://, as on AWS EFA; `ibv_devinfo -d {name}` shows the transport"
                ),
            ),
            (PortState::Active, _) => return None,
            (PortState::Initializing | PortState::Armed, LinkLayer::InfiniBand) => Self::new(
                ProblemKind::NoSubnetManager,
                format_args!(
                    "{name} port {number} has a link, but no subnet manager has set it up"
                ),
                "turn on the switch's subnet manager, or run `sudo systemctl start opensm` on one host",
            ),
            _ => Self::new(
                ProblemKind::PortDown,
                format_args!("{name} port {number} is down"),
                port_down_remedy(name, port),
            ),
        };
        Some(problem.with_device(name))
    }

    /// The cause, for a program to act on.
    pub fn kind(&self) -> ProblemKind {
        self.kind
    }

    /// The device concerned. `None` if the problem is not specific to one device.
    pub fn device(&self) -> Option<&str> {
        self.device.as_deref()
    }

    /// What is wrong.
    pub fn cause(&self) -> &str {
        &self.cause
    }

    /// What to do about the problem. Commands are enclosed in backticks.
    pub fn remedy(&self) -> &str {
        &self.remedy
    }
}

fn port_down_remedy(device: &str, port: &Port) -> String {
    let number = port.number();
    let interface = port.gids().iter().find_map(|gid| gid.interface());
    match (port.link_layer(), interface) {
        (LinkLayer::InfiniBand, _) => format!(
            "check the cable and the switch's port; `ibstat {device} {number}` shows the physical state"
        ),
        (_, Some(interface)) => {
            format!("run `sudo ip link set {interface} up`, and check the cable")
        }
        (_, None) => format!(
            "bring up the interface that `rdma link show {device}/{number}` names, and check the cable"
        ),
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.cause, self.remedy)
    }
}

impl std::error::Error for Problem {}

impl From<Problem> for Error {
    fn from(problem: Problem) -> Self {
        match problem.kind {
            ProblemKind::NodeForbidden => Self::new(ErrorKind::PermissionDenied, problem),
            _ => Self::new(ErrorKind::Unavailable, problem),
        }
    }
}
