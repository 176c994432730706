//! RPC messages that are made and read by hand, as docs/rpc-protocol.md lays them out.

use ringway::{Address, Connection};
use ringway_tests::{HANG_TIMEOUT, Target};

use crate::service::options;

pub(crate) const CALL: u8 = 1;
pub(crate) const REPLY: u8 = 4;
pub(crate) const FAILURE: u8 = 5;
pub(crate) const METADATA: u8 = 8;
pub(crate) const OPEN: u8 = 9;
pub(crate) const ITEMS: u8 = 10;
pub(crate) const ITEM_ATTACHMENT: u8 = 11;
pub(crate) const CREDIT: u8 = 12;
pub(crate) const END: u8 = 13;

pub(crate) const STATUS_TOO_LARGE: u16 = 5;
pub(crate) const STATUS_OVERLOADED: u16 = 7;

pub(crate) fn message(version: u8, kind: u8, code: u16, id: u64, body: &[u8]) -> Vec<u8> {
    [&[version, kind][..], &code.to_le_bytes(), &[0; 4], &id.to_le_bytes(), body].concat()
}

pub(crate) fn with_detail(mut message: Vec<u8>, detail: u32) -> Vec<u8> {
    message[4..8].copy_from_slice(&detail.to_le_bytes());
    message
}

/// An item, or a name or a value of metadata.
pub(crate) fn field(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_le_bytes(), bytes].concat()
}

/// A connection on which streams and metadata are agreed.
pub(crate) fn connect(t: &Target, address: &Address) -> Connection {
    Connection::connect_with(address, &options(t).connection_config()).unwrap()
}

/// The kind, the code and the id of the next message.
#[track_caller]
pub(crate) fn next_header(conn: &mut Connection) -> (u8, u16, u64) {
    let message = conn.recv_timeout(HANG_TIMEOUT).unwrap().unwrap();
    let code = u16::from_le_bytes([message[2], message[3]]);
    (message[1], code, u64::from_le_bytes(*message[8..].first_chunk().unwrap()))
}
