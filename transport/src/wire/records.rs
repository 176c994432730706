//! The block of type-length-value records that each end sends if both have
//! [`Features::RECORDS`](super::features::Features::RECORDS). Unknown types are skipped.

use super::handshake::MAX_REQUEST_DATA;
use super::named_features::{Feature, MAX_NAME, NamedFeatures, is_valid_name};
use super::user_data::UserData;
use crate::error::{Error, ErrorKind, Result};

/// The most bytes of records that a peer may send. It leaves later releases room for 4 KiB of user
/// data beside the features, and fits in a new socket's buffer.
pub(crate) const MAX_RECORDS: usize = 8 << 10;
/// The most bytes of records that one end's features may take. On RDMA that is 26 exchanges.
const MAX_FEATURE_RECORDS: usize = 1 << 10;

/// The block's length.
const PREFIX_LEN: usize = 2;
/// A record's type and length, then a feature's flags and the length of its name.
const FEATURE_OVERHEAD: usize = 6;

const FEATURE: u16 = 1;
const USER_DATA: u16 = 2;

/// In a feature's flags. Other bits are ignored.
const REQUIRED: u8 = 1;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Records {
    pub(crate) features: NamedFeatures,
    /// A client's user data on RDMA, where a ticket takes its place in the request.
    pub(crate) user_data: UserData,
}

impl Records {
    pub(crate) fn of(features: NamedFeatures) -> Self {
        Self { features, user_data: UserData::default() }
    }

    /// The features have passed [`check_features`], or come from `decode`.
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut records = Vec::new();
        for (name, feature) in self.features.iter() {
            let flags = if feature.required { REQUIRED } else { 0 };
            let value = [&[flags, name.len() as u8], name.as_bytes(), &feature.value].concat();
            push_record(&mut records, FEATURE, &value);
        }
        if !self.user_data.is_empty() {
            push_record(&mut records, USER_DATA, &self.user_data);
        }
        [&(records.len() as u16).to_le_bytes()[..], &records].concat()
    }

    /// The length of the block that starts with `start`, as far as that tells.
    pub(crate) fn expected_len(start: &[u8]) -> Result<usize> {
        let len = start.first_chunk().map_or(0, |len| usize::from(u16::from_le_bytes(*len)));
        if len > MAX_RECORDS {
            let what = format!("{len} bytes of records, and the limit is {MAX_RECORDS}");
            return Err(Error::protocol(what));
        }
        Ok(PREFIX_LEN + len)
    }

    /// Parses a block. Padding after it is ignored.
    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        let len = Self::expected_len(bytes)?;
        let parsed = bytes.get(PREFIX_LEN..len).and_then(Self::parse);
        parsed.ok_or_else(|| Error::protocol("a malformed record"))
    }

    fn parse(mut rest: &[u8]) -> Option<Self> {
        let mut records = Self::default();
        while !rest.is_empty() {
            let (kind, after_kind) = rest.split_first_chunk()?;
            let (len, after_len) = after_kind.split_first_chunk()?;
            let (value, next) = after_len.split_at_checked(u16::from_le_bytes(*len).into())?;
            match u16::from_le_bytes(*kind) {
                FEATURE => {
                    let (name, feature) = parse_feature(value)?;
                    if records.features.insert(name, feature).is_some() {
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
    records.extend(kind.to_le_bytes());
    records.extend((value.len() as u16).to_le_bytes());
    records.extend(value);
}

fn parse_feature(record: &[u8]) -> Option<(&str, Feature)> {
    let (&[flags, name_len], rest) = record.split_first_chunk()?;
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
    let len: usize =
        features.iter().map(|(name, ours)| FEATURE_OVERHEAD + name.len() + ours.value.len()).sum();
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
    fn records_that_are_cut_repeated_or_out_of_range_are_an_error() {
        let cut = (0..GOLDEN.len()).map(|len| GOLDEN[..len].to_vec());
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
        for bytes in cut.chain(wrong) {
            assert_eq!(Records::decode(&bytes).unwrap_err().kind(), ErrorKind::Protocol);
        }
        Records::decode(&block(&[&[0; MAX_RECORDS]])).unwrap();
    }
}
