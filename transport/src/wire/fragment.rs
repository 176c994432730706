//! The exchange of record blocks on RDMA.
//!
//! Before a queue pair is accepted, the only way to send anything is the private data of rdma_cm. So
//! the blocks are cut into fragments, and cross in *rounds*: the client sends one fragment in a
//! connection request, and the listener sends one in its rejection of that request.
//!
//! Invariant: a round that arrives twice gets the same answer, since rdma_cm repeats a request whose
//! rejection is lost.

use bytemuck::{Pod, Zeroable};

use super::handshake::{MAGIC, VERSION};
use super::layout::split_header;
use super::named_features::NamedFeatures;
use super::records::Records;
use crate::error::{Error, Result};

/// The value of `FragmentHeader::kind`: the next after the last `HandshakeKind`, which has the same
/// offset. Release 0.1.0 refuses it as a malformed handshake.
const KIND: u8 = 6;
/// What the header leaves of a request's 56 bytes of private data.
const REQUEST_PAYLOAD: usize = 56 - size_of::<FragmentHeader>();
/// What the header leaves of a rejection's 148 bytes of private data.
const ANSWER_PAYLOAD: usize = 148 - size_of::<FragmentHeader>();

/// The fixed part of a fragment, as it is on the wire.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct FragmentHeader {
    magic: [u8; 4],
    version: u8,
    kind: u8,
    round: u16,
    ticket: u64,
}

const _: () = assert!(size_of::<FragmentHeader>() == 16);

/// The private data of one request, or of its rejection.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Fragment {
    /// Counts the requests of an exchange from 0. An answer repeats its request's round.
    pub(crate) round: u16,
    /// The random number by which the listener finds the exchange. The first request has zero.
    pub(crate) ticket: u64,
    payload: Vec<u8>,
}

impl Fragment {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let Self { round, ticket, ref payload } = *self;
        let header = FragmentHeader { magic: MAGIC, version: VERSION, kind: KIND, round, ticket };
        [bytemuck::bytes_of(&header), payload].concat()
    }

    /// Parses a fragment. Returns `None` if `bytes` are anything else, such as a handshake.
    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let (header, payload) = split_header::<FragmentHeader>(bytes)?;
        if header.magic != MAGIC || header.version != VERSION || header.kind != KIND {
            return None;
        }
        Some(Self { round: header.round, ticket: header.ticket, payload: payload.to_vec() })
    }
}

/// Piece number `index` of a block that is cut into pieces of `size` bytes. Past the end it is
/// empty.
fn piece(block: &[u8], index: usize, size: usize) -> Vec<u8> {
    block.chunks(size).nth(index).unwrap_or_default().to_vec()
}

/// Adds a piece of `size` bytes to `block`, and parses the block if that completes it.
fn add_piece(block: &mut Vec<u8>, piece: &[u8], size: usize) -> Result<Option<Records>> {
    // rdma_cm pads private data with zeros, so a short piece is padded in the same way.
    block.extend(piece.iter().copied().chain(std::iter::repeat(0)).take(size));
    if block.len() < Records::expected_len(block)? {
        return Ok(None);
    }
    Records::decode(block).map(Some)
}

/// The client's side of one exchange.
pub(crate) struct ClientExchange {
    /// The client's block, encoded.
    ours: Vec<u8>,
    /// The part of the listener's block that has arrived.
    theirs: Vec<u8>,
    round: u16,
    ticket: u64,
}

impl ClientExchange {
    pub(crate) fn new(ours: &Records) -> Self {
        Self { ours: ours.encode(), theirs: Vec::new(), round: 0, ticket: 0 }
    }

    pub(crate) fn ticket(&self) -> u64 {
        self.ticket
    }

    /// The fragment to send in the current round.
    pub(crate) fn request(&self) -> Fragment {
        let payload = piece(&self.ours, self.round.into(), REQUEST_PAYLOAD);
        Fragment { round: self.round, ticket: self.ticket, payload }
    }

    /// Takes the answer to the current [`request`](Self::request). Returns the listener's records
    /// after the last round.
    pub(crate) fn handle_answer(&mut self, answer: &Fragment) -> Result<Option<Records>> {
        if answer.round != self.round || (self.round > 0 && answer.ticket != self.ticket) {
            return Err(Error::protocol("an answer that does not match the request"));
        }
        self.ticket = answer.ticket;
        self.round += 1;
        // The listener's block starts only in the round in which the client's block ends.
        if usize::from(self.round) * REQUEST_PAYLOAD < self.ours.len() {
            return Ok(None);
        }
        add_piece(&mut self.theirs, &answer.payload, ANSWER_PAYLOAD)
    }
}

/// The listener's side of one exchange.
#[derive(Default)]
pub(crate) struct ListenerExchange {
    /// The part of the client's block that has arrived.
    received: Vec<u8>,
    /// Set once the client's block is whole.
    complete: Option<CompleteExchange>,
}

