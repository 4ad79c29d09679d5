//! What the sinks of the sendoff transactional outbox share: the [`cloudevents`] mapping, broker URLs, and the
//! templates of topics and subjects. Applications depend on the `sendoff` crate.

mod broker_url;
pub mod cloudevents;
mod template;
#[cfg(feature = "rustls")]
mod tls;

pub use broker_url::{BrokerUrl, TlsFiles, build_sink_name, report_problem};
pub use template::{Template, TemplateRules};
#[cfg(feature = "rustls")]
pub use tls::install_crypto_provider;
