//! Captures the spans and metrics of one test, while others run beside it.

use super::{Result, TIMEOUT, install_log_capture};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::{
    error::OTelSdkResult,
    trace::{SdkTracerProvider, SpanData, SpanExporter},
};
use std::sync::{Arc, Mutex};
use tracing_subscriber::{layer::SubscriberExt, registry};

pub struct Telemetry {
    spans: EndedSpans,
    metrics: PrometheusHandle,
}

#[derive(Debug, Clone, Default)]
struct EndedSpans(Arc<Mutex<Vec<SpanData>>>);

impl SpanExporter for EndedSpans {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        self.0.lock().unwrap().extend(batch);
        Ok(())
    }
}

/// Runs the scenario and its workers on this thread alone, which is the one that is observed.
pub fn run_with_telemetry(scenario: impl AsyncFnOnce(&Telemetry) -> Result<()>) {
    install_log_capture();
    let (spans, recorder) = (EndedSpans::default(), PrometheusBuilder::new().build_recorder());
    let provider = SdkTracerProvider::builder().with_simple_exporter(spans.clone()).build();
    let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("test"));
    let _tracing = tracing::subscriber::set_default(registry().with(layer));
    let _metrics = metrics::set_default_local_recorder(&recorder);
    let telemetry = Telemetry { spans, metrics: recorder.handle() };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let scenario = async { tokio::time::timeout(TIMEOUT, scenario(&telemetry)).await };
    runtime.block_on(scenario).expect("the scenario timed out").unwrap();
}

impl Telemetry {
    /// The spans of this name that have ended, in that order.
    pub fn spans(&self, name: &str) -> Vec<SpanData> {
        self.spans.0.lock().unwrap().iter().filter(|span| span.name == name).cloned().collect()
    }

    /// The sum of the series of this name whose labels include `labels`; `None` if there is none.
    pub fn metric(&self, name: &str, labels: &[(&str, &str)]) -> Option<f64> {
        let value = |line: &str| {
            let (series, value) = line.rsplit_once(' ')?;
            let labelled = labels.iter().all(|(key, value)| series.contains(&format!("{key}=\"{value}\"")));
            (series.split('{').next() == Some(name) && labelled).then(|| value.parse::<f64>().unwrap())
        };
        self.metrics.render().lines().filter_map(value).reduce(|sum, value| sum + value)
    }
}

pub fn get_attribute(span: &SpanData, key: &str) -> Option<String> {
    span.attributes.iter().find(|it| it.key.as_str() == key).map(|it| it.value.to_string())
}
