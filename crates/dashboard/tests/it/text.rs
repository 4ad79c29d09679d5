use crate::support::Site;
use sendoff_core::Envelope;

const MARKUP: &str = r#""></pre><script>alert(1)</script>&amp;"#;

async fn get_rendered_payloads(json: &str) -> Vec<String> {
    let (site, event) = (Site::new(), Envelope::builder_raw("a.b", json).build().unwrap());
    let by_event = format!("/event?id={}", event.event_id());
    let by_dead_letter = format!("/dead-letter?id={}", site.publish_dead_letter("mail", event, "boom").await);
    let pages = [site.get(&by_event).await, site.get(&by_dead_letter).await];
    pages.iter().map(|page| page.extract_between(r#"<pre id="payload">"#, "</pre>")).collect()
}

#[tokio::test]
async fn numbers_escapes_and_key_order_stay_exact() {
    let json = r#"{"z":9007199254740993,"a":340282366920938463463374607431768211455,"m":[0.123456789012345678901234567890,1E+400,-0],"z":"\u0000\\\"{,é"}"#;
    for shown in get_rendered_payloads(json).await {
        assert!(shown.lines().count() > 5, "{shown}");
        assert_eq!(shown.split_whitespace().collect::<String>(), json);
    }
}

#[tokio::test]
async fn deeply_nested_payload_is_shown_without_indentation() {
    let json = "[".repeat(100_000) + &"]".repeat(100_000);
    assert!(get_rendered_payloads(&json).await.iter().all(|shown| *shown == json));
}

#[tokio::test]
async fn stored_and_typed_text_is_never_markup() {
    let site = Site::new();
    site.register(MARKUP).await;
    let event = Envelope::builder("a.b", MARKUP).source(MARKUP).key(MARKUP).aggregate(MARKUP, MARKUP).tenant_id(MARKUP);
    let event = event.metadata_value(MARKUP, MARKUP).build().unwrap();
    let event_id = event.event_id();
    let id = site.publish_dead_letter(MARKUP, event, MARKUP).await;
    let encode = |name| serde_urlencoded::to_string([(name, MARKUP)]).unwrap();
    let mut pages = ["/", "/subscribers", "/dead-letters", "/errors", "/events"].map(String::from).to_vec();
    pages.extend([
        format!("/dead-letter?id={id}"),
        format!("/event?id={event_id}"),
        format!("/event?{}", encode("id")),
    ]);
    for field in ["subscriber", "type", "key", "tenant", "error", "cause", "state"] {
        pages.push(format!("/dead-letters?{}", encode(field)));
    }
    pages.push(format!("/resolve?{}&{}", encode("subscriber"), encode("error")));
    pages.extend(
        ["key", "request_id", "tenant", "type", "since", "until"].map(|field| format!("/events?{}", encode(field))),
    );
    pages.extend(["subscriber", "reset", "remove"].map(|page| format!("/{page}?{}", encode("subscriber"))));
    pages.extend(["key", "cancel"].map(|page| format!("/{page}?{}", encode("key"))));
    for page in pages {
        site.get(&page).await.assert_contains("&lt;script&gt;").assert_lacks("<script");
    }
    site.confirm(&site.get("/resolve").await, MARKUP).await;
    let resolved = site.get(&format!("/dead-letter?id={id}")).await;
    assert_eq!(resolved.assert_lacks("<script").extract_between("by <bdi>", "</bdi>"), MARKUP);
}

#[tokio::test]
async fn subscriber_with_any_name_can_be_paused_and_resumed() {
    for id in ["..", "a/b?c#d", " 100% & more+ ", "почта 📬", MARKUP] {
        let site = Site::new();
        site.register(id).await;
        let in_form = site.get("/subscribers").await.extract_between(r#"name="subscriber" value=""#, "\"");
        for (change, paused) in [("/pause", true), ("/resume", false)] {
            site.post(change, &[("subscriber", &in_form)]).await.assert_status(303);
            assert_eq!(site.is_paused(id).await, paused, "{id}");
        }
        site.publish_dead_letter(id, Envelope::new("a.b", "").unwrap(), "refused").await;
        site.follow_link(&site.get("/").await, "Show dead letters").await.assert_contains("<strong>1</strong> match");
    }
}
