use sendoff_runtime::Worker;

/// The ids of the durable subscribers that declare neither a backfill nor a reason for needing none.
///
/// # Panics
///
/// If the worker has no durable subscribers, because a check of nothing would pass for ever.
#[track_caller]
pub fn undeclared_nets(worker: &Worker) -> Vec<&str> {
    let subscribers = worker.subscribers();
    assert!(!subscribers.is_empty(), "the worker has no durable subscribers; pass the one that the application runs");
    subscribers.iter().filter(|subscriber| !subscriber.declares_net()).map(|subscriber| subscriber.id()).collect()
}

/// Fails, naming them, if there are [`undeclared_nets`].
#[track_caller]
pub fn assert_nets_declared(worker: &Worker) {
    let undeclared = undeclared_nets(worker).join(", ");
    assert!(undeclared.is_empty(), "these subscribers need `.backfill(..)` or `.no_backfill(reason)`: {undeclared}");
}
