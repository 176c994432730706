//! The exchange of blocks on RDMA.
//!
//! Before a queue pair is accepted, the only way to send anything is the private data of rdma_cm. So
//! the blocks are cut into fragments, and cross in *rounds*: the client sends one fragment in a
//! connection request, and the listener sends one in its rejection of that request.
//!
//! Invariant: a round that arrives twice gets the same answer, since rdma_cm repeats a request whose
//! rejection is lost.

use bytemuck::{Pod, Zeroable};

use super::block;
use super::handshake::{MAGIC, VERSION};
use super::layout::split_header;
use crate::error::{Error, Result};

/// The value of `FragmentHeader::kind`: one that no `HandshakeKind` has, which is at the same
/// offset. Release 0.1.0 refuses it as a malformed handshake.
const KIND: u8 = 6;
/// What the header leaves of a request's 56 bytes of private data.
const REQUEST_PAYLOAD: usize = 56 - size_of::<FragmentHeader>();
/// What the header leaves of a rejection's 148 bytes of private data.
const ANSWER_PAYLOAD: usize = 148 - size_of::<FragmentHeader>();

/// Round 0 would start a new exchange if the listener no longer had the block.
const FIRST_FETCH_ROUND: u16 = 1;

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
    /// The random number by which the listener finds the exchange.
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

/// Takes the next piece of at most `size` bytes off the front of `block`.
fn take_piece(block: &mut Vec<u8>, size: usize) -> Vec<u8> {
    block.drain(..size.min(block.len())).collect()
}

/// Adds a piece of `size` bytes to `block`. If that completes the block, empties it and returns its payload.
fn add_piece(block: &mut Vec<u8>, piece: &[u8], size: usize) -> Result<Option<Vec<u8>>> {
    // rdma_cm pads private data with zeros, so a short piece is padded in the same way.
    block.extend(piece.iter().copied().chain(std::iter::repeat(0)).take(size));
    let payload = block::payload(block)?.map(Vec::from);
    if payload.is_some() {
        block.clear();
    }
    Ok(payload)
}

/// The client's side of one exchange.
pub(crate) struct ClientExchange {
    /// The part of the client's block that has not been sent.
    outgoing: Vec<u8>,
    /// The part of the listener's block that has arrived.
    incoming: Vec<u8>,
    round: u16,
    ticket: u64,
}

impl ClientExchange {
    /// `ticket` must be unguessable, or another client could present it.
    pub(crate) fn new(ticket: u64) -> Self {
        Self { outgoing: Vec::new(), incoming: Vec::new(), round: 0, ticket }
    }

    /// An exchange that only fetches the block of [`ListenerExchange::with_answer`].
    pub(crate) fn fetching(ticket: u64) -> Self {
        Self { round: FIRST_FETCH_ROUND, ..Self::new(ticket) }
    }

    pub(crate) fn ticket(&self) -> u64 {
        self.ticket
    }

    /// Starts a step. The last one must have ended.
    pub(crate) fn send(&mut self, payload: &[u8]) {
        self.outgoing = block::encode(payload);
    }

    /// The fragment to send in the next round.
    pub(crate) fn next_request(&mut self) -> Fragment {
        let payload = take_piece(&mut self.outgoing, REQUEST_PAYLOAD);
        Fragment { round: self.round, ticket: self.ticket, payload }
    }

    /// Takes the answer to the last request. Returns the payload of the listener's block when the step ends.
    pub(crate) fn handle_answer(&mut self, answer: &Fragment) -> Result<Option<Vec<u8>>> {
        if answer.round != self.round || answer.ticket != self.ticket {
            return Err(Error::protocol("an answer that does not match the request"));
        }
        self.round = self.round.wrapping_add(1);
        // The listener's block starts only in the round in which the client's block ends.
        if !self.outgoing.is_empty() {
            return Ok(None);
        }
        add_piece(&mut self.incoming, &answer.payload, ANSWER_PAYLOAD)
    }
}

/// The listener's side of one exchange.
#[derive(Default)]
pub(crate) struct ListenerExchange {
    /// The part of the client's block that has arrived.
    incoming: Vec<u8>,
    /// The part of the listener's block that has not been sent.
    outgoing: Vec<u8>,
    next_round: u16,
    last_piece: Vec<u8>,
}

