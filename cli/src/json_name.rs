//! The names of the library's enum values in JSON output. Programs match on them, so they never change,
//! even if the text for people does.

use ringway::fabric::{EventKind, LinkLayer, Network, PortState, RoceVersion};

macro_rules! json_names {
    ($($name:ident: $type:ident { $($variant:ident => $text:literal,)* })*) => {$(
        pub(crate) fn $name(value: $type) -> &'static str {
            match value {
                $($type::$variant => $text,)*
                _ => "unknown",
            }
        }
    )*};
}

json_names! {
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
        Unspecified => "unspecified",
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
