//! Lists the devices, and explains the ones that are missing.
//!
//! libibverbs silently leaves out a device that it cannot use. The kernel's own list in sysfs shows
//! which devices were left out. For each, the first missing piece is reported: the kernel module,
//! the device node, or the provider.

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use tracing::Level;

use super::device::Device;
use super::problem::{Problem, ProblemKind};
use super::system::{DEVICES, System};
use crate::error::{Error, Result};
use crate::sys::linux::log;
use crate::sys::verbs::device::{DeviceList, interface_addresses};

/// The sysfs directory that describes each `uverbsN` device node.
const VERBS_NODES: &str = "sys/class/infiniband_verbs";

const NO_DEVICE_REMEDY: &str = "load the card's driver; with no card, get Soft-RoCE with `sudo modprobe -a \
    rdma_rxe rdma_ucm && sudo rdma link add rxe0 type rxe netdev INTERFACE`, or use shm:// or \
    tcp://, which need no device";

/// The devices that this process can use, and everything that is wrong with the set-up.
#[derive(Clone, Debug, Default)]
pub struct Survey {
    pub(super) devices: Vec<Device>,
    pub(super) problems: Vec<Problem>,
    /// The interfaces of devices that show no GIDs, because they cannot be opened or speak iWARP.
    /// Each comes with its device's problem, which is the one to report for an address on that
    /// interface. The field's name shows in the public `Debug` output.
    pub(super) stranded: Vec<(String, Problem)>,
}

/// Checks the libraries, the kernel, the device nodes, the devices and their ports.
///
/// This blocks for some milliseconds for each port. It sends nothing, changes nothing and leaves
/// nothing open.
pub fn survey() -> Survey {
    let system = System::real();
    let addresses = interface_addresses();
    let mut devices = Vec::new();
    let mut failures = Vec::new();
    let load_problem = match DeviceList::new() {
        Ok(list) => {
            for listed in list.iter() {
                match listed.open().and_then(|open| Device::read(&system, &open, &addresses)) {
                    Ok(device) => devices.push(device),
                    Err(error) => failures.push((listed.name(), error)),
                }
            }
            None
        }
        Err(error) => Some(library_problem(&error)),
    };
    devices.sort_by(|a, b| a.name().cmp(b.name()));
    let survey = Survey::explain(&system, load_problem, devices, &failures);
    for problem in &survey.problems {
        let problem = problem.clone();
        // The log call is deferred because the background thread takes a survey when it refuses a
        // client, and must not run the application's subscriber.
        log::defer(Level::DEBUG, move || tracing::debug!(%problem, "RDMA set-up problem"));
    }
    survey
}

/// The devices that this process can use, sorted by name. This is [`survey`] without the explanations.
///
/// A machine with no RDMA device gives an empty list.
///
/// # Errors
///
/// [`Unavailable`](crate::ErrorKind::Unavailable) if the RDMA libraries are missing. `Unavailable` or
/// [`PermissionDenied`](crate::ErrorKind::PermissionDenied), with the remedy, if the machine has
/// devices and this process can use none.
pub fn devices() -> Result<Vec<Device>> {
    let Survey { devices, problems, .. } = survey();
    let hides_devices = |problem: &Problem| {
        problem.device().is_some()
            || matches!(problem.kind(), ProblemKind::NoLibrary | ProblemKind::DeviceUnusable)
    };
    match problems.into_iter().find(hides_devices) {
        Some(problem) if devices.is_empty() => Err(problem.into()),
        _ => Ok(devices),
    }
}

impl Survey {
    /// The devices that this process can open, sorted by name.
    pub fn devices(&self) -> &[Device] {
        &self.devices
    }

    /// The device with this name.
    pub fn device(&self, name: &str) -> Option<&Device> {
        self.devices.iter().find(|device| device.name() == name)
    }

    /// All problems, the most basic first. A problem of one device leaves the others usable.
    pub fn problems(&self) -> &[Problem] {
        &self.problems
    }

