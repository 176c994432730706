//! When the model executes posted work.

/// When posted work requests are executed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Timing {
    /// A little at a time, as the seed decides: in a post, a poll or an arm, or else on the card's
    /// own thread within a fraction of a millisecond.
    #[default]
    Seeded,
    /// All of the work, inside the call that posts it, with no other thread and no allocation per
    /// message. This is for counting instructions, and hides races.
    Immediate,
    /// Only in [`Fabric::step`](crate::Fabric::step) and [`Fabric::settle`](crate::Fabric::settle).
    /// Connections are still set up at once.
    Manual,
}
