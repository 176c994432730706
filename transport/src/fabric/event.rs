//! One change of a port or a device. `events.rs` has the stream that reports them.

use std::fmt;

/// What happened to a port or a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum EventKind {
    /// The port became active.
    PortUp,
    /// The port is no longer active.
    PortDown,
    /// The port's GID table changed; on RoCE, an IP address was added or removed.
    GidChanged,
    /// The subnet manager gave the port another LID.
    LidChanged,
    /// The port's partition table changed.
    PartitionChanged,
    /// Another subnet manager took over, or the same one restarted.
    SubnetManagerChanged,
    /// The device appeared.
    DeviceAdded,
    /// The device reported a fatal error. On hot removal, `DeviceRemoved` follows.
    DeviceFailed,
    /// The device is gone.
    DeviceRemoved,
}

/// One change. An event only names what changed: [`devices`](super::devices) has the new state.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Event {
    kind: EventKind,
    device: String,
    port: Option<u8>,
}

impl Event {
    pub(super) fn new(kind: EventKind, device: String, port: Option<u8>) -> Self {
        Self { kind, device, port }
    }

    /// What happened.
    pub fn kind(&self) -> EventKind {
        self.kind
    }

    /// The device's name.
    pub fn device(&self) -> &str {
        &self.device
    }

    /// The port's number. `None` for an event of the whole device.
    pub fn port(&self) -> Option<u8> {
        self.port
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.device)?;
        if let Some(port) = self.port {
            write!(f, " port {port}")?;
        }
        f.write_str(match self.kind {
            EventKind::PortUp => " is up",
            EventKind::PortDown => " is down",
            EventKind::GidChanged => " has other GIDs",
            EventKind::LidChanged => " has another LID",
            EventKind::PartitionChanged => " has other partitions",
            EventKind::SubnetManagerChanged => " has a new subnet manager",
            EventKind::DeviceAdded => " was added",
            EventKind::DeviceFailed => " has failed",
            EventKind::DeviceRemoved => " was removed",
        })
    }
}
