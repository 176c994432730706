//! Checks what `rdma://` needs, from the libraries up to the route.
//!
//! The library's survey finds the problems. This decides which of them rules the address out: a
//! broken device that the route does not use is only a warning.

use std::net::{Ipv6Addr, SocketAddr};
use std::path::Path;

use ringway::Address;
use ringway::fabric::{
    self, Device, LinkLayer, Port, PortState, Problem, ProblemKind, RoceVersion, Route, Survey,
};

use super::report::{DoctorReport, Severity};
use super::{limits, sockets};
use crate::text::ranges;

/// What RoCE v2 adds to a packet's payload, with room for a VLAN tag and IPv6, rounded up.
const ROCE_HEADERS: u32 = 104;
const INTEL_VENDOR: u32 = 0x8086;

pub(super) fn check(report: &mut DoctorReport, address: Option<&Address>) {
    let survey = fabric::survey();
    let targets = match address {
        Some(address) => sockets::resolve(report, address),
        None => vec![SocketAddr::from((Ipv6Addr::UNSPECIFIED, 0))],
    };
    // A host name works if any of its addresses does. If none does, the first one's problem is shown.
    let routes = targets.iter().map(|&target| survey.route(target));
    let route =
        routes.reduce(|first, next| if first.is_err() && next.is_ok() { next } else { first });
    let fatal = route.as_ref().and_then(|route| route.as_ref().err());

    report_working_layers(report, &survey);
    for problem in survey.problems().iter().filter(|&problem| Some(problem) != fatal) {
        add_problem(report, Severity::Warning, problem);
    }
    let mut used_route = None;
    match &route {
        Some(Ok(route)) if address.is_some() => used_route = Some(route),
        Some(Err(problem)) => add_problem(report, Severity::Failure, problem),
        _ => {}
    }
    for device in survey.devices() {
        if used_route.is_some_and(|route| route.device.name() != device.name()) {
            continue;
        }
        let is_wanted =
            |port: &&Port| used_route.is_none_or(|route| route.port.number() == port.number());
        for port in device.ports().iter().filter(is_wanted) {
            let is_supported = !device.is_iwarp() && port.link_layer() != LinkLayer::Unspecified;
            if port.state() == PortState::Active && is_supported {
                check_active_port(report, device, port);
            }
        }
        check_interrupts(report, device);
        check_ack_timeout(report, device);
    }
    if let Some(route) = used_route {
        check_route(report, route);
    }
    if !survey.devices().is_empty() {
        check_ibacm(report, Path::new("/run"));
        limits::check_locked_memory(report);
        limits::check_huge_pages(report);
    }
}

/// The name of the check that a problem of this kind is reported under.
fn check_name(kind: ProblemKind) -> &'static str {
    match kind {
        ProblemKind::NoLibrary => "libraries",
        ProblemKind::NoKernelSupport => "kernel",
        ProblemKind::NoProvider => "providers",
        ProblemKind::NodeMissing | ProblemKind::NodeForbidden => "device nodes",
        ProblemKind::PortDown => "port",
        ProblemKind::NoSubnetManager => "subnet manager",
        ProblemKind::NoRoute => "route",
        _ => "devices",
    }
}

fn add_problem(report: &mut DoctorReport, severity: Severity, problem: &Problem) {
    report.problem(severity, check_name(problem.kind()), problem.cause(), problem.remedy());
}

/// Adds an `ok` finding for each layer below the ports in which the survey found no problem.
fn report_working_layers(report: &mut DoctorReport, survey: &Survey) {
    let mut report_if_ok = |check, text: &str| {
        if survey.problems().iter().all(|problem| check_name(problem.kind()) != check) {
            report.ok(check, text);
        }
    };
    report_if_ok("libraries", "libibverbs and librdmacm load");
    if !survey.devices().is_empty() {
        let names: Vec<_> = survey.devices().iter().map(Device::name).collect();
        report_if_ok("providers", &format!("libibverbs drives {}", names.join(", ")));
        report_if_ok("device nodes", "this user may open them");
    }
}

