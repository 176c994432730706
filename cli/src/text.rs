//! Output formatting: escaping, sizes, tables and wrapped lines for people, and JSON for programs.

use std::fmt::Write as _;
use std::io::{self, Write};

/// Makes bytes from a peer, or any other outsider, safe for a terminal: one line, with no control
/// or invisible character. Printable text stays as it is.
pub(crate) fn escape(bytes: impl AsRef<[u8]>) -> String {
    let mut text = String::new();
    for chunk in bytes.as_ref().utf8_chunks() {
        for c in chunk.valid().chars() {
            match c {
                '"' | '\'' | '\\' => text.push(c),
                _ => text.extend(c.escape_debug()),
            }
        }
        let _ = write!(text, "{}", chunk.invalid().escape_ascii());
    }
    text
}

/// A size in the largest binary unit that it fills, such as "64 KiB" or "1.5 MiB".
pub(crate) fn bytes(count: u64) -> String {
    let units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    let unit = count.max(1).ilog2() / 10;
    let value = format!("{:.1}", count as f64 / (1u64 << (10 * unit)) as f64);
    format!("{} {}", value.trim_end_matches(".0"), units[unit as usize])
}

/// Formats ascending numbers as the kernel lists cores, such as "0-3,8".
pub(crate) fn ranges(numbers: &[usize]) -> String {
    let range = |run: &[usize]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    numbers.chunk_by(|a, b| a + 1 == *b).map(range).collect::<Vec<_>>().join(",")
}

/// Writes rows in left-aligned columns, each cell escaped.
pub(crate) fn table<const N: usize>(
    out: &mut impl Write,
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    let rows = rows.into_iter().map(|row| row.map(escape));
    let rows: Vec<_> = [header.map(String::from)].into_iter().chain(rows).collect();
    let widths: [usize; N] =
        std::array::from_fn(|n| rows.iter().map(|row| row[n].chars().count()).max().unwrap_or(0));
    for row in &rows {
        let cells: Vec<_> =
            row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}")).collect();
        writeln!(out, "{}", cells.join("  ").trim_end())?;
    }
    Ok(())
}

/// Breaks text into lines of about `width`. A command between backticks stays whole, to be copied.
pub(crate) fn wrap(text: &str, width: usize) -> Vec<String> {
    let mut is_in_command = false;
    let words = text.split(|c| {
        if c == '`' {
            is_in_command = !is_in_command;
        }
        c == ' ' && !is_in_command
    });
    let mut lines: Vec<String> = Vec::new();
    for word in words {
        match lines.last_mut() {
            Some(line) if line.len() + word.len() < width => line.extend([" ", word]),
            _ => lines.push(word.to_owned()),
        }
    }
    lines
}

/// Writes one JSON document to standard output.
pub(crate) fn print_json(value: &serde_json::Value) -> io::Result<()> {
    writeln!(io::stdout(), "{value:#}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_and_invisible_characters_are_escaped() {
        assert_eq!(escape(b"\x1b[2J\r\n\x07\xff"), r"\u{1b}[2J\r\n\u{7}\xff");
        assert_eq!(escape("\u{9b}\u{202e}\u{7f}"), r"\u{9b}\u{202e}\u{7f}");
        assert_eq!(escape("it's \"Köln\""), "it's \"Köln\"");
    }

    #[test]
    fn sizes_and_core_lists_read_as_people_write_them() {
        let sizes = [0, 1023, 65536, 3 << 19, u64::MAX].map(bytes);
        assert_eq!(sizes, ["0 B", "1023 B", "64 KiB", "1.5 MiB", "16 EiB"]);
        assert_eq!(ranges(&[0, 1, 2, 3, 8, 10, 11]), "0-3,8,10-11");
    }

    #[test]
    fn a_command_is_never_broken_across_lines() {
        assert_eq!(
            wrap("so run `ulimit -l 64`, or not", 8),
            ["so run", "`ulimit -l 64`,", "or not"]
        );
    }
}
