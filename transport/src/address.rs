//! Addresses as text: `shm://name`, `shm:///path`, and `host:port` after `tcp://`, `rdma://`, `tls://` or `auto://`.
#![forbid(unsafe_code)]

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::str::FromStr;

use crate::error::{Error, Result};

/// The longest `shm://` name: `MAX_PATH`, less room for the prefix that its socket's name gets.
const MAX_NAME: usize = 96;
/// A Unix socket's address holds 107 bytes, and a terminating zero.
const MAX_PATH: usize = 107;
const UNKNOWN_SCHEME: &str = "it must start with shm://, tcp://, rdma://, tls:// or auto://";

/// What carries a connection's messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Backend {
    /// Shared memory, on one host.
    Shm,
    /// TCP, anywhere.
    Tcp,
    /// RDMA verbs, over InfiniBand or RoCE.
    Rdma,
}

impl Backend {
    /// The order in which `auto://` tries them.
    pub(crate) const BEST_FIRST: [Self; 3] = [Self::Shm, Self::Rdma, Self::Tcp];

    pub(crate) fn is_worse_than(self, other: Self) -> bool {
        let rank = |backend| Self::BEST_FIRST.iter().position(|&one| one == backend);
        rank(self) > rank(other)
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(Scheme::from(*self).name())
    }
}

/// What an address starts with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Scheme {
    Shm,
    Tcp,
    Rdma,
    Tls,
    Auto,
}

impl Scheme {
    const ALL: [Self; 5] = [Self::Shm, Self::Tcp, Self::Rdma, Self::Tls, Self::Auto];

    fn name(self) -> &'static str {
        match self {
            Self::Shm => "shm",
            Self::Tcp => "tcp",
            Self::Rdma => "rdma",
            Self::Tls => "tls",
            Self::Auto => "auto",
        }
    }
}

impl From<Backend> for Scheme {
    fn from(backend: Backend) -> Self {
        match backend {
            Backend::Shm => Self::Shm,
            Backend::Tcp => Self::Tcp,
            Backend::Rdma => Self::Rdma,
        }
    }
}

/// A checked address. Every call that takes an address takes this or plain text.
///
/// | Text | Meaning |
/// |---|---|
/// | `shm://name` | Shared memory, between processes of one user in one network namespace |
/// | `shm://` | The same; a listener picks a unique name |
/// | `shm:///run/app.sock` | Shared memory, through a socket file whose permissions decide who may connect |
/// | `tcp://host:7471`, `tcp://[::1]:0` | TCP; a listener on port 0 picks a free one |
/// | `rdma://192.0.2.1:7471`, `rdma://[fe80::1%eth0]:7471` | RDMA, on the device that has or reaches the address |
/// | `tls://host:7471` | TCP under TLS, with the feature `tls` |
/// | `auto://host:7471` | The best of shared memory, RDMA and TCP that works; see [`Config::min_backend`](crate::Config::min_backend) |
///
/// The scheme may be in any case, and the host `*` stands for `0.0.0.0`. Spaces around the text and a
/// slash after the port or name are dropped, but a path keeps the spaces that it ends with. The
/// address prints in its canonical form.
///
/// ```
/// let address: ringway::Address = "tcp://[::1]:7471".parse()?;
/// assert_eq!(address.backend(), ringway::Backend::Tcp);
/// assert_eq!(address.port(), Some(7471));
/// # Ok::<(), ringway::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Address {
    text: Box<str>,
    scheme: Scheme,
}

impl Address {
    pub(crate) fn from_socket(scheme: impl Into<Scheme>, socket: SocketAddr) -> Self {
        let scheme = scheme.into();
        Self { text: format!("{}://{socket}", scheme.name()).into(), scheme }
    }

    /// The back end that the address names. For `tls://` and `auto://` that is TCP, which a client dials.
    pub fn backend(&self) -> Backend {
        match self.scheme {
            Scheme::Shm => Backend::Shm,
            Scheme::Rdma => Backend::Rdma,
            Scheme::Tcp | Scheme::Tls | Scheme::Auto => Backend::Tcp,
        }
    }

    pub(crate) fn scheme(&self) -> Scheme {
        self.scheme
    }

    /// The host name or IP address, without brackets. `None` for shared memory.
    pub fn host(&self) -> Option<&str> {
        self.host_and_port().map(|(host, _)| host)
    }

    /// The port. `None` for shared memory.
    pub fn port(&self) -> Option<u16> {
        self.host_and_port().map(|(_, port)| port)
    }

    /// The address as text.
    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// All that follows the scheme.
    pub(crate) fn after_scheme(&self) -> &str {
        self.text.split_once("://").map_or("", |(_, rest)| rest)
    }

