//! Lines of text to and from another process.

use std::io::{BufRead, BufReader, Read, Write};

use ringway_benches::Result;

pub(super) struct Lines<R, W> {
    reader: BufReader<R>,
    writer: W,
}

impl<R: Read, W: Write> Lines<R, W> {
    pub(super) fn new(reader: R, writer: W) -> Self {
        Self { reader: BufReader::new(reader), writer }
    }

    pub(super) fn send(&mut self, line: &str) -> Result {
        Ok(self.writer.write_all(format!("{line}\n").as_bytes())?)
    }

    /// The next line, or `None` if the other process has closed its end.
    pub(super) fn recv(&mut self) -> Result<Option<String>> {
        Ok(self.reader.by_ref().lines().next().transpose()?)
    }

    pub(super) fn expect(&mut self, expected: &str) -> Result {
        match self.recv()? {
            Some(line) if line == expected => Ok(()),
            other => Err(format!("expected the line {expected:?}, and got {other:?}").into()),
        }
    }
}