    /// Finds all problems. `load_problem` is set if the devices could not be listed at all, and
    /// `failures` has the devices that were listed but could not be opened or queried.
    fn explain(
        system: &System,
        load_problem: Option<Problem>,
        devices: Vec<Device>,
        failures: &[(String, Error)],
    ) -> Self {
        let mut survey = Self { devices, ..Self::default() };
        let has_library = load_problem.is_none();
        survey.problems.extend(load_problem);
        let mut names = system.list(DEVICES);
        let kernel_has_devices = !names.is_empty();
        names.extend(failures.iter().map(|(name, _)| name.clone()));
        names.sort();
        names.dedup();
        if names.is_empty() && survey.devices.is_empty() {
            survey.problems.push(no_device(system));
        }
        if kernel_has_devices {
            survey.problems.extend(connection_manager_problem(system));
        }
        // The remaining names are the devices that exist and that this process cannot use.
        names.retain(|name| survey.device(name).is_none());
        for name in names {
            let failure = failures.iter().find(|(failed, _)| *failed == name);
            let problem = verbs_node_problem(system, &name).or_else(|| match failure {
                Some((_, error)) => Some(unusable_device(error)),
                None => has_library.then(|| no_provider(&name)),
            });
            survey.problems.extend(problem.map(|problem| problem.with_device(&name)));
        }
        for device in &survey.devices {
            for port in device.ports() {
                survey.problems.extend(Problem::of_port(device, port));
            }
        }
        survey.stranded = survey.interfaces_without_gids(system);
        survey
    }

    /// Computes the `stranded` field.
    fn interfaces_without_gids(&self, system: &System) -> Vec<(String, Problem)> {
        let mut found = Vec::new();
        for problem in &self.problems {
            let Some(name) = problem.device() else { continue };
            let shows_no_gids = self.device(name).is_none_or(Device::is_iwarp);
            if shows_no_gids {
                for interface in interfaces(system, name) {
                    found.push((interface, problem.clone()));
                }
            }
        }
        found
    }
}

/// A device's interfaces, found without opening the device: those of its PCI function, and that of
/// the first GID of each port.
fn interfaces(system: &System, device: &str) -> Vec<String> {
    let mut names = system.list(format!("{DEVICES}/{device}/device/net"));
    let ports = system.numbers(format!("{DEVICES}/{device}/ports")).into_iter();
    names.extend(ports.filter_map(|port| system.port_file(device, port, "gid_attrs/ndevs/0")));
    names
}

/// The problem for a failure to list the devices. An error with no `errno` means that a library is
/// missing, and its text has the form "cause; remedy".
fn library_problem(error: &Error) -> Problem {
    let text = error.to_string();
    match text.rsplit_once("; ") {
        Some((cause, remedy)) if error.raw_os_error().is_none() => {
            Problem::new(ProblemKind::NoLibrary, cause, remedy)
        }
        _ => unusable_device(error),
    }
}

fn unusable_device(error: &Error) -> Problem {
    let remedy = "`sudo dmesg` and `ibv_devinfo` show the driver's reason";
    Problem::new(ProblemKind::DeviceUnusable, error, remedy)
}

fn no_device(system: &System) -> Problem {
    if system.exists(DEVICES) {
        Problem::new(ProblemKind::NoDevice, "this machine has no RDMA device", NO_DEVICE_REMEDY)
    } else {
        let cause = "this machine has no RDMA device, and the kernel's RDMA support is not loaded";
        Problem::new(ProblemKind::NoKernelSupport, cause, NO_DEVICE_REMEDY)
    }
}

fn no_provider(device: &str) -> Problem {
    Problem::new(
        ProblemKind::NoProvider,
        format_args!("libibverbs has no provider for {device}"),
        "run `sudo apt install ibverbs-providers` (`sudo dnf install libibverbs` on Fedora), and \
         see that /etc/libibverbs.d names the driver",
    )
}

fn no_module(module: &str) -> Problem {
    Problem::new(
        ProblemKind::NoKernelSupport,
        format_args!("the kernel module {module} is not loaded"),
        format_args!("run `sudo modprobe {module}` on the host"),
    )
}

