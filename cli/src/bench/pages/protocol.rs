//! The protocol of `--only pages`. A client that offers [`PAGES_FEATURE`] sends no rounds. Both ends turn
//! the connection into an endpoint, and exchange notices whose integers are little-endian `u64`s:
//!
//! 1. The client sends the size of the arena. The listener grants an arena as [`GRANT_NAME`] and sends an
//!    empty notice, or sends the reason why it cannot.
//! 2. The client reads, which the listener does not see.
//! 3. After each write the client sends its [`PageRequest`], and the listener the number of wrong pages.

use ringway::{Config, Info};

use super::REQUEST_PAGES;
use super::arena_size::lockable_bytes;

/// The client's value is empty, and the listener's is its [`lockable_bytes`].
const PAGES_FEATURE: &str = "ringway-bench/pages";

pub(super) const GRANT_NAME: &str = "arena";

pub(super) fn offer_as_client(config: Config) -> Config {
    config.offer_feature(PAGES_FEATURE, "")
}

pub(crate) fn offer_as_listener(config: Config) -> Config {
    config.offer_feature(PAGES_FEATURE, encode_number(lockable_bytes()))
}

/// Whether both ends have offered the feature.
pub(crate) fn peer_knows_pages(info: &Info) -> bool {
    info.peer_feature(PAGES_FEATURE).is_some()
}

/// The listener's [`lockable_bytes`].
pub(super) fn peer_lockable_bytes(info: &Info) -> usize {
    info.peer_feature(PAGES_FEATURE).and_then(parse_number).unwrap_or(usize::MAX)
}

pub(super) fn encode_number(number: usize) -> [u8; 8] {
    (number as u64).to_le_bytes()
}

pub(super) fn parse_number(bytes: &[u8]) -> Option<usize> {
    u64::from_le_bytes(bytes.try_into().ok()?).try_into().ok()
}

/// The pages of one transfer, by index. It is sent as the page size, the sources, and the destinations.
#[derive(Debug, PartialEq)]
pub(super) struct PageRequest {
    pub(super) page_size: usize,
    pub(super) sources: Vec<usize>,
    pub(super) destinations: Vec<usize>,
}

impl PageRequest {
    pub(super) fn encode(&self) -> Vec<u8> {
        let numbers = [&self.page_size].into_iter().chain(&self.sources).chain(&self.destinations);
        numbers.flat_map(|&number| encode_number(number)).collect()
    }

    /// `None` unless the request fits arenas of `arena_size` bytes.
    pub(super) fn parse(notice: &[u8], arena_size: usize) -> Option<Self> {
        let numbers: Vec<usize> = notice.chunks(8).map(parse_number).collect::<Option<_>>()?;
        let (&page_size, pages) = numbers.split_first()?;
        let arena_pages = arena_size.checked_div(page_size)?;
        let (sources, destinations) = pages.split_at(pages.len() / 2);
        let is_valid = sources.len() == destinations.len()
            && sources.len() <= REQUEST_PAGES.min(arena_pages)
            && pages.iter().all(|&page| page < arena_pages);
        is_valid.then(|| Self {
            page_size,
            sources: sources.to_vec(),
            destinations: destinations.to_vec(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn notice(numbers: &[u64]) -> Vec<u8> {
        numbers.iter().flat_map(|number| number.to_le_bytes()).collect()
    }

    #[test]
    fn a_request_keeps_its_bytes_and_must_fit_the_arena() {
        let request = PageRequest { page_size: 100, sources: vec![9, 2], destinations: vec![0, 5] };
        assert_eq!(request.encode(), notice(&[100, 9, 2, 0, 5]));
        assert_eq!(PageRequest::parse(&request.encode(), 1000), Some(request));
        for bad in [&[][..], &[0, 0, 0], &[100, 1], &[100, 0, 10], &[1000, 0, 0, 0, 0]] {
            assert_eq!(PageRequest::parse(&notice(bad), 1000), None, "{bad:?}");
        }
        assert_eq!(PageRequest::parse(&notice(&[100, 0, 0])[..23], 1000), None);
        assert_eq!(PageRequest::parse(&notice(&[1; 2003]), 1 << 20), None);
    }
}
