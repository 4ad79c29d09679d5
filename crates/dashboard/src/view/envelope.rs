use super::{format_count, format_event_link, format_key_link, format_link, render_timestamp};
use crate::access::Access;
use jsonformat::Indentation;
use maud::{Markup, html};
use sendoff_core::Envelope;
use serde_json::value::RawValue;
use std::{borrow::Cow, io::Cursor};

pub(crate) fn render_envelope(event: &Envelope, access: Access) -> Markup {
    let format_search_link = |name, value: &str| format_link("events", &[(name, value)]);
    // The request id is part of the metadata.
    let request_id = event.request_id().filter(|_| access.can_read_payloads());
    let linked_fields = [
        event.key().map(|key| ("Key", key, format_key_link(key))),
        event.tenant_id().map(|id| ("Tenant", id, format_search_link("tenant", id))),
        request_id.as_deref().map(|id| ("Request id", id, format_search_link("request_id", id))),
    ];
    let aggregate_fields = [("Aggregate type", event.aggregate_type()), ("Aggregate id", event.aggregate_id())];
    html! {
        h2 { "Event" }
        section.card {
            dl.facts {
                dt { "Id" } dd { a href=(format_event_link(event.event_id())) { code { (event.event_id()) } } }
                dt { "Type" } dd { code { (event.event_type()) } " version " (event.schema_version()) }
                dt { "Source" } dd { (event.source()) }
                dt { "Published" } dd { (render_timestamp(event.timestamp())) }
                @if let Some(at) = event.deliver_at() { dt { "Deliver at" } dd { (render_timestamp(at)) } }
                @for (name, value, link) in linked_fields.into_iter().flatten() {
                    dt { (name) } dd { a href=(link) { code { (value) } } }
                }
                @for (name, value) in aggregate_fields {
                    @if let Some(value) = value { dt { (name) } dd { code { (value) } } }
                }
            }
            @if access.can_read_payloads() {
                h3 { "Payload " span.muted { (format_count(event.payload().len() as u64)) " bytes" } }
                pre #payload { (indent_json(event.payload())) }
                @if event.metadata() != "{}" { h3 { "Metadata" } pre #metadata { (indent_json(event.metadata())) } }
            } @else {
                p.muted { "This dashboard hides payloads, metadata and error text." }
            }
        }
    }
}

/// Changes only the white space between tokens, so numbers, escapes and the order of keys stay as they were stored.
///
/// What is not JSON is left as it is. So is what is nested so deeply that its indentation would fill the memory.
fn indent_json(json: &str) -> Cow<'_, str> {
    let indent = || {
        serde_json::from_str::<&RawValue>(json).ok()?;
        let mut buffer = Cursor::new(vec![0; json.len() * 8 + 4096].into_boxed_slice());
        jsonformat::format_reader_writer(json.as_bytes(), &mut buffer, Indentation::TwoSpace).ok()?;
        Some(str::from_utf8(&buffer.get_ref()[..buffer.position() as usize]).ok()?.trim_end().to_owned())
    };
    indent().map_or(Cow::Borrowed(json), Cow::Owned)
}
