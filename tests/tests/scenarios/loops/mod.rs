//! Many connections at once: epoll, the poller, the reactor, tokio and byte streams.

mod descriptors;
mod epoll;
mod handles;
mod poller;
mod reactor;
mod reactor_cores;
mod rendezvous;
mod scale;
mod shared_queues;
mod streams;
mod support;
mod tasks;
