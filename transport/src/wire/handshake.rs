//! The handshake message that each end sends once: a 32-byte header, then the user data.
//!
//! Invariant: nothing that a peer asks for can exceed the local configuration. The client's handshake
//! is an offer, and the listener answers with the smaller of each size and the features that both have.

use std::mem::offset_of;
use std::ops::RangeInclusive;

use bytemuck::{Pod, Zeroable};

use super::features::Features;
use super::layout::split_header;
use super::user_data::UserData;
use crate::error::{Error, ErrorKind, Result};

/// The most user data in a connection request, a reply or a rejection, in bytes.
pub const MAX_USER_DATA: usize = 4 << 10;
/// The most user data in a connection request that a listener of release 0.1.0 takes, in bytes. It is what the
/// handshake leaves of RDMA's 56, so more takes further round trips.
pub const MAX_REQUEST_DATA: usize = 24;
/// The most user data in a reply or a rejection that a client of release 0.1.0 takes, in bytes. It is what the
/// handshake leaves of RDMA's 148, so more takes further round trips there.
pub const MAX_REPLY_DATA: usize = 116;

/// The valid values of `Params::ring_size`, from one page up.
pub(crate) const RING_SIZES: RangeInclusive<usize> = 4 << 10..=1 << 30;
/// The valid values of `Params::buffer_size`. The smallest holds a descriptor with the longest user
/// header.
pub(crate) const BUFFER_SIZES: RangeInclusive<usize> = 512..=1 << 20;
/// The valid values of `Params::max_in_flight`, from one page up.
pub(crate) const MAX_IN_FLIGHT_SIZES: RangeInclusive<usize> = 4 << 10..=1 << 40;

pub(super) const MAGIC: [u8; 4] = *b"RWAY";
pub(super) const VERSION: u8 = 1;

// The values of `key` in a refusal. Any other says nothing.
/// The two ends cannot work together, so a retry is of no use.
const INCOMPATIBLE: u32 = 1;
/// The client has not proved the secret, or is the wrong user.
const DENIED: u32 = 2;
/// This back end cannot take the client, and another might.
const BACKEND_FAILED: u32 = 3;

/// The fixed part of a handshake, as it is on the wire.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct HandshakeHeader {
    magic: [u8; 4],
    version: u8,
    /// A [`HandshakeKind`].
    kind: u8,
    /// 0 for [`RdmaMode::WriteRing`], and 1 for [`RdmaMode::SendReceive`].
    mode: u8,
    /// The bytes of user data that follow the header.
    data_len: u8,
    address: u64,
    key: u32,
    ring_size_log2: u8,
    buffer_size_log2: u8,
    max_in_flight_log2: u8,
    /// Feature bits 0 to 7. The features are split because they use the spare bytes of release 0.1.0.
    features_low: u8,
    receives: u16,
    /// Feature bits 8 to 23.
    features_high: [u8; 2],
    max_message: u32,
}

const _: () = assert!(size_of::<HandshakeHeader>() == 32);

/// How an RDMA connection moves small messages. If either end asks for
/// [`SendReceive`](Self::SendReceive), both use it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RdmaMode {
    /// Messages are packed into the peer's ring by RDMA writes. This is the faster mode.
    #[default]
    WriteRing,
    /// Messages land in posted receive buffers, and no memory is open to remote writes.
    SendReceive,
}

/// Whether a handshake is the client's request, or which answer from the listener.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HandshakeKind {
    Request = 0,
    Accept = 1,
    /// The listener's application declined. The user data is its reason.
    Reject = 2,
    /// The listener's library declined. The user data is the text of the error.
    Refuse = 3,
    /// The client should ask again, in send/receive mode.
    WrongMode = 4,
    /// On a socket, a block of records follows. The client sends this before its request, and the
    /// listener answers in kind. Release 0.1.0 refuses it as malformed.
    Step = 5,
}

