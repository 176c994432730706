//! The bytes that wait to be written: encoded records, and between them payloads that stay in their regions.

use std::collections::VecDeque;

use crate::sys::linux::gather::{IoVec, MAX_PARTS};
use crate::sys::region::Span;
use crate::wire::one_sided::Record;

/// Further records are appended to a piece until it has this many bytes.
const MAX_SHARED_PIECE: usize = 64 << 10;

/// No piece is empty.
enum Piece {
    Records { bytes: Vec<u8>, written: usize },
    Payload(Span),
}

impl Piece {
    fn remaining(&self) -> usize {
        match self {
            Self::Records { bytes, written } => bytes.len() - written,
            Self::Payload(span) => span.remaining(),
        }
    }
}

#[derive(Default)]
pub(in crate::rma) struct Outbox {
    pieces: VecDeque<Piece>,
    len: usize,
}

impl Outbox {
    /// The bytes that wait.
    pub(in crate::rma) fn len(&self) -> usize {
        self.len
    }

    pub(in crate::rma) fn push(&mut self, record: &Record) {
        if let Some(Piece::Records { bytes, .. }) = self.pieces.back_mut()
            && bytes.len() < MAX_SHARED_PIECE
        {
            let before = bytes.len();
            record.encode(bytes);
            self.len += bytes.len() - before;
            return;
        }
        let mut bytes = Vec::new();
        record.encode(&mut bytes);
        self.len += bytes.len();
        self.pieces.push_back(Piece::Records { bytes, written: 0 });
    }

    /// `payload` is not empty.
    pub(in crate::rma) fn push_with_payload(&mut self, record: &Record, payload: Span) {
        self.push(record);
        self.len += payload.remaining();
        self.pieces.push_back(Piece::Payload(payload));
    }

    /// The next bytes, in as many parts as one system call takes. `advance` passes them.
    pub(super) fn parts(&self) -> Vec<IoVec<'_>> {
        let mut parts = Vec::new();
        for piece in &self.pieces {
            match piece {
                Piece::Records { bytes, written } => {
                    parts.push(IoVec::from_slice(&bytes[*written..]));
                }
                Piece::Payload(span) => parts.extend(span.sources().take(MAX_PARTS - parts.len())),
            }
            if parts.len() == MAX_PARTS {
                break;
            }
        }
        parts
    }

    pub(super) fn advance(&mut self, len: usize) {
        self.consume(len, |piece, _, len| match piece {
            Piece::Records { written, .. } => *written += len,
            Piece::Payload(span) => span.advance(len),
        });
    }

    /// Fills `to` with the next bytes, of which there are enough, and passes them.
    pub(super) fn copy_to(&mut self, to: &mut [u8]) {
        self.consume(to.len(), |piece, offset, len| {
            let to = &mut to[offset..offset + len];
            match piece {
                Piece::Records { bytes, written } => {
                    to.copy_from_slice(&bytes[*written..*written + len]);
                    *written += len;
                }
                Piece::Payload(span) => _ = span.copy_to(to),
            }
        });
    }

    /// Has `pass` advance each piece by its share of `total`. It gets the sum of the earlier shares too.
    fn consume(&mut self, total: usize, mut pass: impl FnMut(&mut Piece, usize, usize)) {
        self.len -= total;
        let mut offset = 0;
        while offset < total {
            let piece = &mut self.pieces[0];
            let len = piece.remaining().min(total - offset);
            pass(piece, offset, len);
            offset += len;
            if piece.remaining() == 0 {
                self.pieces.pop_front();
            }
        }
    }
}
