//! Reading the keyword arguments that are a connection's settings. `ringway.Settings` lists them.

use std::collections::HashMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use ringway::fabric::RoceVersion;
use ringway::{Backend, RdmaMode, Wait};

use crate::error::invalid;
use crate::outgoing::ByteString;
use crate::pool::Pool;
use crate::wait::Seconds;

/// A loop such as `for message in conn` still holds one message while it receives the next. On shared memory
/// that one is copied if half of this is held, so with Rust's 16 MiB every second large array would be.
const DEFAULT_MAX_IN_FLIGHT: usize = 256 << 20;

/// The longest that a task polls before it waits in the event loop. That is about what such a wait costs.
const DEFAULT_SPIN_TIME: Duration = Duration::from_micros(50);

/// A size or a count. Unlike `usize`, a negative one is a `ValueError`.
#[derive(Clone, Copy)]
pub(crate) struct Size(pub(crate) usize);

impl FromPyObject<'_, '_> for Size {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        number(&object).map(Self)
    }
}

/// An integer that must be in the range of `T`.
pub(crate) fn number<T: TryFrom<i128>>(object: &Bound<'_, PyAny>) -> PyResult<T> {
    let number: i128 = object.extract()?;
    let bits = 8 * size_of::<T>();
    T::try_from(number).map_err(|_| {
        PyValueError::new_err(format!("{number} is not a number from 0 to 2**{bits} - 1"))
    })
}

/// One of the named `choices`. Case does not matter, and a hyphen stands for an underscore.
pub(crate) fn choose<T: Copy>(value: &Bound<'_, PyAny>, choices: &[(&str, T)]) -> PyResult<T> {
    let given = value.str()?.to_cow()?.to_lowercase().replace('-', "_");
    choices.iter().find(|(name, _)| *name == given).map(|(_, choice)| *choice).ok_or_else(|| {
        let names = Vec::from_iter(choices.iter().map(|(name, _)| *name)).join(", ");
        PyValueError::new_err(format!("{given:?} is not one of {names}"))
    })
}

#[derive(Default)]
#[cfg_attr(not(feature = "tls"), allow(dead_code))]
struct TlsFiles {
    certificate: Option<PathBuf>,
    key: Option<PathBuf>,
    authority: Option<PathBuf>,
    server_name: Option<String>,
}

/// Which end the settings are for. It decides what the TLS files mean.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Client,
    Listener,
    Both,
}

#[pyclass(frozen, module = "ringway._native")]
#[derive(Clone)]
pub(crate) struct Config {
    pub(crate) inner: ringway::Config,
    pub(crate) pool: Option<ringway::Pool>,
    pub(crate) wait: Wait,
    spin_time: Duration,
}

#[pymethods]
impl Config {
    #[new]
    fn new(settings: &Bound<'_, PyDict>, role: &Bound<'_, PyAny>) -> PyResult<Self> {
        let py = settings.py();
        let role = choose(
            role,
            &[("client", Role::Client), ("listener", Role::Listener), ("both", Role::Both)],
        )?;
        let mut config = Self {
            inner: ringway::Config::default().max_in_flight(DEFAULT_MAX_IN_FLIGHT),
            pool: None,
            wait: Wait::default(),
            spin_time: DEFAULT_SPIN_TIME,
        };
        let mut files = TlsFiles::default();
        for (name, value) in settings {
            let name: String = name.extract()?;
            // `None` is the default, except where it has a meaning of its own.
            if !value.is_none() || name == "pool_idle_timeout" {
                config
                    .set(&name, &value, &mut files)
                    .map_err(|error| name_setting(py, &name, &error))?;
            }
        }
        config.inner = with_tls(py, config.inner, files, role)?;
        Ok(config)
    }
}

impl Config {
    /// The longest that a call may poll with the GIL held.
    pub(crate) fn spin_time(&self) -> Duration {
        if self.wait == Wait::Sleep { Duration::ZERO } else { self.spin_time }
    }

