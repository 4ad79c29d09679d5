//! The read-only mode, and hidden payloads.

use crate::support::{CHANGES, Site};
use anyhow::Result;
use sendoff_core::{Envelope, OffsetDateTime};
use sendoff_runtime::admin::identify_cause;
use sendoff_test_harness::{Db, HOUR, build_delayed_event, on, publish};
use std::collections::{BTreeMap, VecDeque};

const SECRET: &str = "hunter-two";

/// Every page that links lead to from the overview, by its path and its query without `back`.
async fn crawl_pages<S>(site: &Site<S>) -> BTreeMap<String, String> {
    let (mut pages, mut links) = (BTreeMap::new(), VecDeque::from(["/overview".to_owned()]));
    while let Some(link) = links.pop_front() {
        if pages.contains_key(&link) {
            continue;
        }
        let body = site.get(&link).await.assert_status(200).body.clone();
        for rest in body.split("href=\"").skip(1) {
            let href = rest.split_once('"').unwrap().0.replace("&amp;", "&");
            links.push_back(format!("/{}", href.split("&back=").next().unwrap()));
        }
        pages.insert(link, body);
    }
    pages
}

on!(every store => restricted_dashboard_offers_no_change_and_can_hide_payloads);
async fn restricted_dashboard_offers_no_change_and_can_hide_payloads(db: &Db) -> Result<()> {
    db.open_migrated().await?;
    let sendoff = db.builder().await?.trail().build()?;
    let read_only = Site::from_handle(sendoff.clone(), |it| it.read_only().router());
    let redacted = Site::from_handle(sendoff.clone(), |it| it.hide_payloads().read_only().router());
    let build_secret_event = || Envelope::builder("a.b", SECRET).key("k").tenant_id("acme").request_id(SECRET).build();
    let delayed_event = build_delayed_event("later", SECRET, OffsetDateTime::now_utc() + HOUR);
    publish(&sendoff, [build_secret_event()?, build_secret_event()?, delayed_event]).await?;
    read_only.run_subscriber("mail", |_| Some(SECRET.into())).await;

    let cause = identify_cause(SECRET);
    for (site, is_visible) in [(&read_only, true), (&redacted, false)] {
        let pages = crawl_pages(site).await;
        for prefix in ["/overview", "/errors", "/dead-letters", "/dead-letter?", "/event?"] {
            let has_secret = pages.iter().any(|(link, body)| link.starts_with(prefix) && body.contains(SECRET));
            assert!(pages.keys().any(|link| link.starts_with(prefix)) && has_secret == is_visible, "{prefix}");
        }
        for (link, body) in &pages {
            assert!(!body.contains(r#"method="post""#), "{link}");
            assert!(is_visible || !(body.contains(SECRET) || body.contains(&cause)), "{link}");
        }
        for change in CHANGES {
            site.post(change, &[("subscriber", "mail")]).await.assert_status(403).assert_contains("read-only");
        }
        assert_eq!((site.is_paused("mail").await, site.count_dead_letters().await), (false, 1));
    }
    for page in ["/dead-letters?", "/errors?", "/dead-letter?id=1&", "/bus-dead-letters?", "/replay?"] {
        for text in ["hunter", "absent"] {
            redacted.get(&format!("{page}error={text}")).await.assert_status(403);
        }
    }
    redacted.get(&format!("/dead-letters?cause={cause}")).await.assert_status(403);
    Ok(())
}
