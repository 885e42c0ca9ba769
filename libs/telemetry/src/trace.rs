//! Traces over OTLP. A trace travels between services as a W3C `traceparent`, in the envelope and in the ledger.
//!
//! Spans have this module's name as their target, and only those are exported: a library's own could hold anything.

use std::{collections::HashMap, sync::OnceLock, time::Duration};

use opentelemetry::{
    Context,
    propagation::TextMapPropagator,
    trace::{TraceContextExt, TracerProvider},
};
use opentelemetry_otlp::{SpanExporter, WithExportConfig};
use opentelemetry_sdk::{Resource, propagation::TraceContextPropagator, trace::SdkTracerProvider};
use tracing::{Span, Subscriber};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::{Layer, filter::filter_fn, registry::LookupSpan};

pub const TARGET: &str = "hooklatch_trace";

static PROVIDER: OnceLock<SdkTracerProvider> = OnceLock::new();

/// A span with a name, an OpenTelemetry kind and attributes. Its fields are not evaluated unless it is exported.
#[macro_export]
macro_rules! span {
    ($name:expr, $kind:literal $(, $($fields:tt)*)?) => {
        match $crate::trace::is_on() {
            true => $crate::tracing::info_span!(target: $crate::trace::TARGET, parent: None, "span", otel.name = %$name, otel.kind = $kind $(, $($fields)*)?),
            false => $crate::tracing::Span::none(),
        }
    };
}

/// Nothing if no collector is configured. Spans leave from a thread of their own through a bounded queue, so a
/// collector that is down only loses them.
pub(crate) fn layer<S>(service: &str, otlp_url: Option<&str>) -> Result<Option<impl Layer<S> + use<S>>, std::io::Error>
where
    S: Subscriber + for<'a> LookupSpan<'a>,
{
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let is_in_environment =
        variable("OTEL_EXPORTER_OTLP_ENDPOINT").or(variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")).is_some();
    if (otlp_url.is_none() && !is_in_environment) || variable("OTEL_SDK_DISABLED").is_some_and(|value| value == "true")
    {
        return Ok(None);
    }
    let mut exporter = SpanExporter::builder().with_http();
    if let Some(url) = otlp_url {
        exporter =
            exporter.with_endpoint(format!("{}/v1/traces", url.trim_end_matches('/').trim_end_matches("/v1/traces")));
    }
    let resource =
        Resource::builder().with_service_name(variable("OTEL_SERVICE_NAME").unwrap_or_else(|| service.to_owned()));
    let exporter = exporter.build().map_err(std::io::Error::other)?;
    let provider = PROVIDER.get_or_init(|| {
        SdkTracerProvider::builder().with_resource(resource.build()).with_batch_exporter(exporter).build()
    });
    let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("hooklatch"));
    let layer = layer.with_location(false).with_threads(false).with_target(false).with_tracked_inactivity(false);
    Ok(Some(layer.with_filter(filter_fn(|metadata| metadata.target() == TARGET))))
}

/// Sends what is queued, but does not wait long for a collector that is down.
pub(crate) fn flush() {
    if let Some(provider) = PROVIDER.get() {
        let _ = provider.shutdown_with_timeout(Duration::from_secs(1));
    }
}

pub fn is_on() -> bool {
    PROVIDER.get().is_some()
}

fn context(traceparent: &str) -> Context {
    TraceContextPropagator::new()
        .extract_with_context(&Context::new(), &HashMap::from([("traceparent".to_owned(), traceparent.to_owned())]))
}

/// The trace's ID, for logs and links, if it was sampled.
pub fn id(traceparent: &str) -> Option<&str> {
    traceparent.split('-').nth(1).filter(|_| traceparent.ends_with('1'))
}

/// For spans made by [`span!`]. All of it does nothing when there is no collector.
pub trait Traced: Sized {
    fn child_of(self, traceparent: &str) -> Self;
    fn linked_to<'a>(self, traceparents: impl IntoIterator<Item = &'a str>) -> Self;
    /// Empty if the span is not exported.
    fn traceparent(&self) -> String;
    /// A fixed word. Reasons stay in the ledger, as they can quote a payload.
    fn outcome(&self, outcome: &'static str, is_failure: bool);
}

impl Traced for Span {
    fn child_of(self, traceparent: &str) -> Self {
        if !self.is_disabled() {
            let _ = self.set_parent(context(traceparent));
        }
        self
    }

    fn linked_to<'a>(self, traceparents: impl IntoIterator<Item = &'a str>) -> Self {
        if !self.is_disabled() {
            traceparents
                .into_iter()
                .for_each(|traceparent| self.add_link(context(traceparent).span().span_context().clone()));
        }
        self
    }

    fn traceparent(&self) -> String {
        let mut carrier = HashMap::new();
        if !self.is_disabled() {
            TraceContextPropagator::new().inject_context(&self.context(), &mut carrier);
        }
        carrier.remove("traceparent").unwrap_or_default()
    }

    fn outcome(&self, outcome: &'static str, is_failure: bool) {
        if !self.is_disabled() {
            self.set_attribute("outcome", outcome);
            if is_failure {
                self.set_status(opentelemetry::trace::Status::error(outcome));
            }
        }
    }
}
