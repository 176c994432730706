//! The rules for topics, prefixes and subscribers' names. All three are shown to people, and a peer chooses
//! them.

use ringway::{Error, Result};

use crate::invalid_input;

/// The most bytes in a topic, a prefix or a subscriber's name.
pub const MAX_TOPIC: usize = 200;

/// Whether `bytes` are UTF-8 with no control character, and no more than `MAX_TOPIC`.
#[inline]
pub(crate) fn is_plain_text(bytes: &[u8]) -> bool {
    bytes.len() <= MAX_TOPIC && (is_printable_ascii(bytes) || is_plain_unicode(bytes))
}

/// Both ends check the topic of every sample, so this takes four bytes at a time.
#[inline(always)]
fn is_printable_ascii(bytes: &[u8]) -> bool {
    let Some(last) = bytes.last_chunk() else {
        return bytes.iter().all(|byte| (b' '..=b'~').contains(byte));
    };
    let is_printable = |chunk: &[u8; 4]| {
        let word = u32::from_ne_bytes(*chunk);
        // A byte's high bit ends up set if the byte is over `~`, or under a space.
        (word | word.wrapping_add(0x0101_0101) | word.wrapping_sub(0x2020_2020)) & 0x8080_8080 == 0
    };
    bytes.as_chunks().0.iter().all(is_printable) && is_printable(last)
}

fn is_plain_unicode(bytes: &[u8]) -> bool {
    str::from_utf8(bytes).is_ok_and(|text| !text.contains(char::is_control))
}

#[inline]
pub(crate) fn is_topic(bytes: &[u8]) -> bool {
    !bytes.is_empty() && is_plain_text(bytes)
}

/// Checks a topic as `publish` does, so that one from a user or a file can be refused early.
///
/// # Errors
/// [`InvalidInput`](ringway::ErrorKind::InvalidInput) unless it has 1 to [`MAX_TOPIC`] bytes and no control
/// character.
#[inline]
pub fn check_topic(topic: &str) -> Result<()> {
    if is_topic(topic.as_bytes()) { Ok(()) } else { Err(text_error("a topic", topic)) }
}

pub(crate) fn check_name(name: &str) -> Result<()> {
    if is_plain_text(name.as_bytes()) { Ok(()) } else { Err(text_error("a name", name)) }
}

/// Also refuses the wildcards of other systems, which would silently match nothing here.
pub(crate) fn check_prefix(prefix: &str) -> Result<()> {
    if !is_plain_text(prefix.as_bytes()) {
        return Err(text_error("a prefix", prefix));
    }
    let ends_in_hash = prefix == "#" || prefix.ends_with("/#");
    let wildcard = prefix.find('*').or_else(|| ends_in_hash.then(|| prefix.len() - 1));
    match wildcard {
        None => Ok(()),
        Some(position) => Err(invalid_input(format_args!(
            "the prefix {prefix:?} has a wildcard, and there are none; {:?} matches every topic that starts with it",
            &prefix[..position]
        ))),
    }
}

#[cold]
fn text_error(what: &str, text: &str) -> Error {
    match text.len() {
        0 => invalid_input(format_args!("{what} must not be empty")),
        1..=MAX_TOPIC => invalid_input(format_args!(
            "{what} must have no control character, and {text:?} has one"
        )),
        len => {
            invalid_input(format_args!("{what} has at most {MAX_TOPIC} bytes, and this has {len}"))
        }
    }
}

/// A peer's explanation as one line of text, with its control characters escaped.
pub(crate) fn escape(bytes: &[u8]) -> String {
    let mut escaped = String::new();
    for character in String::from_utf8_lossy(bytes).chars() {
        if character.is_control() {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_is_judged_alike_in_every_place() {
        for len in 1..10 {
            for place in 0..len {
                for (byte, filler) in (0..=u8::MAX).flat_map(|byte| [(byte, b' '), (byte, b'~')]) {
                    let mut bytes = vec![filler; len];
                    bytes[place] = byte;
                    assert_eq!(
                        is_printable_ascii(&bytes),
                        (b' '..=b'~').contains(&byte),
                        "{bytes:?}"
                    );
                }
            }
        }
    }
}
