//! The records by which `auto://` chooses a back end.

use std::fmt;
use std::net::{Ipv6Addr, SocketAddr};

use crate::address::Backend;

/// The most RDMA addresses in an offer: a host with eight cards, each with IPv4 and IPv6.
pub(crate) const MAX_OFFERED_ADDRESSES: usize = 16;
/// The most bytes of a reason that are sent, or taken from a peer.
const MAX_REASON: usize = 400;

/// An IPv6 or IPv4-mapped address, and a port.
const ADDRESS_LEN: usize = 18;

/// A random value that is used once: a nonce, or a token of an offer.
pub(crate) type Nonce = [u8; 16];

/// A back end that `auto://` did not use. It prints as the back end and the reason.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PassedOver {
    /// The back end.
    pub backend: Backend,
    /// Why not, for people to read. It may come from the peer, and is printable ASCII.
    pub reason: String,
}

impl PassedOver {
    /// Replaces what is not printable, and cuts a long `reason` short.
    pub(crate) fn new(backend: Backend, reason: impl fmt::Display) -> Self {
        let printable = |c: char| if c == ' ' || c.is_ascii_graphic() { c } else { '?' };
        Self {
            backend,
            reason: reason.to_string().chars().take(MAX_REASON).map(printable).collect(),
        }
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        [&[encode_backend(self.backend)], self.reason.as_bytes()].concat()
    }

    pub(super) fn decode(value: &[u8]) -> Option<Self> {
        let (&backend, reason) = value.split_first()?;
        Some(Self::new(decode_backend(backend)?, String::from_utf8_lossy(reason)))
    }
}

impl fmt::Display for PassedOver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "not {}: {}", self.backend, self.reason)
    }
}

pub(super) fn encode_backend(backend: Backend) -> u8 {
    match backend {
        Backend::Tcp => 0,
        Backend::Shm => 1,
        Backend::Rdma => 2,
    }
}

/// `None` for a back end that only a later release knows.
pub(super) fn decode_backend(byte: u8) -> Option<Backend> {
    [Backend::Tcp, Backend::Shm, Backend::Rdma].into_iter().find(|&one| encode_backend(one) == byte)
}

/// Where a side listener is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    /// The number in a generated name. A listener cannot send a client to any other socket.
    Shm(u64),
    /// At least one address.
    Rdma(Vec<SocketAddr>),
}

/// A listener's invitation to one of its side listeners.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Offer {
    /// What the client presents there.
    pub(crate) client_token: Nonce,
    /// What it must get back.
    pub(crate) listener_token: Nonce,
    pub(crate) place: Place,
}

impl Offer {
    pub(super) fn encode(&self) -> Vec<u8> {
        let mut bytes = [self.client_token, self.listener_token].concat();
        match &self.place {
            Place::Shm(name) => {
                bytes.push(encode_backend(Backend::Shm));
                bytes.extend(name.to_le_bytes());
            }
            Place::Rdma(addresses) => {
                bytes.push(encode_backend(Backend::Rdma));
                for address in addresses {
                    let ip = match address {
                        SocketAddr::V4(address) => address.ip().to_ipv6_mapped(),
                        SocketAddr::V6(address) => *address.ip(),
                    };
                    bytes.extend(ip.octets());
                    bytes.extend(address.port().to_le_bytes());
                }
            }
        }
        bytes
    }

    pub(super) fn decode(value: &[u8]) -> Option<Self> {
        let (&client_token, rest) = value.split_first_chunk()?;
        let (&listener_token, rest) = rest.split_first_chunk()?;
        let (&backend, rest) = rest.split_first()?;
        let place = match decode_backend(backend)? {
            Backend::Shm => Place::Shm(u64::from_le_bytes(rest.try_into().ok()?)),
            Backend::Rdma => {
                let (addresses, []) = rest.as_chunks::<ADDRESS_LEN>() else { return None };
                if !(1..=MAX_OFFERED_ADDRESSES).contains(&addresses.len()) {
                    return None;
                }
                Place::Rdma(addresses.iter().map(decode_address).collect())
            }
            Backend::Tcp => return None,
        };
        Some(Self { client_token, listener_token, place })
    }
}

fn decode_address(bytes: &[u8; ADDRESS_LEN]) -> SocketAddr {
    let [ip @ .., low, high] = *bytes;
    SocketAddr::new(Ipv6Addr::from(ip).to_canonical(), u16::from_le_bytes([low, high]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn offers_keep_their_bytes() {
        let tokens = [[1; 16], [2; 16]].concat();
        let mapped = b"\x02\0\0\0\0\0\0\0\0\0\0\xff\xff\xc0\0\x02\x01\x2f\x1d";
        for (place, rest) in [
            (Place::Shm(0x0102), &b"\x01\x02\x01\0\0\0\0\0\0"[..]),
            (Place::Rdma(vec!["192.0.2.1:7471".parse().unwrap()]), mapped),
        ] {
            let offer = Offer { client_token: [1; 16], listener_token: [2; 16], place };
            let golden = [&tokens, rest].concat();
            assert_eq!(offer.encode(), golden);
            assert_eq!(Offer::decode(&golden), Some(offer));
            assert!((0..golden.len()).all(|len| Offer::decode(&golden[..len]).is_none()));
        }
        let too_many =
            [tokens, vec![2], vec![1; ADDRESS_LEN * (MAX_OFFERED_ADDRESSES + 1)]].concat();
        assert_eq!(Offer::decode(&too_many), None);
    }

    #[test]
    fn a_peers_reason_is_printable_and_short() {
        assert_eq!(
            PassedOver::decode(b"\x02a\n\x1b[2J\xff").unwrap().to_string(),
            "not rdma: a??[2J?"
        );
        assert_eq!(PassedOver::decode(&[1; 5000]).unwrap().reason.len(), MAX_REASON);
    }
}
