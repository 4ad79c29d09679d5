//! Selects the form of a handler by its signature.
//!
//! `Subscriber::new` and its siblings cannot accept these signatures. A closure with no type annotations compiles only
//! against one exact `Fn` bound, which also fixes its error type and excludes an async closure that captures state.

use super::{
    BatchOutcome, Handler, HandlerError, TransactionalHandler, async_call::AsyncCall, handler::collect_results,
};
use crate::{BoxFuture, UnitOfWork};
use futures_util::FutureExt;
use sendoff_core::{Envelope, FromEnvelope, PayloadError};
use std::{future::ready, marker::PhantomData, sync::Arc};

/// An `async fn` or an async closure that can be a handler. `Marker` is always inferred.
///
/// | Parameters | The handler gets |
/// |---|---|
/// | `(T)` | One event |
/// | `(T, Envelope)` | One event, and its envelope |
/// | `(Vec<T>)` | A [batch](crate::Subscriber::batch) |
/// | `&mut UnitOfWork`, and then one of those | The same in a [transaction](crate::Subscriber::transactional) |
///
/// `T` is an `Envelope`, a payload or an enum of payloads, and sets the subscriber's event types.
/// [`with_state`](crate::with_state) adds a first parameter.
///
/// It returns `Result<(), E>`, or for a batch any [`BatchOutcome`] in place of `()`. `E` is [`HandlerError`],
/// `anyhow::Error` or any other error type.
///
/// A closure declares its parameter and return types. It is cloned for each call, so capture state in an `Arc`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a handler",
    label = "expected an `async fn` or an async closure, such as `async fn(T) -> anyhow::Result<()>`",
    note = "its parameters are `T`, `T, Envelope` or `Vec<T>`, where `T` is `Envelope` or derives `Payload`",
    note = "the handler of a durable subscriber may take `&mut UnitOfWork` before those",
    note = "to pass shared state as the first parameter, write `sendoff::with_state(state, handler)`",
    note = "its future must be `Send`, and what a closure captures must be `Clone`, as an `Arc` is"
)]
pub trait IntoHandler<Marker> {
    #[doc(hidden)]
    fn into_handler(self) -> TypedHandler;
}

pub struct TypedHandler {
    pub(super) handler: Handler,
    pub(super) event_types: &'static [&'static str],
}

impl TypedHandler {
    fn new<T: FromEnvelope>(handler: Handler) -> Self {
        Self { handler, event_types: T::EVENT_TYPES }
    }
}

pub struct WithoutUnit<Form>(PhantomData<Form>);
pub struct WithUnit<Form>(PhantomData<Form>);
pub struct Single<T, E>(PhantomData<(T, E)>);
pub struct SingleWithEnvelope<T, E>(PhantomData<(T, E)>);
pub struct Batch<T, O, E>(PhantomData<(T, O, E)>);

/// Implements the three forms. `$unit` and `$unit_type` are the parameter before the event's, if there is one.
macro_rules! implement_forms {
    ($marker:ident, $each:expr, $batch:expr $(, $unit:ident: $unit_type:ident)?) => {
        #[diagnostic::do_not_recommend]
        impl<F, T, E> IntoHandler<$marker<Single<T, E>>> for F
        where
            F: for<'u> AsyncCall<($(&'u mut $unit_type,)? T,), Output = Result<(), E>>,
            T: FromEnvelope,
            E: Into<HandlerError> + 'static,
        {
            fn into_handler(self) -> TypedHandler {
                TypedHandler::new::<T>($each(Arc::new(move |$($unit,)? event| {
                    box_call(T::from_envelope(&event).map(|input| self.start_call(($($unit,)? input,))), |()| ())
                })))
            }
        }

        #[diagnostic::do_not_recommend]
        impl<F, T, E> IntoHandler<$marker<SingleWithEnvelope<T, E>>> for F
        where
            F: for<'u> AsyncCall<($(&'u mut $unit_type,)? T, Envelope), Output = Result<(), E>>,
            T: FromEnvelope,
            E: Into<HandlerError> + 'static,
        {
            fn into_handler(self) -> TypedHandler {
                TypedHandler::new::<T>($each(Arc::new(move |$($unit,)? event| {
                    box_call(T::from_envelope(&event).map(|input| self.start_call(($($unit,)? input, event))), |()| ())
                })))
            }
        }

        #[diagnostic::do_not_recommend]
        impl<F, T, O, E> IntoHandler<$marker<Batch<T, O, E>>> for F
        where
            F: for<'u> AsyncCall<($(&'u mut $unit_type,)? Vec<T>,), Output = Result<O, E>>,
            T: FromEnvelope,
            O: BatchOutcome,
            E: Into<HandlerError> + 'static,
        {
            fn into_handler(self) -> TypedHandler {
                TypedHandler::new::<T>($batch(Arc::new(move |$($unit,)? events| {
                    // A payload that cannot be parsed fails the whole batch, and then each event runs alone.
                    let inputs: Result<Vec<T>, _> = events.iter().map(T::from_envelope).collect();
                    let event_count = events.len();
                    let call = inputs.map(|inputs| self.start_call(($($unit,)? inputs,)));
                    box_call(call, move |outcome| collect_results(outcome, event_count))
                })))
            }
        }
    };
}

implement_forms!(WithoutUnit, Handler::Each, Handler::Batch);
implement_forms!(
    WithUnit,
    |handler| Handler::Transactional(TransactionalHandler::Each(handler)),
    |handler| Handler::Transactional(TransactionalHandler::Batch(handler)),
    unit: UnitOfWork
);

fn box_call<'a, T, U: Send + 'a, E: Into<HandlerError> + 'static>(
    call: Result<impl Future<Output = Result<T, E>> + Send + 'a, PayloadError>,
    convert: impl FnOnce(T) -> U + Send + 'a,
) -> BoxFuture<'a, Result<U, HandlerError>> {
    match call {
        Ok(call) => Box::pin(call.map(|result| result.map(convert).map_err(HandlerError::from_returned))),
        Err(error) => Box::pin(ready(Err(error.into()))),
    }
}