    /// The socket address, if no lookup is needed to know it.
    pub(crate) fn socket_addr(&self) -> Option<SocketAddr> {
        self.after_scheme().parse().ok()
    }

    /// Refuses a link-local address that names no interface, for which the kernel reports only `EINVAL`.
    /// Parsing accepts it, so that `fabric::Survey::route` can explain it.
    pub(crate) fn check_zone(&self) -> Result<()> {
        match self.socket_addr() {
            Some(SocketAddr::V6(socket))
                if self.backend().properties().has_host_and_port
                    && socket.ip().is_unicast_link_local()
                    && socket.scope_id() == 0 =>
            {
                let ip = socket.ip();
                Err(Error::invalid(format_args!(
                    "{ip} is link-local, and names no interface; write it as [{ip}%INTERFACE]"
                )))
            }
            _ => Ok(()),
        }
    }

    fn host_and_port(&self) -> Option<(&str, u16)> {
        if !self.backend().properties().has_host_and_port {
            return None;
        }
        split_host_and_port(self.after_scheme()).ok()
    }
}

/// Splits the text after the scheme. The error says what is wrong with it.
fn split_host_and_port(rest: &str) -> Result<(&str, u16), &'static str> {
    if rest.contains('/') {
        return Err("only a host and a port may follow the scheme, and no path");
    }
    let (host, port) = if let Some(bracketed) = rest.strip_prefix('[') {
        let (host, port) = bracketed.split_once("]:").ok_or("write IPv6 as [address]:port")?;
        let (ip, zone) = host.split_once('%').unwrap_or((host, "0"));
        if ip.parse::<Ipv6Addr>().is_err() || !is_host_name(zone) {
            return Err("the brackets must hold an IPv6 address");
        }
        (host, port)
    } else {
        let (host, port) = rest.rsplit_once(':').ok_or("the port is missing, as in host:7471")?;
        if host.contains(':') {
            return Err("write IPv6 as [address]:port");
        }
        let is_numeric = host.bytes().all(|byte| byte.is_ascii_digit() || byte == b'.');
        if !is_host_name(host) || (is_numeric && host.parse::<IpAddr>().is_err()) {
            return Err("the host must be a name or an IP address");
        }
        (host, port)
    };
    // `parse` alone would accept a leading plus sign.
    let is_digits_only = port.bytes().all(|byte| byte.is_ascii_digit());
    match port.parse() {
        Ok(port) if is_digits_only => Ok((host, port)),
        _ => Err("the port must be 0 to 65535"),
    }
}

/// Also used for an IPv6 zone. DNS limits a name to 253 bytes.
fn is_host_name(text: &str) -> bool {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-._".contains(&byte);
    (1..=253).contains(&text.len()) && text.bytes().all(is_allowed)
}

/// Returns the scheme of an address in canonical form, or says what is wrong with it.
fn check(text: &str) -> Result<Scheme, &'static str> {
    let (name, rest) = text.split_once("://").ok_or(UNKNOWN_SCHEME)?;
    let scheme =
        Scheme::ALL.into_iter().find(|scheme| scheme.name() == name).ok_or(UNKNOWN_SCHEME)?;
    match scheme {
        Scheme::Shm if rest.chars().any(char::is_control) => Err("it holds a control character"),
        Scheme::Shm if rest.starts_with('/') && rest.len() > MAX_PATH => {
            Err("a socket's path may have 107 bytes at most")
        }
        Scheme::Shm if rest.starts_with('/') => Ok(scheme),
        Scheme::Shm if rest.len() > MAX_NAME => Err("a name may have 96 bytes at most"),
        Scheme::Shm if rest.contains(|c: char| c == '/' || c.is_whitespace()) => {
            Err("a name holds no slash or space; write a path as shm:///absolute/path")
        }
        Scheme::Shm => Ok(scheme),
        _ => split_host_and_port(rest).map(|_| scheme),
    }
}

/// Rewrites the spellings that other libraries accept into the canonical form, which `check`
/// accepts.
fn normalize(text: &str) -> String {
    let text = text.trim();
    let Some((scheme, mut rest)) = text.split_once("://") else { return text.into() };
    let scheme = scheme.to_ascii_lowercase();
    if !rest.starts_with('/') {
        rest = rest.strip_suffix('/').unwrap_or(rest);
    }
    match rest.strip_prefix("*:") {
        Some(port) if scheme != "shm" => format!("{scheme}://0.0.0.0:{port}"),
        _ => format!("{scheme}://{rest}"),
    }
}

/// The address that was probably meant by text that has no scheme, or another library's.
fn suggestion(text: &str) -> Option<String> {
    let valid = |guess: String| Some(normalize(&guess)).filter(|guess| check(guess).is_ok());
    match text.split_once("://") {
        None if text.starts_with('/') => valid(format!("shm://{text}")),
        None => valid(format!("tcp://{text}")),
        Some(("ipc" | "inproc" | "unix", rest)) => {
            // ZeroMQ marks an abstract socket's name with an at sign.
            let name = rest.strip_prefix('@').unwrap_or(rest);
            valid(format!("shm://{name}")).or_else(|| Some("shm://name".into()))
        }
        Some(_) => None,
    }
}

