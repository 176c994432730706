//! Cutting the stream into records and payloads.
//!
//! Invariant: no read goes beyond the next header, so a payload is read only into its own place.

use super::Stream;
use crate::error::{Error, ErrorKind, Result};
use crate::sys::region::Span;
use crate::wire::one_sided::{HEADER_LEN, Record};

/// Where a read puts its bytes.
pub(super) enum Target<'a> {
    Bytes(&'a mut [u8]),
    Payload(&'a mut Span),
}

impl Target<'_> {
    pub(super) fn len(&self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::Payload(span) => span.remaining(),
        }
    }

    /// Takes as much of the start of `from` as fits, and returns how many bytes that is.
    pub(super) fn copy_from(self, from: &[u8]) -> usize {
        match self {
            Self::Bytes(bytes) => {
                let len = bytes.len().min(from.len());
                bytes[..len].copy_from_slice(&from[..len]);
                len
            }
            Self::Payload(span) => span.copy_from(from),
        }
    }
}

/// What one step of the input has brought.
pub(in crate::rma) enum Input {
    /// Nothing has arrived.
    Empty,
    /// This many bytes of something that is not whole yet.
    Partial(usize),
    Record(Record),
    /// The payload of `expect_payload` is in place. This many bytes were its last.
    Payload(usize),
}

#[derive(Default)]
enum State {
    #[default]
    Header,
    Body {
        header: [u8; HEADER_LEN],
        bytes: Vec<u8>,
        filled: usize,
    },
    Payload(Span),
}

#[derive(Default)]
pub(in crate::rma) struct Inbox {
    state: State,
    /// The next record's header, which may arrive together with the end of this one.
    header: [u8; HEADER_LEN],
    header_filled: usize,
}

impl Inbox {
    /// Says where the payload goes that follows the record which `step` has just returned.
    pub(in crate::rma) fn expect_payload(&mut self, target: Span) {
        self.state = State::Payload(target);
    }

    pub(in crate::rma) fn is_in_payload(&self) -> bool {
        matches!(self.state, State::Payload(_))
    }

    /// Whether `step` has something to do even if no more arrives.
    pub(in crate::rma) fn has_whole_header(&self) -> bool {
        self.header_filled == HEADER_LEN
    }

    /// Reads once at most.
    pub(in crate::rma) fn step(&mut self, stream: &mut Stream) -> Result<Input> {
        let (target, ends_record) = match &mut self.state {
            State::Header => return self.step_header(stream),
            State::Body { header, bytes, filled } => {
                (Target::Bytes(&mut bytes[*filled..]), !Record::has_payload(header))
            }
            State::Payload(span) => (Target::Payload(span), true),
        };
        let wanted = target.len();
        let len = stream.read(target, if ends_record { &mut self.header } else { &mut [] })?;
        if len < wanted {
            if let State::Body { filled, .. } = &mut self.state {
                *filled += len;
            }
            return Ok(if len == 0 { Input::Empty } else { Input::Partial(len) });
        }
        self.header_filled = len - wanted;
        match std::mem::take(&mut self.state) {
            State::Body { header, bytes, .. } => Record::decode(&header, bytes).map(Input::Record),
            _ => Ok(Input::Payload(wanted)),
        }
    }

    fn step_header(&mut self, stream: &mut Stream) -> Result<Input> {
        if !self.has_whole_header() {
            let len =
                stream.read(Target::Bytes(&mut self.header[self.header_filled..]), &mut [])?;
            self.header_filled += len;
            if !self.has_whole_header() {
                return Ok(if len == 0 { Input::Empty } else { Input::Partial(len) });
            }
        }
        self.header_filled = 0;
        let body_len = Record::body_len(&self.header)?;
        if body_len == 0 {
            return Record::decode(&self.header, Vec::new()).map(Input::Record);
        }
        let bytes = bytemuck::try_zeroed_vec(body_len).map_err(|()| {
            Error::new(ErrorKind::Other, format_args!("no memory for a record of {body_len} bytes"))
        })?;
        self.state = State::Body { header: self.header, bytes, filled: 0 };
        Ok(Input::Partial(HEADER_LEN))
    }
}
