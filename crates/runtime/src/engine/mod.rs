//! The delivery engine, which serves durable and bus subscribers alike.
//!
//! A [`Source`] puts [`Item`]s into the [`Window`]. The [`Dispatcher`] forms jobs from them in key order,
//! [fairly](fairness) and as far as the [`gate`] allows. Then executors
//! call the handler, and the dispatcher turns each result into a [`Transition`](sendoff_core::Transition) for the
//! source to store. The dispatcher and the sources do no I/O, so a property test can drive them. A [`Pipeline`] shares
//! them between the tasks that do.

mod batch_sizer;
mod deduplication;
mod dispatcher;
mod executor;
mod fairness;
mod gate;
mod item;
mod limits;
mod pipeline;
mod policy;
mod source;
mod throttle;
mod transactional;
mod window;

pub(crate) use dispatcher::{Dispatch, Dispatcher, Job};
pub(crate) use fairness::{NO_TENANT, TenantId, hash_tenant};
pub(crate) use item::{Item, Origin};
pub use limits::WaitReason;
pub(crate) use limits::list_wait_reasons;
pub(crate) use pipeline::{Pipeline, SubscriberContext};
pub(crate) use policy::DispatchPolicy;
pub(crate) use source::{Admission, Source, Wakeups};
pub(crate) use window::{Window, WindowSize};