/// The sizes and features that two ends agree on. `ring_size`, `buffer_size` and `max_in_flight`
/// are powers of two, since the wire carries their logarithms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Params {
    pub(crate) mode: RdmaMode,
    pub(crate) ring_size: usize,
    /// The size of each posted receive, in RDMA's send/receive mode.
    pub(crate) buffer_size: usize,
    pub(crate) max_in_flight: usize,
    /// RDMA: the receives that each end posts for data.
    pub(crate) receives: u16,
    pub(crate) max_message: usize,
    pub(crate) features: Features,
}

impl Params {
    /// The smallest valid sizes, for an answer that accepts nothing. See [`Handshake::without_params`].
    const MIN: Self = Self {
        mode: RdmaMode::WriteRing,
        ring_size: *RING_SIZES.start(),
        buffer_size: *BUFFER_SIZES.start(),
        max_in_flight: *MAX_IN_FLIGHT_SIZES.start(),
        receives: ringway_ring::CreditLimits::MIN_RECEIVES as u16,
        max_message: 0,
        features: Features::RECORDS,
    };

    /// The parameters that both ends can support: the smaller of each size, the common features,
    /// and send/receive mode if either end asks for it.
    pub(crate) fn negotiate(self, other: Self) -> Self {
        Self {
            mode: if self.mode == RdmaMode::WriteRing { other.mode } else { self.mode },
            ring_size: self.ring_size.min(other.ring_size),
            buffer_size: self.buffer_size.min(other.buffer_size),
            max_in_flight: self.max_in_flight.min(other.max_in_flight),
            receives: self.receives.min(other.receives),
            max_message: self.max_message.min(other.max_message),
            features: self.features.intersection(other.features),
        }
    }
}

/// A handshake message, decoded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Handshake {
    pub(crate) kind: HandshakeKind,
    pub(crate) params: Params,
    /// RDMA: where the sender's ring is. TCP: the number that marks its stop frames.
    pub(crate) address: u64,
    /// RDMA: the remote key of the sender's ring. In a refusal: what kind it is.
    pub(crate) key: u32,
    pub(crate) data: UserData,
}

impl Handshake {
    /// The length without user data.
    pub(crate) const LEN: usize = size_of::<HandshakeHeader>();

    pub(crate) fn new(kind: HandshakeKind, params: Params, data: &[u8]) -> Self {
        Self { kind, params, address: 0, key: 0, data: data.into() }
    }

    /// Any message other than a request or an acceptance.
    ///
    /// [`Features::RECORDS`] is set, so that a client can tell whether the listener refused
    /// its records or does not know records at all.
    pub(crate) fn without_params(kind: HandshakeKind, data: &[u8]) -> Self {
        Self::new(kind, Params::MIN, data)
    }

    /// Tells a client why the library could not take its connection. A text that is too long loses
    /// whole words, since half a number would be a wrong one.
    pub(crate) fn refusal(error: &Error) -> Self {
        const ELLIPSIS: &str = " ...";
        let mut text = error.to_string();
        if text.len() > MAX_REPLY_DATA {
            let kept = &text.as_bytes()[..=MAX_REPLY_DATA - ELLIPSIS.len()];
            text.truncate(kept.iter().rposition(|&byte| byte == b' ').unwrap_or(0));
            text += ELLIPSIS;
        }
        let key = match error.kind() {
            ErrorKind::Incompatible => INCOMPATIBLE,
            // With an `errno` it is the listener that lacks a permission.
            ErrorKind::PermissionDenied if error.raw_os_error().is_none() => DENIED,
            _ if is_backend_failure(error) => BACKEND_FAILED,
            _ => 0,
        };
        Self { key, ..Self::without_params(HandshakeKind::Refuse, text.as_bytes()) }
    }

    /// For an answer whose user data does not fit: marks it as long, and takes the data out.
    pub(crate) fn take_long_data(&mut self) -> Option<UserData> {
        if self.data.len() <= MAX_REPLY_DATA {
            return None;
        }
        self.params.features = self.params.features.union(Features::LONG_ANSWER);
        Some(std::mem::take(&mut self.data))
    }

    /// Whether this answer's user data must still be read or fetched, and given to `set_long_data`.
    pub(crate) fn is_long(&self) -> bool {
        matches!(self.kind, HandshakeKind::Accept | HandshakeKind::Reject)
            && self.params.features.contains(Features::LONG_ANSWER)
    }

