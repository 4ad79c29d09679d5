//! The conformance suites on the memory adapters, and on adapters that are deliberately broken.

mod broken_buses;
mod broken_stores;
mod decorated_store;
mod drain_loop;
mod handle_repositories;
mod joined_driver;
mod memory_bus;
mod memory_repositories;
mod memory_store;