impl FromStr for Address {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        // The text is first tried unchanged, since `normalize` would trim a path that ends with a
        // space.
        if let Ok(scheme) = check(text) {
            return Ok(Self { text: text.into(), scheme });
        }
        let canonical = normalize(text);
        let why = match check(&canonical) {
            Ok(scheme) => return Ok(Self { text: canonical.into(), scheme }),
            Err(why) => why,
        };
        let hint =
            suggestion(&canonical).map(|guess| format!(", such as {guess}")).unwrap_or_default();
        Err(Error::invalid(format_args!("{text:?} is not an address: {why}{hint}")))
    }
}

impl AsRef<str> for Address {
    fn as_ref(&self) -> &str {
        &self.text
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.text)
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.text, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn well_formed_addresses_give_their_host_and_port() {
        for (text, host, port) in [
            ("tcp://localhost:0", "localhost", 0),
            ("rdma://192.0.2.1:7471", "192.0.2.1", 7471),
            ("tcp://[::1]:65535", "::1", 65535),
            ("rdma://[fe80::1%eth0]:1", "fe80::1%eth0", 1),
        ] {
            let address: Address = text.parse().unwrap();
            assert_eq!((address.host(), address.port()), (Some(host), Some(port)));
            assert_eq!(address.to_string(), text);
        }
        for text in ["shm://", "shm://a:1", "shm:///run/a b.sock"] {
            assert_eq!(text.parse::<Address>().unwrap().port(), None);
        }
    }

    #[test]
    fn other_spellings_give_the_canonical_one() {
        for (text, canonical) in [
            ("TCP://Host:1", "tcp://Host:1"),
            ("Shm://Name/", "shm://Name"),
            ("SHM:///run/", "shm:///run/"),
            ("tcp://host:1/", "tcp://host:1"),
            ("rdma://[::1]:1/", "rdma://[::1]:1"),
            ("tcp://*:1", "tcp://0.0.0.0:1"),
            (" RDMA://*:1/\r\n", "rdma://0.0.0.0:1"),
            ("shm://name ", "shm://name"),
            ("shm:///run/a\n", "shm:///run/a"),
            // These are valid as they stand.
            ("shm:///run/a ", "shm:///run/a "),
            ("shm:///", "shm:///"),
            ("shm://*:1", "shm://*:1"),
        ] {
            assert_eq!(text.parse::<Address>().unwrap().as_str(), canonical);
        }
    }

    #[test]
    fn a_link_local_address_needs_a_zone() {
        let check = |text: &str| text.parse::<Address>().unwrap().check_zone();
        let error = check("tcp://[fe80::1]:1").unwrap_err().to_string();
        assert!(error.contains("[fe80::1%INTERFACE]"), "{error}");
        for text in ["tcp://[fe80::1%2]:1", "rdma://[fe80::1%eth0]:1", "shm://[fe80::1]:1"] {
            check(text).unwrap();
        }
    }

    #[test]
    fn malformed_addresses_name_their_fault() {
        for (text, fault) in [
            ("localhost:1", "must start with"),
            ("localhost:1", "such as tcp://localhost:1"),
            ("*:1", "such as tcp://0.0.0.0:1"),
            ("/run/app.sock", "such as shm:///run/app.sock"),
            ("ipc:///run/app.sock", "such as shm:///run/app.sock"),
            ("IPC://@app", "such as shm://app"),
            ("unix://a/b", "such as shm://name"),
            ("udp://host:1", "must start with"),
            (" TCP://host/", "port is missing"),
            ("tcp://host:1/path", "no path"),
            ("tcp://[::1]:1/a:2", "no path"),
            ("tcp://host", "port is missing"),
            ("tcp://host:65536", "0 to 65535"),
            ("tcp://host:+1", "0 to 65535"),
            ("tcp://:1", "name or an IP"),
            ("tcp://1.2.3.999:1", "name or an IP"),
            ("rdma://::1:7", "[address]:port"),
            ("rdma://[::1]", "[address]:port"),
            ("rdma://[host]:1", "IPv6 address"),
            ("shm://a/b", "no slash"),
            ("shm://a\0", "control"),
            (&format!("shm://{}", "n".repeat(97)), "96 bytes"),
            (&format!("shm:///{}", "n".repeat(107)), "107 bytes"),
        ] {
            let error = text.parse::<Address>().unwrap_err().to_string();
            assert!(error.contains(fault), "{text}: {error}");
        }
    }
}
