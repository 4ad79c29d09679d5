//! A worker: the subscribers that a process runs, its relay and its maintenance jobs, each as a supervised task.

mod builder;
mod idle;
mod maintenance;
mod relay;
mod running;
mod startup;

pub use builder::Worker;
pub use running::RunningWorker;
