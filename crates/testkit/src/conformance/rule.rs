//! What all conformance suites share.

/// Expands a list of rules of the type `$kind` into tests.
#[doc(hidden)]
#[macro_export]
macro_rules! rule_tests {
    (@rules ($kind:ident $attributes:tt $factory:expr) $($topic:ident { $($rule:ident)* })*) => {
        $($($crate::rule_tests!(@test $kind $attributes $rule $factory);)*)*
    };
    (@test $kind:ident [$($attribute:tt)*] $rule:ident $factory:expr) => {
        #[test]
        $($attribute)*
        fn $rule() {
            $crate::conformance::$kind::named(stringify!($rule)).expect("a listed rule").check($factory);
        }
    };
}

macro_rules! named_rules {
    ($kind:ident in $rules:ident) => {
        impl $kind {
            /// The rule with this name.
            pub fn named(name: &str) -> Option<&'static Self> {
                $rules.iter().find(|rule| rule.name == name)
            }

            /// The name of the rule and of its test.
            pub fn name(&self) -> &'static str {
                self.name
            }
        }

        impl std::fmt::Debug for $kind {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.write_str(self.name)
            }
        }
    };
}
pub(super) use named_rules;

pub(super) fn block_on<F: Future>(check: F) -> F::Output {
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build();
    runtime.expect("a Tokio runtime starts").block_on(check)
}
