//! `ringway devices`: the fabric as tables, or as JSON.

use std::io::{self, Write};

use ringway::fabric::{self, Device, Events, LinkLayer, Port, ProblemKind};
use serde_json::{Value, json};

use crate::exit::{Failure, Result, Status};
use crate::json_name;
use crate::text::{self, escape, table};

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Show only this device
    device: Option<String>,

    /// Also show limits, capability flags and interrupts
    #[arg(short, long)]
    long: bool,

    /// Instead of the list, print each change of a port or a device, until Ctrl-C
    #[arg(short, long, conflicts_with = "long")]
    watch: bool,

    /// Print JSON; with --watch, one line for each change
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: &Args) -> Result {
    let is_wanted = |name: &str| args.device.as_deref().is_none_or(|only| only == name);
    if args.watch {
        return watch(args, is_wanted);
    }
    let survey = fabric::survey();
    let devices: Vec<_> =
        survey.devices().iter().filter(|device| is_wanted(device.name())).collect();
    // The tables already show the state of ports. The other problems explain why a device is missing
    // from them, or is of no use.
    let problems = survey.problems().iter().filter(|problem| {
        !matches!(problem.kind(), ProblemKind::PortDown | ProblemKind::NoSubnetManager)
            && problem.device().is_none_or(is_wanted)
    });
    for problem in problems {
        writeln!(io::stderr(), "ringway: {}", escape(problem.to_string()))?;
    }
    if let (Some(name), []) = (&args.device, &*devices) {
        let known: Vec<_> = survey.devices().iter().map(Device::name).collect();
        let text = format!("no usable RDMA device is named {name:?}; there are {known:?}");
        return Err(Failure::new(Status::Unavailable, text));
    }
    if args.json {
        text::print_json(
            &json!({ "devices": Value::from_iter(devices.into_iter().map(device_json)) }),
        )?;
    } else if !devices.is_empty() {
        let mut out = io::stdout().lock();
        print_tables(&mut out, &devices)?;
        if args.long {
            print_details(&mut out, &devices)?;
        }
    }
    Ok(())
}

fn watch(args: &Args, is_wanted: impl Fn(&str) -> bool) -> Result {
    let events = Events::new()?;
    writeln!(io::stderr(), "watching the RDMA devices; Ctrl-C ends")?;
    loop {
        let event = events.recv()?;
        if !is_wanted(event.device()) {
            continue;
        }
        if args.json {
            let name = json_name::event(event.kind());
            let line = json!({ "event": name, "device": event.device(), "port": event.port() });
            writeln!(io::stdout(), "{line}")?;
        } else {
            writeln!(io::stdout(), "{}", escape(event.to_string()))?;
        }
    }
}

fn print_tables(out: &mut impl Write, devices: &[&Device]) -> io::Result<()> {
    let ports = || devices.iter().flat_map(|&d| d.ports().iter().map(move |port| (d, port)));
    let header = [
        "DEVICE",
        "PORT",
        "STATE",
        "LINK",
        "NETWORKS",
        "MTU",
        "RATE",
        "NUMA",
        "VECTORS",
        "LID",
        "SUBNET MANAGER",
    ];
    table(out, header, ports().map(|(device, port)| port_row(device, port)))?;

    writeln!(out)?;
    let rows = ports().flat_map(|(device, port)| address_rows(device, port));
    table(out, ["DEVICE", "PORT", "GID", "ADDRESS", "NETWORK", "INTERFACE"], rows)
}

fn print_details(out: &mut impl Write, devices: &[&Device]) -> io::Result<()> {
    for device in devices {
        writeln!(out)?;
        table(out, [&escape(device.name()), ""], details(device))?;
    }
    Ok(())
}

fn port_row(device: &Device, port: &Port) -> [String; 11] {
    let manager = port.subnet_manager().map(|manager| {
        let state = match manager.lid() {
            Some(lid) if manager.is_reachable() => format!("LID {lid}"),
            _ => "unreachable".into(),
        };
        if manager.is_sm() { state + ", IsSM set here" } else { state }
    });
    let versions: Vec<_> = port.roce_versions().map(|version| version.to_string()).collect();
    let is_ethernet = port.link_layer() == LinkLayer::Ethernet;
    let networks = match (device.is_iwarp(), &manager) {
        (true, _) => "iWARP".into(),
        (_, Some(_)) => "InfiniBand".into(),
        _ => or_dash((!versions.is_empty()).then(|| versions.join(", "))),
    };
    [
        device.name().into(),
        port.number().to_string(),
        port.state().to_string(),
        port.link_layer().to_string(),
        networks,
        port.mtu().to_string(),
        or_dash(port.rate().map(|rate| format!("{} Gb/s", rate as f64 / 1e9))),
        or_dash(device.numa_node()),
        device.completion_vectors().len().to_string(),
        or_dash(port.lid()),
        or_dash(manager.or_else(|| is_ethernet.then(|| "none on Ethernet".into()))),
    ]
}

/// A row for each GID, and then one for each IP address that is not a GID, as on IPoIB.
fn address_rows(device: &Device, port: &Port) -> Vec<[String; 6]> {
    let row = |index, address, network, interface| {
        let name = device.name().into();
        let number = port.number().to_string();
        [name, number, or_dash(index), format!("{address}"), network, or_dash(interface)]
    };
    let gids = port.gids().iter();
    let gids = gids.map(|gid| {
        row(Some(gid.index()), gid.address(), gid.network().to_string(), gid.interface())
    });
    let ipoib =
        port.addresses().filter(|(_, ip)| port.gids().iter().all(|gid| gid.address() != *ip));
    gids.chain(ipoib.map(|(interface, ip)| row(None, ip, "IPoIB".into(), Some(interface))))
        .collect()
}

