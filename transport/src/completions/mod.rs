//! Waiting for RDMA completions, and sharing completion queues between connections.
//!
//! | File | Its job |
//! |---|---|
//! | `group` | The queues of one poller or reactor core: joining, polling and arming them |
//! | `inboxes` | Routing a group's completions to each connection |
//! | `device_queues` | A group's channel and queues on one device, and finding room in them |
//! | `channel_wait` | How blocking calls sleep on a completion channel |
//! | `wake_slot` | Waking a half, whatever it sleeps in |

mod channel_wait;
mod device_queues;
mod group;
mod inboxes;
mod wake_slot;

pub(crate) use channel_wait::ChannelWait;
pub(crate) use device_queues::{FailedVerb, VectorChoice};
pub(crate) use group::{CompletionGroup, Joined, Membership};
pub(crate) use wake_slot::WakeSlots;
