//! Records on RDMA, where a connection request is the only way to say anything before a queue pair is
//! accepted. They cross in fragments: one in each request, and one in its rejection.
//!
//! rdma_cm repeats a request whose rejection is lost, so a round that comes twice gets the same answer.

use super::field;
use super::handshake::{MAGIC, VERSION};
use super::named_features::NamedFeatures;
use super::records::Records;
use crate::error::{Error, Result};

/// In the place of a greeting's verdict. Release 0.1.0 refuses it as malformed.
const KIND: u8 = 6;
const HEADER_LEN: usize = 16;
/// What the 56 bytes of a request, and the 148 of a rejection, leave free.
const REQUEST_PAYLOAD: usize = 56 - HEADER_LEN;
const ANSWER_PAYLOAD: usize = 148 - HEADER_LEN;

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Fragment {
    pub(crate) round: u16,
    /// The listener's random number for the exchange. The first request has zero.
    pub(crate) ticket: u64,
    payload: Vec<u8>,
}

impl Fragment {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let (round, ticket) = (self.round.to_le_bytes(), self.ticket.to_le_bytes());
        [&MAGIC[..], &[VERSION, KIND], &round, &ticket, &self.payload].concat()
    }

    /// Gives `None` for anything else, such as a greeting.
    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let (header, payload) = bytes.split_at_checked(HEADER_LEN)?;
        (header[..4] == MAGIC && header[4..6] == [VERSION, KIND]).then(|| Self {
            round: u16::from_le_bytes(field(header, 6)),
            ticket: u64::from_le_bytes(field(header, 8)),
            payload: payload.to_vec(),
        })
    }
}

/// Piece number `index` of a block. Past the end it is empty.
fn piece(block: &[u8], index: usize, size: usize) -> Vec<u8> {
    block.chunks(size).nth(index).unwrap_or_default().to_vec()
}

/// Adds a piece of `size` bytes to `block`, and parses the block if that completes it.
fn add_piece(block: &mut Vec<u8>, piece: &[u8], size: usize) -> Result<Option<Records>> {
    // The transport pads a short piece with zeros, and so does this.
    block.extend(piece.iter().copied().chain(std::iter::repeat(0)).take(size));
    if block.len() < Records::expected_len(block)? {
        return Ok(None);
    }
    Records::decode(block).map(Some)
}

/// The client's side of one exchange.
pub(crate) struct ClientExchange {
    ours: Vec<u8>,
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

    pub(crate) fn request(&self) -> Fragment {
        let payload = piece(&self.ours, self.round.into(), REQUEST_PAYLOAD);
        Fragment { round: self.round, ticket: self.ticket, payload }
    }

    /// Takes the answer to `request`. Gives the listener's records after the last round.
    pub(crate) fn handle_answer(&mut self, answer: &Fragment) -> Result<Option<Records>> {
        if answer.round != self.round || (self.round > 0 && answer.ticket != self.ticket) {
            return Err(Error::protocol("an answer that does not match the request"));
        }
        self.ticket = answer.ticket;
        self.round += 1;
        if usize::from(self.round) * REQUEST_PAYLOAD < self.ours.len() {
            return Ok(None);
        }
        add_piece(&mut self.theirs, &answer.payload, ANSWER_PAYLOAD)
    }
}

/// The listener's side of one exchange.
#[derive(Default)]
pub(crate) struct ListenerExchange {
    received: Vec<u8>,
    /// The client's records once they are whole, and our block that answers them.
    complete: Option<(Records, Vec<u8>)>,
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
            if round == self.rounds_received()
                && let Some(theirs) =
                    add_piece(&mut self.received, &request.payload, REQUEST_PAYLOAD)?
            {
                let answer = Records::of(ours.shared_with(&theirs.features)).encode();
                self.complete = Some((theirs, answer));
            }
        }
        // Our block starts in the round in which the client's ends.
        let payload = match (&self.complete, (round + 1).checked_sub(self.rounds_received())) {
            (Some((_, answer)), Some(index)) => piece(answer, index, ANSWER_PAYLOAD),
            _ => Vec::new(),
        };
        Ok(Fragment { round: request.round, ticket, payload })
    }

    /// The client's records.
    pub(crate) fn finish(self) -> Result<Records> {
        let records = self.complete.map(|(theirs, _)| theirs);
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
    fn fragments_keep_their_bytes_and_are_no_greetings() {
        let request = ClientExchange::new(&Records::of(features(1, 7))).request();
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
        for (up, down) in (0..130).flat_map(|up| [0, 122, 123, 124, 300].map(|down| (up, down))) {
            let (offer, ours) = (Records::of(features(up, 1)), features(down, 2));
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
    fn a_skipped_round_or_a_strange_answer_is_an_error() {
        let ours = features(100, 0);
        let mut client = ClientExchange::new(&Records::of(ours.clone()));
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
