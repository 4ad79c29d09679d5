//! The in-memory store and the in-process bus.

use crate::{Error, UnitOfWork};
pub use sendoff_memory::*;

/// Lends a unit of work's table.
pub trait MemoryUnit {
    /// A small table that commits or rolls back with this transaction. An error if the store is not in memory.
    fn memory(&mut self) -> Result<&mut MemoryTransaction, Error>;
}

impl MemoryUnit for UnitOfWork {
    fn memory(&mut self) -> Result<&mut MemoryTransaction, Error> {
        self.adapter()
    }
}