fn check_active_port(report: &mut DoctorReport, device: &Device, port: &Port) {
    let name = format!("{} port {}", device.name(), port.number());
    let addresses: Vec<_> = port.addresses().map(|(_, ip)| ip.to_string()).collect();
    let addresses =
        if addresses.is_empty() { "no IP address".into() } else { addresses.join(", ") };
    report.ok("port", format_args!("{name} is active, with {addresses}"));

    let manager = match port.subnet_manager() {
        Some(manager) => {
            let master =
                manager.lid().map_or("has none".into(), |lid| format!("was set up by LID {lid}"));
            let here = if manager.is_sm() { "set" } else { "not set" };
            format!("{name} {master}; IsSM is {here} here")
        }
        None => format!("{name} is RoCE, which needs none"),
    };
    report.ok("subnet manager", manager);

    let mtu = port.mtu();
    let max_mtu = port.max_mtu();
    if mtu >= max_mtu {
        return report.ok("mtu", format_args!("{name} sends packets of {mtu} bytes, its largest"));
    }
    let fix = match port.gids().iter().find_map(|gid| gid.interface()) {
        Some(interface) => format!(
            "if the switches allow it, run `sudo ip link set {interface} mtu {}` on every host",
            max_mtu + ROCE_HEADERS
        ),
        None => "raise the MTU of the switch's port; `ibv_devinfo` shows the result".into(),
    };
    let text = format!("{name} sends packets of {mtu} bytes, and could send {max_mtu}");
    report.problem(Severity::Note, "mtu", text, fix);
}

fn check_route(report: &mut DoctorReport, route: &Route<'_>) {
    let Route { source, interface, device, port, gid, .. } = route;
    let device = device.name();
    let number = port.number();
    let text = format!(
        "from {source} on {interface}: {device} port {number}, GID {} ({})",
        gid.index(),
        gid.network()
    );
    if gid.network().roce_version() != Some(RoceVersion::V1) || !port.supports(RoceVersion::V2) {
        return report.ok("route", text);
    }
    let fix = format!(
        "unless the peers use version 1 too, run `echo 'RoCE v2' | sudo tee \
         /sys/kernel/config/rdma_cm/{device}/ports/{number}/default_roce_mode`"
    );
    report.problem(Severity::Warning, "route", text, fix);
}

fn check_ack_timeout(report: &mut DoctorReport, device: &Device) {
    if device.vendor_id() != INTEL_VENDOR || device.is_iwarp() {
        return;
    }
    let text = format!(
        "{} ignores the ack timeout that follows from Config::liveness, and gives up on a silent \
         link after a time of its own",
        device.name()
    );
    let fix = "to learn that time, cut the link while `ringway bench` runs over it";
    report.problem(Severity::Note, "ack timeout", text, fix);
}

/// librdmacm finds the daemon by one of two files in `run_folder`.
fn check_ibacm(report: &mut DoctorReport, run_folder: &Path) {
    if ["ibacm.sock", "ibacm.port"].iter().all(|file| !run_folder.join(file).exists()) {
        return;
    }
    let text = "each connect first asks the ibacm daemon for its route, and times out if the daemon \
        does not answer";
    let fix = "unless a large InfiniBand subnet needs its cache, run `sudo systemctl disable --now \
        ibacm.socket ibacm.service`";
    report.problem(Severity::Note, "ibacm", text, fix);
}

/// A completion vector whose interrupt the system shows.
struct VectorIrq<'a> {
    vector: u32,
    irq: u32,
    /// The cores that the interrupt may go to.
    cores: &'a [usize],
}

fn check_interrupts(report: &mut DoctorReport, device: &Device) {
    let vectors = device.completion_vectors();
    let irqs = vectors.iter().filter_map(|vector| {
        Some(VectorIrq { vector: vector.index(), irq: vector.interrupt()?, cores: vector.cores() })
    });
    let core_count = std::thread::available_parallelism().map_or(1, usize::from);
    report_interrupts(report, device.name(), vectors.len(), &irqs.collect::<Vec<_>>(), core_count);
}

