//! Calls on the model of a card, which also checks that no verbs rule is broken and nothing leaks.

#[macro_use]
mod scenarios;

mod faults_model;

common_scenarios!([roce_write, ib_send]);
