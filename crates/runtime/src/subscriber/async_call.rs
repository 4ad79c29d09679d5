//! Calls an async function of any arity with a tuple of arguments.

/// An async function or closure whose parameters are the tuple `Args`.
///
/// The future of an async closure borrows the closure, and stable Rust cannot require `Send` of that future. The future
/// of its `FnOnce` implementation can be named, so each call consumes a clone.
#[diagnostic::on_unimplemented(message = "`{Self}` is not an async function with the parameters `{Args}`")]
pub trait AsyncCall<Args>: Clone + Send + Sync + 'static {
    type Output;
    type Future: Future<Output = Self::Output> + Send;

    fn start_call(&self, args: Args) -> Self::Future;
}

/// A function together with its first argument. See [`with_state`].
#[derive(Clone)]
pub struct WithState<S, F> {
    state: S,
    function: F,
}

/// Makes a [handler](crate::IntoHandler) of a function whose first parameter is shared state.
///
/// Each call gets a clone of `state`, so pass an `Arc`, a pool or a struct of them.
pub fn with_state<S: Clone + Send + Sync + 'static, F>(state: S, function: F) -> WithState<S, F> {
    WithState { state, function }
}

macro_rules! implement_for_functions {
    ($($arg:ident: $type:ident),+) => {
        // Without `AsyncFn`, a closure could mutate what it captures, and each change would be lost with its clone.
        impl<F, Fut, $($type),+> AsyncCall<($($type,)+)> for F
        where
            F: FnOnce($($type),+) -> Fut + AsyncFn($($type),+) -> Fut::Output + Clone + Send + Sync + 'static,
            Fut: Future + Send,
        {
            type Output = Fut::Output;
            type Future = Fut;

            fn start_call(&self, ($($arg,)+): ($($type,)+)) -> Fut {
                fn call_once<R, $($type),+>(function: impl FnOnce($($type),+) -> R, $($arg: $type),+) -> R {
                    function($($arg),+)
                }
                call_once(self.clone(), $($arg),+)
            }
        }
    };
}

macro_rules! implement_for_state {
    ($($arg:ident: $type:ident),+) => {
        impl<S, F, $($type),+> AsyncCall<($($type,)+)> for WithState<S, F>
        where
            S: Clone + Send + Sync + 'static,
            F: AsyncCall<(S, $($type),+)>,
        {
            type Output = F::Output;
            type Future = F::Future;

            fn start_call(&self, ($($arg,)+): ($($type,)+)) -> F::Future {
                self.function.start_call((self.state.clone(), $($arg),+))
            }
        }
    };
}

implement_for_functions!(a: A);
implement_for_functions!(a: A, b: B);
implement_for_functions!(a: A, b: B, c: C);
implement_for_functions!(a: A, b: B, c: C, d: D);
implement_for_state!(a: A);
implement_for_state!(a: A, b: B);
implement_for_state!(a: A, b: B, c: C);
