//! Making a snapshot's texts safe to print.

/// The most bytes in a text. An address with the longest host name has under 300.
pub(super) const MAX_TEXT: usize = 512;

/// Escapes control and invisible characters, and cuts the result to `MAX_TEXT`. A second pass changes nothing,
/// so both ends of a query can apply it.
pub(super) fn printable(bytes: impl AsRef<[u8]>) -> String {
    let mut text = String::new();
    for character in String::from_utf8_lossy(bytes.as_ref()).chars() {
        let len_before = text.len();
        match character {
            '"' | '\'' | '\\' => text.push(character),
            _ => text.extend(character.escape_debug()),
        }
        if text.len() > MAX_TEXT {
            text.truncate(len_before);
            break;
        }
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn text_is_escaped_once_and_cut_between_characters() {
        let text = printable(b"\x1b[2J\n\xff\xe2\x80\xae 'a' \\");
        assert_eq!(text, "\\u{1b}[2J\\n\u{fffd}\\u{202e} 'a' \\");
        assert_eq!(printable(&text), text);
        assert_eq!(printable("€".repeat(MAX_TEXT)), "€".repeat(MAX_TEXT / 3));
    }
}
