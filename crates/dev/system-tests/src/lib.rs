//! What the fault tests share with `fault-node`, the process that they kill and freeze.

mod script;

pub use script::{Role, Script};