/// What keeps this process from opening the rdma_cm device node, if anything.
fn connection_manager_problem(system: &System) -> Option<Problem> {
    let problem = node_problem(system, "rdma_cm")?;
    Some(if system.exists("sys/class/misc/rdma_cm") { problem } else { no_module("rdma_ucm") })
}

/// What keeps this process from opening the device's `uverbsN` node, if anything.
fn verbs_node_problem(system: &System, device: &str) -> Option<Problem> {
    if system.exists(format!("{DEVICES}/{device}")) && !system.exists(VERBS_NODES) {
        return Some(no_module("ib_uverbs"));
    }
    let is_for_device = |node: &String| {
        system.read(format!("{VERBS_NODES}/{node}/ibdev")).as_deref() == Some(device)
    };
    node_problem(system, &system.list(VERBS_NODES).into_iter().find(is_for_device)?)
}

/// What keeps this process from opening `node` in /dev/infiniband, if anything. This really opens the
/// node, since its mode bits do not show a container's device rules.
fn node_problem(system: &System, node: &str) -> Option<Problem> {
    let path = format!("dev/infiniband/{node}");
    let opened =
        rustix::fs::open(system.path(&path), OFlags::RDWR | OFlags::CLOEXEC, Mode::empty());
    problem_for_open_error(&path, opened.err()?)
}

fn problem_for_open_error(path: &str, errno: Errno) -> Option<Problem> {
    let container = "start a container with `--device=/dev/infiniband`";
    match errno {
        Errno::NOENT | Errno::NXIO | Errno::NODEV => Some(Problem::new(
            ProblemKind::NodeMissing,
            format_args!("the device node /{path} is missing"),
            format_args!("{container}; on a host, run `sudo udevadm trigger --action=add`"),
        )),
        Errno::ACCESS | Errno::PERM => Some(Problem::new(
            ProblemKind::NodeForbidden,
            format_args!("this user may not open /{path}"),
            format_args!("run `sudo chmod a+rw /{path}`, or {container}"),
        )),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::error::ErrorKind;
    use crate::fabric::system::fake::FakeSystem;

    #[test]
    fn each_missing_layer_is_named_as_the_one_below_it_appears() {
        let system = FakeSystem::new();
        let assert_first_problem = |kind, words: &str| {
            let problem = Survey::explain(&system, None, Vec::new(), &[]).problems.remove(0);
            assert_eq!(problem.kind(), kind, "{problem}");
            assert!(problem.to_string().contains(words), "{problem}");
        };
        assert_first_problem(ProblemKind::NoKernelSupport, "modprobe -a rdma_rxe");
        std::fs::create_dir_all(system.path(DEVICES)).unwrap();
        assert_first_problem(ProblemKind::NoDevice, "rdma link add");
        system.write(format!("{DEVICES}/card/node_type"), "1: CA");
        assert_first_problem(ProblemKind::NoKernelSupport, "modprobe rdma_ucm");
        system.write("sys/class/misc/rdma_cm/dev", "10:260");
        assert_first_problem(ProblemKind::NodeMissing, "/dev/infiniband/rdma_cm");
        system.write("dev/infiniband/rdma_cm", "");
        assert_first_problem(ProblemKind::NoKernelSupport, "modprobe ib_uverbs");
        system.write(format!("{VERBS_NODES}/uverbs0/ibdev"), "other");
        system.write(format!("{VERBS_NODES}/uverbs7/ibdev"), "card");
        assert_first_problem(ProblemKind::NodeMissing, "/dev/infiniband/uverbs7");
        system.write("dev/infiniband/uverbs7", "");
        assert_first_problem(ProblemKind::NoProvider, "ibverbs-providers");
    }

    #[test]
    fn a_forbidden_node_is_a_permission_error_and_a_missing_one_is_not() {
        let kind = |errno| {
            Error::from(problem_for_open_error("dev/infiniband/uverbs0", errno).unwrap()).kind()
        };
        assert_eq!(kind(Errno::ACCESS), ErrorKind::PermissionDenied);
        assert_eq!(kind(Errno::PERM), ErrorKind::PermissionDenied);
        assert_eq!(kind(Errno::NOENT), ErrorKind::Unavailable);
    }
}