/// Warns if several interrupts all go to one core, on a machine that has more.
fn report_interrupts(
    report: &mut DoctorReport,
    device: &str,
    vector_count: usize,
    irqs: &[VectorIrq<'_>],
    core_count: usize,
) {
    let text = format!("{device} has {vector_count} completion vectors");
    if irqs.is_empty() {
        return report
            .ok("interrupts", format_args!("{text}; the system shows no interrupt for them"));
    }
    let routes = irqs.iter().map(|VectorIrq { vector, irq, cores }| {
        format!("{vector} (IRQ {irq}) to {}", ranges(cores))
    });
    let routes = routes.collect::<Vec<_>>().join(", ");
    if let [first, .., last] = irqs
        && let [core] = first.cores
        && core_count > 1
        && irqs.iter().all(|other| other.cores == first.cores)
    {
        let text = format!("{text}, and all interrupt core {core}: {routes}");
        let fix = format!(
            "give each a core of its own, as in `echo CORE | sudo tee /proc/irq/{}/smp_affinity_list`",
            last.irq
        );
        return report.problem(Severity::Warning, "interrupts", text, fix);
    }
    report.ok("interrupts", format_args!("{text}, which go to these cores: {routes}"));
}

#[cfg(test)]
mod tests {
    use ringway_card_model::{Fabric, Profile};

    use super::*;

    #[test]
    fn infiniband_is_told_to_start_a_subnet_manager_and_then_to_set_up_ipoib() {
        let model = Fabric::with_cards([Profile::connectx_infiniband()], 6);
        let failure = |state| {
            model.card(0).change_port(1, |port| port.state = state);
            let mut report = DoctorReport::default();
            check(&mut report, Some(&"rdma://0.0.0.0:7471".parse().unwrap()));
            let findings = report.to_json()["findings"].as_array().unwrap().clone();
            findings.iter().find(|finding| finding["level"] == "fail").unwrap()["fix"].to_string()
        };
        assert!(failure(ringway_verbs_sys::IBV_PORT_INIT).contains("opensm"));
        assert!(failure(ringway_verbs_sys::IBV_PORT_ACTIVE).contains("modprobe ib_ipoib"));
    }

    /// The findings for a wildcard address, on a host with one such card.
    fn findings_on(profile: Profile) -> String {
        let _model = Fabric::with_cards([profile], 6);
        let mut report = DoctorReport::default();
        check(&mut report, Some(&"rdma://0.0.0.0:7471".parse().unwrap()));
        report.to_json()["findings"].to_string()
    }

    #[test]
    fn efa_is_told_to_use_tcp_and_is_not_taken_for_infiniband() {
        let findings = findings_on(Profile::efa());
        assert!(findings.contains("use tcp://, as on AWS EFA"), "{findings}");
        assert!(!findings.contains("ipoib") && !findings.contains("subnet manager"), "{findings}");
    }

    #[test]
    fn only_a_card_that_ignores_the_ack_timeout_gets_a_note_on_it() {
        assert!(findings_on(Profile::e810()).contains("ignores the ack timeout"));
        assert!(!findings_on(Profile::connectx_roce()).contains("ack timeout"));
    }

    #[test]
    fn ibacm_gets_a_note_if_its_socket_exists() {
        let folder = std::env::temp_dir().join(format!("ringway-run-{}", std::process::id()));
        let findings = || {
            let mut report = DoctorReport::default();
            check_ibacm(&mut report, &folder);
            report.to_json()["findings"].to_string()
        };
        std::fs::create_dir(&folder).unwrap();
        let without = findings();
        std::fs::write(folder.join("ibacm.sock"), "").unwrap();
        let with = findings();
        std::fs::remove_dir_all(&folder).unwrap();
        assert_eq!(without, "[]");
        assert!(with.contains("ibacm.service"), "{with}");
    }

    #[test]
    fn interrupts_that_pile_up_on_one_core_get_a_warning() {
        let finding = |second: &[usize], cores| {
            let mut report = DoctorReport::default();
            let irqs = [
                VectorIrq { vector: 0, irq: 70, cores: &[3] },
                VectorIrq { vector: 1, irq: 71, cores: second },
            ];
            report_interrupts(&mut report, "card", 2, &irqs, cores);
            report.to_json()["findings"][0].clone()
        };
        assert!(
            finding(&[3], 8)["fix"].as_str().unwrap().contains("/proc/irq/71/smp_affinity_list")
        );
        assert_eq!(finding(&[3], 1)["level"], "ok");
        let spread = finding(&[4, 5], 8);
        assert_eq!(spread["level"], "ok");
        assert!(spread["text"].as_str().unwrap().ends_with("0 (IRQ 70) to 3, 1 (IRQ 71) to 4-5"));
    }
}
