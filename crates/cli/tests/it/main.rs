//! The commands, through the real binary.
#![cfg(unix)]

#[macro_use]
extern crate sendoff_test_harness;

mod bus;
mod consume;
mod dlq;
mod event_changes;
mod exec;
mod history;
mod limits;
mod operate;
mod postgres_connections;
mod publish;
mod reset;
mod retention;
mod search;
mod serving;
mod setup;
mod stored_data;
mod support;
mod wait;