fn details(device: &Device) -> Vec<[String; 2]> {
    let mut rows = vec![
        ["GUID".into(), guid(device)],
        ["vendor, part".into(), format!("{:#x}, {}", device.vendor_id(), device.part_id())],
        ["firmware".into(), device.firmware().into()],
    ];
    rows.extend(
        limits(device)
            .map(|(name, most)| [format!("max {}", name.replace('_', " ")), most.to_string()]),
    );
    for port in device.ports() {
        let number = port.number();
        let flags = port.capabilities();
        let names = flags.names().collect::<Vec<_>>().join(" ");
        rows.push([
            format!("port {number} capabilities"),
            format!("{:#010x} {names}", flags.bits()),
        ]);
        rows.push([format!("port {number} max MTU"), port.max_mtu().to_string()]);
        rows.push([format!("port {number} max transfer"), text::bytes(port.max_transfer().into())]);
    }
    for vector in device.completion_vectors() {
        let route = vector
            .interrupt()
            .map(|irq| format!("IRQ {irq}, cores {}", text::ranges(vector.cores())));
        rows.push([
            format!("vector {}", vector.index()),
            route.unwrap_or("no interrupt shown".into()),
        ]);
    }
    rows.into_iter().map(|[name, value]| [format!("  {name}"), value]).collect()
}

fn limits(device: &Device) -> [(&'static str, u64); 10] {
    let limits = device.limits();
    [
        ("queue_pairs", limits.queue_pairs.into()),
        ("queue_depth", limits.queue_depth.into()),
        ("scatter_gather", limits.scatter_gather.into()),
        ("completion_queues", limits.completion_queues.into()),
        ("completion_depth", limits.completion_depth.into()),
        ("memory_regions", limits.memory_regions.into()),
        ("region_size", limits.region_size),
        ("protection_domains", limits.protection_domains.into()),
        ("outgoing_reads", limits.outgoing_reads.into()),
        ("incoming_reads", limits.incoming_reads.into()),
    ]
}

/// In four groups, as the kernel and `ibv_devinfo` print it.
fn guid(device: &Device) -> String {
    [48, 32, 16, 0].map(|shift| format!("{:04x}", (device.guid() >> shift) as u16)).join(":")
}

fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or("-".into(), |value| value.to_string())
}

fn device_json(device: &Device) -> Value {
    let vectors = device.completion_vectors().iter().map(|vector| {
        json!({ "index": vector.index(), "interrupt": vector.interrupt(), "cores": vector.cores() })
    });
    json!({
        "name": device.name(),
        "guid": guid(device),
        "vendor_id": device.vendor_id(),
        "part_id": device.part_id(),
        "firmware": device.firmware(),
        "iwarp": device.is_iwarp(),
        "numa_node": device.numa_node(),
        "limits": Value::from_iter(limits(device)),
        "completion_vectors": Value::from_iter(vectors),
        "ports": Value::from_iter(device.ports().iter().map(port_json)),
    })
}

fn port_json(port: &Port) -> Value {
    let gids = port.gids().iter().map(|gid| {
        json!({
            "index": gid.index(),
            "address": gid.to_string(),
            "network": json_name::network(gid.network()),
            "interface": gid.interface(),
        })
    });
    let addresses = port.addresses().map(|(name, ip)| json!({ "address": ip, "interface": name }));
    let manager = port.subnet_manager().map(|manager| {
        json!({ "reachable": manager.is_reachable(), "lid": manager.lid(), "is_sm": manager.is_sm() })
    });
    json!({
        "number": port.number(),
        "state": json_name::port_state(port.state()),
        "link_layer": json_name::link_layer(port.link_layer()),
        "mtu": port.mtu(),
        "max_mtu": port.max_mtu(),
        "bits_per_second": port.rate(),
        "max_transfer": port.max_transfer(),
        "capability_mask": port.capabilities().bits(),
        "capabilities": Value::from_iter(port.capabilities().names()),
        "lid": port.lid(),
        "subnet_manager": manager,
        "roce_versions": Value::from_iter(port.roce_versions().map(json_name::roce_version)),
        "default_roce_version": port.default_roce_version().map(json_name::roce_version),
        "gids": Value::from_iter(gids),
        "addresses": Value::from_iter(addresses),
    })
}

#[cfg(test)]
mod tests {
    use ringway_card_model::{Fabric, Profile};
    use ringway_verbs_sys::{IBV_PORT_INIT, IBV_PORT_SM};

    use super::*;

    #[test]
    fn an_infiniband_port_shows_its_lid_and_its_subnet_manager() {
        let model = Fabric::with_cards([Profile::connectx_infiniband()], 6);
        let row = || {
            let device = &fabric::devices().unwrap()[0];
            let [_, _, state, _, networks, .., lid, manager] = port_row(device, &device.ports()[0]);
            [state, networks, lid, manager]
        };
        assert_eq!(row(), ["active", "InfiniBand", "2", "LID 1"]);
        model.card(0).change_port(1, |port| {
            port.state = IBV_PORT_INIT;
            port.capabilities = IBV_PORT_SM;
        });
        assert_eq!(row(), ["initializing", "InfiniBand", "2", "unreachable, IsSM set here"]);
    }
}
