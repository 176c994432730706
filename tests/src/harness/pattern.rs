//! Message contents in which a lost, doubled, moved or stale byte shows.

/// 2^64 over the golden ratio: odd, so its multiples do not repeat, and all their bytes vary.
const STEP: u64 = 0x9e37_79b9_7f4a_7c15;

fn words(seed: u64) -> impl Iterator<Item = [u8; 8]> {
    let first = fastrand::Rng::with_seed(seed).u64(..);
    (0..).map(move |index| first.wrapping_add(STEP.wrapping_mul(index)).to_le_bytes())
}

/// Fills `bytes` with the pattern of `seed`. A shorter pattern is a prefix of a longer one.
pub fn fill(bytes: &mut [u8], seed: u64) {
    let (whole, rest) = bytes.as_chunks_mut();
    let mut words = words(seed);
    for (place, word) in whole.iter_mut().zip(&mut words) {
        *place = word;
    }
    rest.copy_from_slice(&words.next().unwrap()[..rest.len()]);
}

/// `len` bytes of the pattern of `seed`.
pub fn pattern(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fill(&mut bytes, seed);
    bytes
}

/// Checks that `bytes` are `len` bytes of the pattern of `seed`. It does not allocate.
#[track_caller]
pub fn assert_pattern(bytes: &[u8], seed: u64, len: usize) {
    assert_eq!(bytes.len(), len, "the length of message {seed}");
    let (whole, rest) = bytes.as_chunks();
    let mut words = words(seed);
    let wrong = whole.iter().zip(&mut words).position(|(found, word)| *found != word);
    assert_eq!(wrong.map(|word| word * 8), None, "where message {seed} of {len} bytes differs");
    assert_eq!(rest, &words.next().unwrap()[..rest.len()], "the end of message {seed} of {len}");
}

/// A checksum that depends on the length, on every byte and on their order.
pub fn checksum(bytes: &[u8]) -> u64 {
    let mix = |sum: u64, word: u64| (sum ^ word).wrapping_mul(STEP).rotate_left(29);
    let (whole, rest) = bytes.as_chunks();
    let sum = whole.iter().map(|word| u64::from_le_bytes(*word)).fold(bytes.len() as u64, mix);
    rest.iter().map(|&byte| byte.into()).fold(sum, mix)
}