    pub(crate) fn set_long_data(&mut self, data: &[u8]) {
        self.params.features = self.params.features.difference(Features::LONG_ANSWER);
        self.data = data.into();
    }

    pub(super) fn encode_without_data(&self) -> Vec<u8> {
        Self { data: UserData::default(), ..*self }.encode()
    }

    /// The user data must fit; see `take_long_data`.
    pub(crate) fn encode(&self) -> Vec<u8> {
        debug_assert!(self.data.len() <= MAX_REPLY_DATA);
        let params = &self.params;
        let [features_low, features_high @ ..] = params.features.to_le_bytes();
        let header = HandshakeHeader {
            magic: MAGIC,
            version: VERSION,
            kind: self.kind as u8,
            mode: u8::from(params.mode == RdmaMode::SendReceive),
            data_len: self.data.len() as u8,
            address: self.address,
            key: self.key,
            ring_size_log2: params.ring_size.ilog2() as u8,
            buffer_size_log2: params.buffer_size.ilog2() as u8,
            max_in_flight_log2: params.max_in_flight.ilog2() as u8,
            features_low,
            receives: params.receives,
            features_high,
            max_message: params.max_message as u32,
        };
        [bytemuck::bytes_of(&header), &self.data].concat()
    }

    /// The length of the handshake that begins with `start`, or [`Self::LEN`] if `start` is too
    /// short to tell. Fails at the first wrong byte of the magic, so that a peer that is not
    /// Ringway is detected at once.
    pub(crate) fn expected_len(start: &[u8]) -> Result<usize> {
        let incompatible = |text: &dyn std::fmt::Display| Error::new(ErrorKind::Incompatible, text);
        if !start.iter().zip(MAGIC).all(|(&byte, magic)| byte == magic) {
            let seen = start[..start.len().min(16)].escape_ascii();
            return Err(incompatible(&format_args!("the peer is not Ringway; it sent \"{seen}\"")));
        }
        match start.get(offset_of!(HandshakeHeader, version)) {
            None | Some(&VERSION) => {
                let data_len = start.get(offset_of!(HandshakeHeader, data_len));
                Ok(Self::LEN + data_len.map_or(0, |&len| len.into()))
            }
            Some(theirs) => Err(incompatible(&format_args!(
                "the peer speaks version {theirs} of Ringway's protocol and this end version \
                 {VERSION}; upgrade the older one"
            ))),
        }
    }