    fn set(&mut self, name: &str, value: &Bound<'_, PyAny>, files: &mut TlsFiles) -> PyResult<()> {
        let time = || value.extract().map(|Seconds(time)| time);
        let bytes = || value.extract().map(|ByteString(bytes)| bytes);
        let features = || value.extract::<HashMap<String, ByteString>>();
        let config = self.inner.clone();
        self.inner = match name {
            "backlog" => config.backlog(number(value)?),
            "coalesce_sends" => config.coalesce_sends(value.extract()?),
            "completion_vector" => config.completion_vector(number(value)?),
            "connect_timeout" => config.connect_timeout(time()?),
            "device" => config.device(value.extract::<String>()?),
            "linger" => config.linger(time()?),
            "liveness" => config.liveness(time()?),
            "max_in_flight" => config.max_in_flight(number(value)?),
            "max_message_size" => config.max_message_size(number(value)?),
            "min_backend" => config.min_backend(choose(
                value,
                &[("shm", Backend::Shm), ("rdma", Backend::Rdma), ("tcp", Backend::Tcp)],
            )?),
            "offer_features" => features()?
                .iter()
                .fold(config, |config, (name, value)| config.offer_feature(name, &value.0)),
            "pool" => config.pool(self.pool.insert(value.cast::<Pool>()?.get().0.clone())),
            "pool_huge_pages" => config.pool_huge_pages(value.extract()?),
            "pool_idle_timeout" => {
                config.pool_idle_timeout((!value.is_none()).then(time).transpose()?)
            }
            "pool_limit" => config.pool_limit(number(value)?),
            "rdma_mode" => config.rdma_mode(choose(
                value,
                &[("write_ring", RdmaMode::WriteRing), ("send_receive", RdmaMode::SendReceive)],
            )?),
            "receive_buffer_size" => config.receive_buffer_size(number(value)?),
            "relaxed_ordering" => config.relaxed_ordering(value.extract()?),
            "require_features" => features()?
                .iter()
                .fold(config, |config, (name, value)| config.require_feature(name, &value.0)),
            "require_roce_version" => config.require_roce_version(choose(
                value,
                &[("1", RoceVersion::V1), ("2", RoceVersion::V2)],
            )?),
            "ring_size" => config.ring_size(number(value)?),
            "secret" => config.secret(bytes()?),
            "socket_file_mode" => config.socket_file_mode(number(value)?),
            "source" => config.source(value.str()?.to_cow()?.parse::<IpAddr>()?),
            "spin_time" => {
                self.spin_time = time()?.min(DEFAULT_SPIN_TIME);
                config.spin_time(time()?)
            }
            "traffic_class" => config.traffic_class(number(value)?),
            "untrusted" => config.untrusted(value.extract()?),
            "user_data" => config.user_data(bytes()?),
            "wait" => {
                let choices =
                    [("adaptive", Wait::Adaptive), ("spin", Wait::Spin), ("sleep", Wait::Sleep)];
                self.wait = choose(value, &choices)?;
                config.wait(self.wait)
            }
            _ => return files.set(name, value),
        };
        Ok(())
    }
}

impl TlsFiles {
    fn set(&mut self, name: &str, value: &Bound<'_, PyAny>) -> PyResult<()> {
        match name {
            "tls_ca" => self.authority = Some(value.extract()?),
            "tls_cert" => self.certificate = Some(value.extract()?),
            "tls_key" => self.key = Some(value.extract()?),
            "tls_server_name" => self.server_name = Some(value.extract()?),
            _ => {
                return Err(PyTypeError::new_err(
                    "there is no such setting; see help(ringway.Settings)",
                ));
            }
        }
        Ok(())
    }

    fn is_empty(&self) -> bool {
        self.certificate.is_none()
            && self.key.is_none()
            && self.authority.is_none()
            && self.server_name.is_none()
    }
}

fn name_setting(py: Python<'_>, name: &str, error: &PyErr) -> PyErr {
    let text = format!("{name}: {}", error.value(py));
    if error.is_instance_of::<PyTypeError>(py) {
        PyTypeError::new_err(text)
    } else {
        invalid(py, text)
    }
}

#[cfg(feature = "tls")]
fn with_tls(
    py: Python<'_>,
    mut config: ringway::Config,
    files: TlsFiles,
    role: Role,
) -> PyResult<ringway::Config> {
    use crate::error::OrRaise;

    if files.is_empty() {
        return Ok(config);
    }
    let mut pem_files = match (files.certificate, files.key) {
        // As in the module `ssl`, the key may be in the certificate's file.
        (Some(certificate), key) => ringway::tls::PemFiles::default()
            .identity(&certificate, key.as_ref().unwrap_or(&certificate)),
        (None, Some(_)) => return Err(invalid(py, "tls_key needs tls_cert")),
        (None, None) if role == Role::Client => ringway::tls::PemFiles::default(),
        (None, None) => return Err(invalid(py, "a listener with TLS needs tls_cert and tls_key")),
    };
    match files.authority {
        Some(authority) => pem_files = pem_files.authority(authority),
        None if role == Role::Listener => {}
        None => {
            return Err(invalid(
                py,
                "a client with TLS needs tls_ca, the authority that it trusts",
            ));
        }
    }
    #[allow(
        deprecated,
        reason = "ring has no post-quantum key exchange, but is far quicker to build"
    )]
    let provider = std::sync::Arc::new(rustls::crypto::ring::default_provider());
    if role != Role::Listener {
        config = config.tls_client(pem_files.client_config(provider.clone()).or_raise(py)?);
    }
    if role != Role::Client {
        config = config.tls_server(pem_files.server_config(provider).or_raise(py)?);
    }
    Ok(files.server_name.into_iter().fold(config, ringway::Config::tls_server_name))
}

#[cfg(not(feature = "tls"))]
fn with_tls(
    py: Python<'_>,
    config: ringway::Config,
    files: TlsFiles,
    _: Role,
) -> PyResult<ringway::Config> {
    if files.is_empty() {
        Ok(config)
    } else {
        Err(invalid(py, "this module was built without its feature `tls`"))
    }
}
