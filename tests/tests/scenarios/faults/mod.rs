//! The contract under faults: peers that die, forks, signals, shortages and cards that fail.

mod background;
mod cards;
mod endings;
mod environment;
mod flow;
mod fork;
mod fork_loops;
mod fork_memory;
mod fork_tasks;
mod listening;
mod loop_shortages;
mod many_clients;
mod names;
mod peers;
mod receiving;
mod seals;
mod signals;
mod teardown;