impl ListenerExchange {
    /// An exchange that starts with a block of the listener's.
    pub(crate) fn with_answer(payload: &[u8]) -> Self {
        Self { outgoing: block::encode(payload), next_round: FIRST_FETCH_ROUND, ..Self::default() }
    }

    /// Answers one request. `answer_block` gets the payload of each block of the client, and returns that
    /// of the listener's. An error ends the exchange.
    pub(crate) fn handle_request(
        &mut self,
        request: &Fragment,
        answer_block: impl FnOnce(&[u8]) -> Result<Vec<u8>>,
    ) -> Result<Fragment> {
        if request.round > self.next_round {
            return Err(Error::protocol("a fragment out of order"));
        }
        // An earlier round is a repeat. Only the answer to the latest can still be awaited.
        if request.round == self.next_round {
            if self.outgoing.is_empty()
                && let Some(payload) =
                    add_piece(&mut self.incoming, &request.payload, REQUEST_PAYLOAD)?
            {
                self.outgoing = block::encode(&answer_block(&payload)?);
            }
            self.last_piece = take_piece(&mut self.outgoing, ANSWER_PAYLOAD);
            self.next_round = self.next_round.wrapping_add(1);
        }
        Ok(Fragment { payload: self.last_piece.clone(), ..*request })
    }

    /// Whether a step has begun and has not ended.
    pub(crate) fn is_in_step(&self) -> bool {
        !self.incoming.is_empty() || !self.outgoing.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::super::handshake::Handshake;
    use super::*;

    #[test]
    fn fragments_keep_their_bytes_and_do_not_parse_as_handshakes() {
        let mut client = ClientExchange::new(0x0102);
        client.send(b"ask");
        let request = client.next_request();
        let golden = b"RWAY\x01\x06\0\0\x02\x01\0\0\0\0\0\0\x03\x00ask";
        assert_eq!(request.encode(), golden);
        assert!(Handshake::decode(&[&golden[..], &[0; 30]].concat()).is_err());

        let mut listener = ListenerExchange::default();
        let answer = listener.handle_request(&request, |_| Ok(b"ok".into())).unwrap();
        assert_eq!(answer.encode(), b"RWAY\x01\x06\0\0\x02\x01\0\0\0\0\0\0\x02\x00ok");
        assert_eq!(Fragment { round: 0x0304, ..answer }.encode()[6..8], [4, 3]);
    }

    #[test]
    fn blocks_of_every_length_cross_although_each_request_comes_twice() {
        for listener_len in [0, 129, 130, 131, 300] {
            let mut client = ClientExchange::new(9);
            let mut listener = ListenerExchange::default();
            for client_len in 0..130 {
                client.send(&vec![1; client_len]);
                let mut received = Vec::new();
                let answered = loop {
                    let request = Fragment::decode(&client.next_request().encode()).unwrap();
                    let mut answer_block = |payload: &[u8]| {
                        received.push(payload.to_vec());
                        Ok(vec![2; listener_len])
                    };
                    let answer = listener.handle_request(&request, &mut answer_block).unwrap();
                    assert!(answer == listener.handle_request(&request, answer_block).unwrap());
                    assert!(request.encode().len() <= 56 && answer.encode().len() <= 148);
                    if let Some(answered) = client.handle_answer(&answer).unwrap() {
                        break answered;
                    }
                    assert!(listener.is_in_step());
                };
                assert_eq!(
                    (received, answered),
                    (vec![vec![1; client_len]], vec![2; listener_len])
                );
                assert!(!listener.is_in_step());
            }
        }
    }

    #[test]
    fn a_skipped_round_or_a_mismatched_answer_is_an_error() {
        let mut client = ClientExchange::new(9);
        client.send(&[0; 100]);
        let mut listener = ListenerExchange::default();
        let first = listener.handle_request(&client.next_request(), |_| unreachable!()).unwrap();
        assert!(client.handle_answer(&first).unwrap().is_none());
        assert!(client.handle_answer(&first).is_err());
        assert!(client.handle_answer(&Fragment { round: 1, ticket: 8, ..first }).is_err());
        let skipping = Fragment { round: 2, ..client.next_request() };
        assert!(listener.handle_request(&skipping, |_| unreachable!()).is_err());
    }
}
