//! The type-length-value records that the two ends exchange before a client's request. Each step of
//! that exchange is one block of records from each end. Unknown types are skipped.

use bytemuck::{Pod, Zeroable, bytes_of};

use super::handshake::MAX_USER_DATA;
use super::health::Health;
use super::layout::split_header;
use super::named_features::{Feature, MAX_NAME, NamedFeatures, is_valid_name};
use super::offer::{Nonce, Offer, PassedOver, decode_backend, encode_backend};
use super::user_data::UserData;
use crate::address::Backend;
use crate::error::{Error, ErrorKind, Result};

/// The most bytes of records that one end's features may take. On RDMA that is 26 rounds.
const MAX_FEATURE_RECORDS: usize = 1 << 10;

/// The bytes that a feature takes beside its name and value.
const FEATURE_OVERHEAD: usize = size_of::<RecordHeader>() + size_of::<FeatureHeader>();

// The values of `RecordHeader::kind`.
const FEATURE: u16 = 1;
const USER_DATA: u16 = 2;
const NONCE: u16 = 3;
const WANTED_OFFER: u16 = 4;
const OFFER: u16 = 5;
const PASSED_OVER: u16 = 6;
const TOKEN: u16 = 7;
const PING: u16 = 8;
const HEALTH: u16 = 9;

/// In `FeatureHeader::flags`. Other bits are ignored.
const REQUIRED: u8 = 1;

/// Starts a record. The value follows.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RecordHeader {
    kind: u16,
    value_len: u16,
}

/// Starts the value of a [`FEATURE`] record. The name follows, and then the feature's own value.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct FeatureHeader {
    flags: u8,
    name_len: u8,
}

const _: () = assert!(size_of::<RecordHeader>() == 4);
const _: () = assert!(size_of::<FeatureHeader>() == 2);

/// One block, decoded.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Records {
    pub(crate) features: NamedFeatures,
    /// A client's user data. Its request then has none.
    pub(crate) user_data: Option<UserData>,
    /// This end has a secret, and this is its part of the challenge.
    pub(crate) nonce: Option<Nonce>,
    /// The back end for which a client wants an `offer`.
    pub(crate) wanted_offer: Option<Backend>,
    pub(crate) offer: Option<Offer>,
    /// From a client, the back ends that it has given up. From a listener, why it makes no offer.
    pub(crate) passed_over: Vec<PassedOver>,
    /// One of the two tokens of an offer, at the side listener.
    pub(crate) token: Option<Nonce>,
    /// A client wants the listener's `health`.
    pub(crate) is_ping: bool,
    pub(crate) health: Option<Health>,
}

impl Records {
    /// The features and the user data must have been checked, or come from `decode`, so that every
    /// length fits its field.
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut records = Vec::new();
        for (name, feature) in self.features.iter() {
            let flags = if feature.required { REQUIRED } else { 0 };
            let header = FeatureHeader { flags, name_len: name.len() as u8 };
            let value = [bytes_of(&header), name.as_bytes(), &feature.value].concat();
            push_record(&mut records, FEATURE, &value);
        }
        for (kind, value) in [
            (USER_DATA, self.user_data.as_deref().map(Vec::from)),
            (NONCE, self.nonce.map(Vec::from)),
            (WANTED_OFFER, self.wanted_offer.map(|backend| vec![encode_backend(backend)])),
            (OFFER, self.offer.as_ref().map(Offer::encode)),
            (TOKEN, self.token.map(Vec::from)),
            (PING, self.is_ping.then(Vec::new)),
            (HEALTH, self.health.as_ref().map(Health::encode)),
        ] {
            if let Some(value) = value {
                push_record(&mut records, kind, &value);
            }
        }
        for passed_over in &self.passed_over {
            push_record(&mut records, PASSED_OVER, &passed_over.encode());
        }
        records
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        Self::parse(bytes).ok_or_else(|| Error::protocol("a malformed record"))
    }

    fn parse(mut rest: &[u8]) -> Option<Self> {
        let mut records = Self::default();
        while !rest.is_empty() {
            let (header, after_header) = split_header::<RecordHeader>(rest)?;
            let (value, next) = after_header.split_at_checked(header.value_len.into())?;
            let is_repeated = records.insert(header.kind, value)?;
            if is_repeated {
                return None;
            }
            rest = next;
        }
        Some(records)
    }

    /// Returns whether the record repeats an earlier one, or `None` if it is malformed. One that names an
    /// unknown back end is skipped.
    fn insert(&mut self, kind: u16, value: &[u8]) -> Option<bool> {
        Some(match kind {
            FEATURE => {
                let (name, feature) = parse_feature(value)?;
                self.features.insert(name, feature).is_some()
            }
            USER_DATA if value.len() > MAX_USER_DATA => return None,
            USER_DATA => self.user_data.replace(value.into()).is_some(),
            NONCE => self.nonce.replace(value.try_into().ok()?).is_some(),
            WANTED_OFFER => decode_backend(*value.first()?)
                .is_some_and(|backend| self.wanted_offer.replace(backend).is_some()),
            OFFER => self.offer.replace(Offer::decode(value)?).is_some(),
            PASSED_OVER => PassedOver::decode(value).is_some_and(|new| {
                let is_repeated = self.passed_over.iter().any(|old| old.backend == new.backend);
                self.passed_over.push(new);
                is_repeated
            }),
            TOKEN => self.token.replace(value.try_into().ok()?).is_some(),
            PING => std::mem::replace(&mut self.is_ping, true),
            HEALTH => self.health.replace(Health::decode(value)?).is_some(),
            _ => false,
        })
    }
}