    /// Parses a handshake. Padding after it is ignored.
    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        // This checks the magic and the version.
        Self::expected_len(bytes)?;
        Self::parse(bytes).ok_or_else(|| Error::protocol("a malformed greeting"))
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        use HandshakeKind::{Accept, Refuse, Reject, Request, Step, WrongMode};
        let (header, rest) = split_header::<HandshakeHeader>(bytes)?;
        let data = rest.get(..header.data_len.into())?;
        let kinds = [Request, Accept, Reject, Refuse, WrongMode, Step];
        let kind = kinds.into_iter().find(|&kind| kind as u8 == header.kind)?;
        let size = |log2: u8, valid: RangeInclusive<usize>| {
            1usize.checked_shl(log2.into()).filter(|size| valid.contains(size))
        };
        let [features_middle, features_top] = header.features_high;
        let params = Params {
            mode: match header.mode {
                0 => RdmaMode::WriteRing,
                1 => RdmaMode::SendReceive,
                _ => return None,
            },
            ring_size: size(header.ring_size_log2, RING_SIZES)?,
            buffer_size: size(header.buffer_size_log2, BUFFER_SIZES)?,
            max_in_flight: size(header.max_in_flight_log2, MAX_IN_FLIGHT_SIZES)?,
            receives: header.receives,
            max_message: header.max_message as usize,
            features: Features::from_le_bytes([header.features_low, features_middle, features_top]),
        };
        let max_data = if kind == Request { MAX_REQUEST_DATA } else { MAX_REPLY_DATA };
        let is_valid = data.len() <= max_data
            && params.buffer_size <= params.ring_size / 8
            && params.receives >= Params::MIN.receives;
        is_valid.then(|| Self {
            address: header.address,
            key: header.key,
            ..Self::new(kind, params, data)
        })
    }

    /// For a listener: fails unless this handshake is a request.
    pub(crate) fn into_request(self) -> Result<Self> {
        match self.kind {
            HandshakeKind::Request => Ok(self),
            _ => Err(Error::protocol("an answer in place of a request")),
        }
    }

    /// For a client: returns this handshake if it accepts `offer` and asks for no more than
    /// `offer`. Any other answer becomes its error.
    pub(crate) fn into_acceptance(self, offer: Params) -> Result<Self> {
        match self.kind {
            HandshakeKind::Accept if !offer.features.contains(self.params.features) => {
                Err(Error::protocol("a feature that was not offered"))
            }
            HandshakeKind::Accept if self.params.negotiate(offer) == self.params => Ok(self),
            HandshakeKind::Reject => Err(Error::rejected(&self.data)),
            HandshakeKind::Refuse => Err(self.into_refusal()),
            _ => Err(Error::protocol("an answer that does not match the request")),
        }
    }

    /// The client's error for a [`HandshakeKind::Refuse`].
    pub(crate) fn into_refusal(self) -> Error {
        let text = self.data.escape_ascii();
        match self.key {
            INCOMPATIBLE => Error::new(ErrorKind::Incompatible, text),
            DENIED => Error::new(ErrorKind::PermissionDenied, text),
            _ => Error::new(
                ErrorKind::Refused,
                format_args!("the listener could not take it: {text}"),
            ),
        }
    }

    /// Whether this is a refusal after which another back end might work.
    pub(crate) fn is_backend_refusal(&self) -> bool {
        self.kind == HandshakeKind::Refuse && self.key == BACKEND_FAILED
    }

    /// Whether this is how release 0.1.0 answers a step.
    pub(crate) fn knows_no_records(&self) -> bool {
        self.kind == HandshakeKind::Refuse && !self.params.features.contains(Features::RECORDS)
    }
}

/// Whether a connection that could not be set up because of `error` might be on another back end.
pub(crate) fn is_backend_failure(error: &Error) -> bool {
    use ErrorKind::{DeviceRemoved, LockedMemory, Other, ResourceLimit, Unavailable, Unreachable};
    let kinds = [DeviceRemoved, LockedMemory, Other, ResourceLimit, Unavailable, Unreachable];
    kinds.contains(&error.kind())
        || (error.kind() != ErrorKind::PeerLost && error.raw_os_error().is_some())
}

#[cfg(test)]
mod tests {
    use super::*;

    const GOLDEN: &[u8] = b"RWAY\x01\x00\x01\x03\x38\x30\x20\x10\x00\x7f\x00\x00\
        \x04\x03\x02\x01\x11\x0c\x18\x00\x30\x00\x00\x00\x00\x00\x00\x40hi\0";

    fn sample() -> Handshake {
        let params = Params {
            mode: RdmaMode::SendReceive,
            ring_size: 128 << 10,
            buffer_size: 4096,
            max_in_flight: 16 << 20,
            receives: 48,
            max_message: 1 << 30,
            features: Features::NONE,
        };
        let request = Handshake::new(HandshakeKind::Request, params, b"hi\0");
        Handshake { address: 0x7f00_1020_3038, key: 0x0102_0304, ..request }
    }

    #[test]
    fn a_long_refusal_loses_whole_words() {
        let sent =
            |text: &str| Handshake::refusal(&Error::new(ErrorKind::Other, text)).data.to_vec();
        let cause = "é".repeat((MAX_REPLY_DATA - 20) / 2) + " the limit is";
        assert_eq!(sent(&format!("{cause} 1048576")), format!("{cause} ...").as_bytes());
        assert_eq!(sent("short and whole"), b"short and whole");
    }

    #[test]
    fn a_handshake_keeps_its_released_bytes_and_ignores_padding() {
        assert_eq!(sample().encode(), GOLDEN);
        let padded = [GOLDEN, &[0; 21]].concat();
        assert_eq!(Handshake::decode(&padded).unwrap(), sample());
    }

