//! What applications declare: subscribers, their handlers, and their policies.

mod async_call;
mod bus;
mod config;
mod dead_letter_hook;
mod durable;
mod handler;
mod handler_error;
mod into_handler;
mod limits;
mod order;
mod rate;
mod relay;
mod retry_policy;

pub(crate) use async_call::AsyncCall;
pub use async_call::{WithState, with_state};
pub use bus::{BusSubscriber, best_effort};
pub(crate) use config::{Grouping, SubscriberConfig};
pub use dead_letter_hook::DeadLetter;
pub(crate) use dead_letter_hook::{DeadLetterHook, DeadLetterQueue, RunningHook};
pub use durable::Subscriber;
pub(crate) use durable::{Backfill, BackfillFn};
pub use handler::BatchOutcome;
pub(crate) use handler::{Handler, TransactionalBatchFn, TransactionalEachFn, TransactionalHandler, run_user_code};
pub(crate) use handler_error::ErrorKind;
pub use handler_error::{HandlerError, HandlerResult};
pub use into_handler::IntoHandler;
pub(crate) use limits::{Limit, Limits};
pub use order::Order;
pub use rate::Rate;
pub(crate) use relay::{SinkSender, run_with_send_timeout};
pub use retry_policy::RetryPolicy;
