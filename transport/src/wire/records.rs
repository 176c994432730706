//! The block of type-length-value records that each end sends if both have
//! [`Features::RECORDS`](super::features::Features::RECORDS). Unknown types are skipped.

use bytemuck::{Pod, Zeroable, bytes_of};

use super::handshake::MAX_REQUEST_DATA;
use super::layout::split_header;
use super::named_features::{Feature, MAX_NAME, NamedFeatures, is_valid_name};
use super::user_data::UserData;
use crate::error::{Error, ErrorKind, Result};

/// The most bytes of records that a peer may send. It leaves later releases room for 4 KiB of user
/// data beside the features, and fits in a new socket's buffer.
pub(crate) const MAX_RECORDS: usize = 8 << 10;
/// The most bytes of records that one end's features may take. On RDMA that is 26 rounds.
const MAX_FEATURE_RECORDS: usize = 1 << 10;

/// The bytes that a feature takes beside its name and value.
const FEATURE_OVERHEAD: usize = size_of::<RecordHeader>() + size_of::<FeatureHeader>();

// The values of `RecordHeader::kind`.
const FEATURE: u16 = 1;
const USER_DATA: u16 = 2;

/// In `FeatureHeader::flags`. Other bits are ignored.
const REQUIRED: u8 = 1;

/// Starts a block. The records follow, with no alignment.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct BlockHeader {
    records_len: u16,
}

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

const _: () = assert!(size_of::<BlockHeader>() == 2);
const _: () = assert!(size_of::<RecordHeader>() == 4);
const _: () = assert!(size_of::<FeatureHeader>() == 2);

/// One block, decoded.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Records {
    pub(crate) features: NamedFeatures,
    /// A client's user data on RDMA, where the final request carries the exchange's ticket in place
    /// of user data.
    pub(crate) user_data: UserData,
}

impl Records {
    pub(crate) fn with_features(features: NamedFeatures) -> Self {
        Self { features, user_data: UserData::default() }
    }

    /// The features must have passed [`check_features`], or come from `decode`, so that every
    /// length fits its field.
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut records = Vec::new();
        for (name, feature) in self.features.iter() {
            let flags = if feature.required { REQUIRED } else { 0 };
            let header = FeatureHeader { flags, name_len: name.len() as u8 };
            let value = [bytes_of(&header), name.as_bytes(), &feature.value].concat();
            push_record(&mut records, FEATURE, &value);
        }
        if !self.user_data.is_empty() {
            push_record(&mut records, USER_DATA, &self.user_data);
        }
        let header = BlockHeader { records_len: records.len() as u16 };
        [bytes_of(&header), &records].concat()
    }

    /// The length of the block that begins with `start`, or of an empty block if `start` is too
    /// short to tell.
    pub(crate) fn expected_len(start: &[u8]) -> Result<usize> {
        let len =
            split_header::<BlockHeader>(start).map_or(0, |(header, _)| header.records_len.into());
        if len > MAX_RECORDS {
            let what = format!("{len} bytes of records, and the limit is {MAX_RECORDS}");
            return Err(Error::protocol(what));
        }
        Ok(size_of::<BlockHeader>() + len)
    }

    /// Parses a block. Padding after it is ignored.
    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        let len = Self::expected_len(bytes)?;
        let parsed = bytes.get(size_of::<BlockHeader>()..len).and_then(Self::parse);
        parsed.ok_or_else(|| Error::protocol("a malformed record"))
    }

    fn parse(mut rest: &[u8]) -> Option<Self> {
        let mut records = Self::default();
        while !rest.is_empty() {
            let (header, after_header) = split_header::<RecordHeader>(rest)?;
            let (value, next) = after_header.split_at_checked(header.value_len.into())?;
            match header.kind {
                FEATURE => {
                    let (name, feature) = parse_feature(value)?;
                    let duplicate = records.features.insert(name, feature);
                    if duplicate.is_some() {
                        return None;
                    }
                }
                USER_DATA => {
                    if value.len() > MAX_REQUEST_DATA || !records.user_data.is_empty() {
                        return None;
                    }
                    records.user_data = value.into();
                }
                _ => {}
            }
            rest = next;
        }
        Some(records)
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
    use super::*;

    const GOLDEN: &[u8] = b"\x19\x00\
        \x01\x00\x05\x00\x00\x03a.b\
        \x01\x00\x06\x00\x01\x03rpc\x02\
        \x02\x00\x02\x00hi";

    fn sample() -> Records {
        let mut features = NamedFeatures::default();
        features.insert("rpc", Feature { value: [2][..].into(), required: true });
        features.insert("a.b", Feature { value: UserData::default(), required: false });
        Records { features, user_data: b"hi"[..].into() }
    }

    fn block(records: &[&[u8]]) -> Vec<u8> {
        let records = records.concat();
        [&(records.len() as u16).to_le_bytes()[..], &records].concat()
    }

    #[test]
    fn records_keep_their_bytes_and_ignore_padding() {
        assert_eq!(sample().encode(), GOLDEN);
        assert_eq!(Records::decode(&[GOLDEN, &[0; 9]].concat()).unwrap(), sample());
        assert_eq!(Records::default().encode(), [0, 0]);
    }

    #[test]
    fn unknown_types_and_flags_are_skipped() {
        let mut known = GOLDEN[2..].to_vec();
        known[4] = 0xfe;
        let bytes = block(&[b"\x00\x00\x00\x00", &known, b"\x01\x01\x03\x00new"]);
        assert_eq!(Records::decode(&bytes).unwrap(), sample());
    }

    #[test]
    fn records_that_are_truncated_repeated_or_out_of_range_are_an_error() {
        let truncated = (0..GOLDEN.len()).map(|len| GOLDEN[..len].to_vec());
        let wrong = [
            block(&[b"\x09\x00\x05\x00four"]),
            block(&[b"\x09\x00\x00"]),
            block(&[b"\x01\x00\x02\x00\x00\x00"]),
            block(&[b"\x01\x00\x03\x00\x00\x02a"]),
            block(&[b"\x01\x00\x03\x00\x00\x01\n"]),
            block(&[b"\x01\x00\x03\x00\x00\x01a", b"\x01\x00\x03\x00\x00\x01a"]),
            block(&[b"\x02\x00\x01\x00a", b"\x02\x00\x01\x00b"]),
            block(&[b"\x02\x00\x19\x00", &[0; 25]]),
            block(&[&[0; MAX_RECORDS + 4]]),
        ];
        for bytes in truncated.chain(wrong) {
            assert_eq!(Records::decode(&bytes).unwrap_err().kind(), ErrorKind::Protocol);
        }
        Records::decode(&block(&[&[0; MAX_RECORDS]])).unwrap();
    }
}