    #[test]
    fn feature_bits_keep_their_places() {
        let encoded = |features| {
            let mut handshake = sample();
            handshake.params.features = features;
            assert_eq!(Handshake::decode(&handshake.encode()).unwrap(), handshake);
            handshake.encode()[20..28].to_vec()
        };
        assert_eq!(encoded(Features::CHUNK_RELEASE), b"\x11\x0c\x18\x01\x30\x00\x00\x00");
        assert_eq!(encoded(Features::RECORDS), b"\x11\x0c\x18\x02\x30\x00\x00\x00");
        assert_eq!(encoded(Features::LONG_ANSWER), b"\x11\x0c\x18\x10\x30\x00\x00\x00");
        let spread = Features::from_le_bytes([0x80, 0x02, 0x83]);
        assert_eq!(encoded(spread), b"\x11\x0c\x18\x80\x30\x00\x02\x83");
    }

    #[test]
    fn unknown_features_are_ignored_in_an_offer_and_an_error_in_an_answer() {
        let params = |features| Params { features, ..sample().params };
        let ours = params(Features::CHUNK_RELEASE);
        let newer = params(Features::from_le_bytes([0xff; 3]));
        let older = params(Features::NONE);
        assert_eq!(ours.negotiate(newer), ours);
        assert_eq!(ours.negotiate(older), older);

        let answer =
            |params| Handshake::new(HandshakeKind::Accept, params, b"").into_acceptance(ours);
        assert_eq!(answer(ours).unwrap().params, ours);
        assert_eq!(answer(older).unwrap().params, older);
        assert_eq!(answer(newer).unwrap_err().kind(), ErrorKind::Protocol);
    }

    #[test]
    fn the_answers_that_records_add_keep_their_bytes() {
        let sizes = b"\x0c\x09\x0c\x02\x08\0\0\0\0\0\0\0";
        let golden = [&b"RWAY\x01\x05\0\0"[..], &[0; 12], sizes].concat();
        assert_eq!(Handshake::without_params(HandshakeKind::Step, &[]).encode(), golden);

        let golden = [&b"RWAY\x01\x03\0\x02"[..], &[0; 8], &[1, 0, 0, 0], sizes, b"no"].concat();
        assert_eq!(Handshake::refusal(&Error::new(ErrorKind::Incompatible, "no")).encode(), golden);
        let error =
            Handshake::decode(&golden).unwrap().into_acceptance(sample().params).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Incompatible);
    }

    #[test]
    fn debug_shows_only_the_length_of_the_user_data() {
        assert!(format!("{:?}", sample()).ends_with("data: <3 bytes> }"));
    }

    #[test]
    fn another_version_is_named_beside_ours() {
        let error = Handshake::decode(b"RWAY\x07").unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Incompatible);
        assert!(error.to_string().contains("version 7") && error.to_string().contains("version 1"));
    }

    #[test]
    fn a_handshake_that_is_truncated_or_out_of_range_is_an_error() {
        for len in 0..GOLDEN.len() {
            assert_eq!(Handshake::decode(&GOLDEN[..len]).unwrap_err().kind(), ErrorKind::Protocol);
        }
        for (offset, byte) in [(5, 6), (6, 2), (7, 25), (20, 31), (20, 200), (21, 15), (24, 0)] {
            let mut bytes = [GOLDEN, &[0; 40]].concat();
            bytes[offset] = byte;
            assert_eq!(Handshake::decode(&bytes).unwrap_err().kind(), ErrorKind::Protocol);
        }
    }

    #[test]
    fn a_listener_cannot_raise_what_the_client_offered() {
        let offer = sample().params;
        let answer =
            |params| Handshake::new(HandshakeKind::Accept, params, b"").into_acceptance(offer);
        assert!(answer(Params { ring_size: 64 << 10, ..offer }).is_ok());
        assert!(answer(Params { ring_size: 256 << 10, ..offer }).is_err());
        assert!(answer(Params { mode: RdmaMode::WriteRing, ..offer }).is_err());
    }
}
