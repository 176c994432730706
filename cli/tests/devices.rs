//! Compares the output of `ringway devices` with two independent sources: `ibv_devinfo` and sysfs.

mod common;

use std::fs;
use std::net::Ipv6Addr;

use common::*;
use serde_json::{Value, json};

fn devices() -> Vec<Value> {
    let listed = json(&ringway(&["devices", "--json"]).output().unwrap());
    let devices = listed["devices"].as_array().unwrap().clone();
    assert!(!devices.is_empty(), "there is no RDMA device");
    devices
}

fn name(device: &Value) -> &str {
    device["name"].as_str().unwrap()
}

fn number(text: &str) -> u64 {
    text.strip_prefix("0x")
        .map_or_else(|| text.parse(), |hex| u64::from_str_radix(hex, 16))
        .unwrap()
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn limits_and_ports_agree_with_ibv_devinfo() {
    for device in devices() {
        for port in device["ports"].as_array().unwrap() {
            let info = shell(&format!("ibv_devinfo -v -d {} -i {}", name(&device), port["number"]));
            let field = |key: &str| {
                let value =
                    info.lines().find_map(|line| line.trim().strip_prefix(key)?.strip_prefix(':'));
                value
                    .unwrap_or_else(|| panic!("no {key} in {info}"))
                    .split_whitespace()
                    .next()
                    .unwrap()
            };
            let limits = &device["limits"];
            for (ours, theirs) in [
                (&device["vendor_id"], "vendor_id"),
                (&device["part_id"], "vendor_part_id"),
                (&limits["queue_pairs"], "max_qp"),
                (&limits["queue_depth"], "max_qp_wr"),
                (&limits["scatter_gather"], "max_sge"),
                (&limits["completion_queues"], "max_cq"),
                (&limits["completion_depth"], "max_cqe"),
                (&limits["memory_regions"], "max_mr"),
                (&limits["region_size"], "max_mr_size"),
                (&limits["protection_domains"], "max_pd"),
                (&limits["outgoing_reads"], "max_qp_init_rd_atom"),
                (&limits["incoming_reads"], "max_qp_rd_atom"),
                (
                    &device["completion_vectors"].as_array().unwrap().len().into(),
                    "num_comp_vectors",
                ),
                (&port["mtu"], "active_mtu"),
                (&port["max_mtu"], "max_mtu"),
                (&port["max_transfer"], "max_msg_sz"),
                (&port["capability_mask"], "port_cap_flags"),
            ] {
                assert_eq!(*ours, number(field(theirs)), "{theirs}");
            }
            assert_eq!(device["guid"], field("node_guid"));
            assert_eq!(port["link_layer"], field("link_layer").to_lowercase());
            assert_eq!(port["state"] == "active", field("state") == "PORT_ACTIVE");
        }
    }
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn names_rates_and_gids_agree_with_sysfs() {
    let devices = devices();
    let names: Vec<_> = devices.iter().map(name).collect();
    assert_eq!(names, shell("LC_ALL=C ls /sys/class/infiniband").lines().collect::<Vec<_>>());
    for device in &devices {
        let read = |file: String| {
            let text = fs::read_to_string(format!("/sys/class/infiniband/{}/{file}", name(device)));
            text.ok().map(|text| text.trim().to_owned())
        };
        let node = read("device/numa_node".into()).and_then(|node| node.parse::<u64>().ok());
        assert_eq!(device["numa_node"].as_u64(), node);
        for port in device["ports"].as_array().unwrap() {
            let read = |file: &str| read(format!("ports/{}/{file}", port["number"]));
            let gigabits = port["bits_per_second"].as_f64().unwrap_or(0.0) / 1e9;
            assert!(read("rate").unwrap().starts_with(&format!("{gigabits} ")), "{port}");
            let slots = (0..).map_while(|index| Some((index, read(&format!("gids/{index}"))?)));
            let expected = slots.filter_map(|(index, value)| {
                let value: Ipv6Addr = value.parse().unwrap();
                if value.to_bits() as u64 == 0 {
                    // An unused slot of the GID table.
                    return None;
                }
                let kind = read(&format!("gid_attrs/types/{index}"))?;
                let network = match (&*kind, value.to_ipv4_mapped()) {
                    _ if port["link_layer"] == "infiniband" => "infiniband",
                    ("RoCE v2", Some(_)) => "roce-v2-ipv4",
                    ("RoCE v2", None) => "roce-v2-ipv6",
                    _ => "roce-v1",
                };
                let address = value.to_canonical();
                let interface = read(&format!("gid_attrs/ndevs/{index}"));
                Some(json!({ "index": index, "address": address, "network": network, "interface": interface }))
            });
            assert_eq!(port["gids"], Value::from_iter(expected));
        }
    }
}

#[test]
#[ignore = "needs an RDMA device: run scripts/test"]
fn the_test_address_is_in_the_table_and_passes_the_doctor() {
    let ip: std::net::IpAddr = std::env::var("RINGWAY_TEST_RDMA").unwrap().parse().unwrap();
    let table = text(&ringway(&["devices", "--long"]).output().unwrap().stdout);
    assert!(table.contains(&format!(" {ip} ")) && !table.contains("::ffff:"), "{table}");

    let address = format!("rdma://{}", std::net::SocketAddr::new(ip, 7471));
    let output = ringway(&["doctor", &address]).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    assert!(text(&output.stdout).contains(&format!("from {ip} on")), "{output:?}");
}