struct CompleteExchange {
    client_records: Records,
    /// The listener's block that answers `client_records`, encoded.
    answer: Vec<u8>,
}

impl ListenerExchange {
    /// Answers one request for a listener that has the features `ours`. An error ends the exchange.
    pub(crate) fn handle_request(
        &mut self,
        request: &Fragment,
        ticket: u64,
        ours: &NamedFeatures,
    ) -> Result<Fragment> {
        let round = usize::from(request.round);
        if self.complete.is_none() {
            if round > self.rounds_received() {
                return Err(Error::protocol("a fragment out of order"));
            }
            // An earlier round is a repeat, whose payload has been added already.
            if round == self.rounds_received() {
                let parsed = add_piece(&mut self.received, &request.payload, REQUEST_PAYLOAD)?;
                if let Some(client_records) = parsed {
                    let answer =
                        Records::with_features(ours.shared_with(&client_records.features)).encode();
                    self.complete = Some(CompleteExchange { client_records, answer });
                }
            }
        }
        // The listener's block starts in the round in which the client's block ends.
        let answer_index = (round + 1).checked_sub(self.rounds_received());
        let payload = match (&self.complete, answer_index) {
            (Some(complete), Some(index)) => piece(&complete.answer, index, ANSWER_PAYLOAD),
            _ => Vec::new(),
        };
        Ok(Fragment { round: request.round, ticket, payload })
    }

    /// Returns the client's records, or fails if they are not complete.
    pub(crate) fn finish(self) -> Result<Records> {
        let records = self.complete.map(|complete| complete.client_records);
        records.ok_or_else(|| Error::protocol("a request before all of its records"))
    }

    fn rounds_received(&self) -> usize {
        self.received.len() / REQUEST_PAYLOAD
    }
}

#[cfg(test)]
mod tests {
    use super::super::handshake::Handshake;
    use super::super::named_features::Feature;
    use super::*;

    fn features(len: usize, byte: u8) -> NamedFeatures {
        let mut features = NamedFeatures::default();
        features.insert("f", Feature { value: vec![byte; len][..].into(), required: false });
        features
    }

    #[test]
    fn fragments_keep_their_bytes_and_do_not_parse_as_handshakes() {
        let request = ClientExchange::new(&Records::with_features(features(1, 7))).request();
        let golden = b"RWAY\x01\x06\0\0\0\0\0\0\0\0\0\0\x08\x00\x01\x00\x04\x00\x00\x01f\x07";
        assert_eq!(request.encode(), golden);
        assert!(Handshake::decode(&[&golden[..], &[0; 30]].concat()).is_err());

        let mut listener = ListenerExchange::default();
        let answer = listener.handle_request(&request, 0x0102, &features(0, 0)).unwrap();
        let golden = b"RWAY\x01\x06\0\0\x02\x01\0\0\0\0\0\0\x07\x00\x01\x00\x03\x00\x00\x01f";
        assert_eq!(answer.encode(), golden);
        assert_eq!(Fragment { round: 0x0304, ..answer }.encode()[6..8], [4, 3]);
    }

    #[test]
    fn blocks_of_every_length_cross_although_each_request_comes_twice() {
        for (client_len, listener_len) in (0..130).flat_map(|client_len| {
            [0, 122, 123, 124, 300].map(|listener_len| (client_len, listener_len))
        }) {
            let offer = Records::with_features(features(client_len, 1));
            let ours = features(listener_len, 2);
            let mut client = ClientExchange::new(&offer);
            let mut listener = ListenerExchange::default();
            let theirs = loop {
                let request = Fragment::decode(&client.request().encode()).unwrap();
                let answer = listener.handle_request(&request, 9, &ours).unwrap();
                assert!(answer == listener.handle_request(&request, 9, &ours).unwrap());
                assert!(request.encode().len() <= 56 && answer.encode().len() <= 148);
                if let Some(theirs) = client.handle_answer(&answer).unwrap() {
                    break theirs;
                }
            };
            assert_eq!(theirs.features, ours);
            assert_eq!(listener.finish().unwrap(), offer);
        }
    }

    #[test]
    fn a_skipped_round_or_a_mismatched_answer_is_an_error() {
        let ours = features(100, 0);
        let mut client = ClientExchange::new(&Records::with_features(ours.clone()));
        let mut listener = ListenerExchange::default();
        let first = listener.handle_request(&client.request(), 9, &ours).unwrap();
        assert!(client.handle_answer(&first).unwrap().is_none());
        assert!(client.handle_answer(&first).is_err());
        assert!(client.handle_answer(&Fragment { round: 1, ticket: 8, ..first }).is_err());
        let skipping = Fragment { round: 2, ..client.request() };
        assert!(listener.handle_request(&skipping, 9, &ours).is_err());
        assert!(listener.finish().is_err());
    }
}