fn push_record(records: &mut Vec<u8>, kind: u16, value: &[u8]) {
    records.extend(bytes_of(&RecordHeader { kind, value_len: value.len() as u16 }));
    records.extend(value);
}

fn parse_feature(record: &[u8]) -> Option<(&str, Feature)> {
    let (FeatureHeader { flags, name_len }, rest) = split_header(record)?;
    let (name, value) = rest.split_at_checked(name_len.into())?;
    let name = str::from_utf8(name).ok().filter(|name| is_valid_name(name))?;
    Some((name, Feature { value: value.into(), required: flags & REQUIRED != 0 }))
}

/// Checks that this end's own features can be sent.
pub(crate) fn check_features(features: &NamedFeatures) -> Result<()> {
    if let Some((name, _)) = features.iter().find(|(name, _)| !is_valid_name(name)) {
        return Err(Error::invalid(format_args!(
            "{name:?} is not a feature's name; use 1 to {MAX_NAME} ASCII letters, digits, and - _ . /"
        )));
    }
    let len: usize = features
        .iter()
        .map(|(name, feature)| FEATURE_OVERHEAD + name.len() + feature.value.len())
        .sum();
    if len > MAX_FEATURE_RECORDS {
        let text = format!(
            "the features take {len} bytes, counting {FEATURE_OVERHEAD} for each beside its name and \
             value, and the limit is {MAX_FEATURE_RECORDS}; send the rest as a message"
        );
        return Err(Error::new(ErrorKind::TooLarge, text));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const GOLDEN: &[u8] = b"\
        \x01\x00\x05\x00\x00\x03a.b\
        \x01\x00\x06\x00\x01\x03rpc\x02\
        \x02\x00\x02\x00hi\
        \x03\x00\x10\x00nnnnnnnnnnnnnnnn\
        \x04\x00\x01\x00\x02\
        \x07\x00\x10\x00tttttttttttttttt\
        \x08\x00\x00\x00\
        \x09\x00\x10\x00\x03\0\0\0\0\0\0\0\xe8\x03\0\0\0\0\0\0\
        \x06\x00\x04\x00\x01far";

    fn sample() -> Records {
        let mut features = NamedFeatures::default();
        features.insert("rpc", Feature { value: [2][..].into(), required: true });
        features.insert("a.b", Feature { value: UserData::default(), required: false });
        Records {
            features,
            user_data: Some(b"hi"[..].into()),
            nonce: Some([b'n'; 16]),
            wanted_offer: Some(Backend::Rdma),
            offer: None,
            passed_over: vec![PassedOver::new(Backend::Shm, "far")],
            token: Some([b't'; 16]),
            is_ping: true,
            health: Some(Health { waiting_requests: 3, longest_wait: Duration::from_millis(1) }),
        }
    }

    #[test]
    fn records_keep_their_bytes() {
        assert_eq!(sample().encode(), GOLDEN);
        assert_eq!(Records::decode(GOLDEN).unwrap(), sample());
        assert_eq!(Records::default().encode(), []);
    }

    #[test]
    fn unknown_types_flags_and_back_ends_are_skipped() {
        let mut known = GOLDEN.to_vec();
        known[4] = 0xfe;
        let unknown = b"\x01\x01\x03\x00new\x04\x00\x01\x00\x09\x06\x00\x02\x00\x09x";
        let bytes = [&b"\x00\x00\x00\x00"[..], &known, unknown].concat();
        assert_eq!(Records::decode(&bytes).unwrap(), sample());
    }

    #[test]
    fn records_that_are_truncated_repeated_or_out_of_range_are_an_error() {
        let too_long = [&b"\x02\x00\x01\x10"[..], &[0; MAX_USER_DATA + 1]].concat();
        for bytes in [
            &GOLDEN[..GOLDEN.len() - 1],
            b"\x0f\x00\x05\x00four",
            b"\x0f\x00\x00",
            b"\x01\x00\x02\x00\x00\x00",
            b"\x01\x00\x03\x00\x00\x02a",
            b"\x01\x00\x03\x00\x00\x01\n",
            b"\x01\x00\x03\x00\x00\x01a\x01\x00\x03\x00\x00\x01a",
            b"\x02\x00\x01\x00a\x02\x00\x01\x00b",
            b"\x03\x00\x01\x00n",
            b"\x06\x00\x01\x00\x01\x06\x00\x01\x00\x01",
            b"\x09\x00\x01\x00\x00",
            &too_long,
        ] {
            assert_eq!(Records::decode(bytes).unwrap_err().kind(), ErrorKind::Protocol);
        }
    }
}
