//! A strict model of an RDMA card, for tests only.
//!
//! Soft-RoCE tolerates much that hardware does not. This model stands behind the function table of
//! [`ringway_verbs_sys`], so unchanged verbs code runs on it in plain `cargo test`. It behaves as
//! the strictest card may, and records each broken [`Rule`]. It says nothing about speed.
//!
//! ```
//! use ringway_card_model::{Fabric, Live, Profile};
//!
//! let fabric = Fabric::new(Profile::connectx_roce(), 7); // two cards, and a seed
//! let address = format!("rdma://{}:0", fabric.card(0).ipv4());
//! // Listen on `address`, connect, send, drop everything. Then:
//! assert_eq!(fabric.live(), Live::default());
//! // Dropping the fabric panics if any rule was broken.
//! ```
//!
//! # Setting up
//!
//! The first [`Fabric`] replaces the libraries for the whole process, so it must come before any
//! call of [`ringway_verbs_sys::api`], and a test binary uses either the model or real devices.
//! Both ends of a connection are in that process.
//!
//! Tests run side by side, each on its own fabric: names and addresses of cards are unique in the
//! process, and an address picks its card. A client that binds no source address uses the first
//! *other* card of the server's fabric, or the same card if there is no other. Wildcard listeners
//! hear every fabric, so give them port 0.
//!
//! A thread belongs to the fabric that it last made or [entered](Fabric::enter). Calls that name
//! no card count against that fabric, and its device lists show only that fabric's cards. Any
//! other thread sees all cards. An event channel made just after a connect request was fetched
//! counts against the fabric of that request.
//!
//! | To | Use |
//! |---|---|
//! | Choose the card, shrink its limits, shape its ports and GID tables | [`Profile`], [`Port`], [`Fabric::with_cards`] |
//! | Choose when data moves | [`Fabric::set_timing`], [`Fabric::step`], [`Fabric::settle`] |
//! | Fail a verb at its n-th call | [`Fabric::fail`], [`Fabric::calls`] |
//! | Let data overtake the handshake; shorten its time-out | [`Fabric::delay_established`], [`Fabric::set_cm_timeout`] |
//! | Limit locked memory | [`Card::limit_locked_memory`] |
//! | Cut a link, remove a card, put it back | [`Card::silence`], [`Card::remove`], [`Card::add_again`] |
//! | Fail one queue pair; lose the keys of a dying process | [`Card::break_queue_pair`], [`Card::lose_keys`] |
//! | Block as an ibacm daemon that does not answer | [`Fabric::block_route_calls`] |
//! | Raise port, GID and subnet manager events | [`Card::change_port`], [`Card::raise`] |
//! | Expect a broken rule | [`Fabric::take_violations`] |
//! | Check for leaks | [`Fabric::live`], [`Fabric::assert_no_leaks`], [`Card::pinned_bytes`] |
//! | Count posts and completions | [`Card::counters`] |
//! | See completion vectors, access flags, traffic class | [`Card::completion_queues`], [`Card::regions`], [`Card::queue_pairs`] |
//!
//! # What it does that Soft-RoCE does not
//!
//! - Queues are exactly as deep as asked for, and a slot is freed only by a polled completion.
//! - Fields of a completion that are not promised hold junk.
//! - A CQ dies on overrun, and loses the entries of a destroyed QP.
//! - Arming a CQ does nothing while its last event is unfetched.
//! - Bytes land late and out of order until the completion. A write or a send can overtake a read,
//!   unless it is fenced. Completions often land just before the CQ is armed.
//! - The accepting side can get data before `ESTABLISHED`.
//! - Local and remote keys differ. Queues count as locked memory, at the size that the provider
//!   rounds them up to.
//! - A scatter/gather entry of length 0 is a violation, since it means 2 GiB to some cards.
//! - `retry_count` 7 ends. A responder's error raises an asynchronous event.
//! - After removal, verbs that enter the kernel fail with `EIO`, destroys too, though the object
//!   then counts as gone. Posts and polls succeed and do nothing.
//!
//! # What it leaves out
//!
//! Shared receive queues, atomics, other QP types, hand-connected QPs and synchronous ids are
//! refused. There is no iWARP, no packet loss short of silence, and no use in a forked child.
//! A seed fixes the model's choices but not the scheduling of threads: only a test with one thread
//! and [`Timing::Manual`] or [`Timing::Immediate`] repeats exactly. Memory that is unmapped while
//! registered crashes the test if the card touches it.
//!
//! # Source layout
//!
//! Imports point down this table.
//!
//! | Module | Its job |
//! |---|---|
//! | `fabric`, `card` | A test's handles on the model |
//! | `entry` | The C functions of libibverbs and librdmacm |
//! | `ops` | What each verb does and which rules it checks, as methods of `World` |
//! | `world` | All of the model's state, behind one lock |
//! | `objects` | The state of one QP, CQ, memory region, id and so on |
//! | `event_queue`, `raw`, `profile`, `report`, `timing` | The plain types that those use |

#[macro_use]
mod raw;

mod card;
mod entry;
mod event_queue;
mod fabric;
mod objects;
mod ops;
mod profile;
pub mod raw_verbs;
mod report;
mod timing;
mod world;

pub use card::Card;
pub use fabric::Fabric;
pub use profile::{Port, Profile, QueueLayout};
pub use report::{CompletionQueue, Counters, Live, QueuePair, Region, Rule, Violation};
pub use timing::Timing;
