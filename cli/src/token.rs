//! The words that stand for the library's values in JSON. Programs match on them, so they never change,
//! whatever becomes of the text for people.

use ringway::fabric::{EventKind, LinkLayer, Network, PortState, RoceVersion};

macro_rules! tokens {
    ($($name:ident: $type:ident { $($variant:ident => $token:literal,)* })*) => {$(
        pub(crate) fn $name(value: $type) -> &'static str {
            match value {
                $($type::$variant => $token,)*
                _ => "unknown",
            }
        }
    )*};
}

tokens! {
    event: EventKind {
        PortUp => "port-up",
        PortDown => "port-down",
        GidChanged => "gid-changed",
        LidChanged => "lid-changed",
        PartitionChanged => "partition-changed",
        SubnetManagerChanged => "subnet-manager-changed",
        DeviceAdded => "device-added",
        DeviceFailed => "device-failed",
        DeviceRemoved => "device-removed",
    }
    link_layer: LinkLayer {
        Ethernet => "ethernet",
        InfiniBand => "infiniband",
    }
    network: Network {
        InfiniBand => "infiniband",
        RoceV1 => "roce-v1",
        RoceV2Ipv4 => "roce-v2-ipv4",
        RoceV2Ipv6 => "roce-v2-ipv6",
    }
    port_state: PortState {
        Down => "down",
        Initializing => "initializing",
        Armed => "armed",
        Active => "active",
    }
    roce_version: RoceVersion {
        V1 => "v1",
        V2 => "v2",
    }
}
