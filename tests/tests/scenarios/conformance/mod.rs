//! The contract, clause by clause.

mod card_kinds;
mod closing;
mod coalescing;
mod copying_calls;
mod costs;
mod descriptor_limits;
mod failing_cards;
mod features;
mod flow_control;
mod idle_memory;
mod landing_ahead;
mod messages;
mod paths;
mod pools;
mod raw_peers;
mod send_recv_matrix;
mod setup;
mod shared_pools;
mod sockets;
mod support;
mod traffic_class;
mod urgent;
mod user_data;
