//! Searching events, with and without the index.

use crate::support::*;
use sendoff::admin::{EraseTarget, EventQuery, Retention};

/// One segment of the index, and a few more.
const EVENT_COUNT: usize = 65_536 + 100;
const REQUEST_ID: &str = "é/\"7";

fn query_key(key: &str) -> EventQuery {
    EventQuery { key: Some(key.into()), ..EventQuery::default() }
}

/// The labels of every page.
async fn search_labels(sendoff: &Sendoff, mut query: EventQuery) -> Result<Vec<String>> {
    let mut labels = Vec::new();
    loop {
        let page = sendoff.admin().search_events(&query).await?;
        labels.extend(get_labels(page.events.iter().map(|found| &found.event)));
        query.before = page.next_before;
        if query.before.is_none() {
            return Ok(labels);
        }
    }
}

async fn count_index_settings(sendoff: &Sendoff) -> Result<usize> {
    Ok(sendoff.store()?.list_settings("search:").await?.len())
}

on!(every store => key_and_request_id_are_found_before_and_after_indexing_and_pruning);
async fn key_and_request_id_are_found_before_and_after_indexing_and_pruning(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    // The edges of the log, of a block and of the segment.
    let indexes = [0, 255, 256, 40_000, 65_535, 65_536, EVENT_COUNT - 1];
    let filler = build_typed_event("filler", "");
    let build_event = |index: usize| match index {
        _ if !indexes.contains(&index) => filler.clone(),
        256 => {
            Envelope::builder("shop.event", "256").key("k").metadata_value("request_id", REQUEST_ID).build().unwrap()
        }
        _ => build_keyed_event("k", &index.to_string()),
    };
    publish(&sendoff, (0..EVENT_COUNT).map(build_event).chain([build_keyed_event("other", "dead")])).await?;
    let expected = Vec::from_iter(indexes.iter().rev().map(usize::to_string));
    let check_searches = async || {
        assert_eq!(search_labels(&sendoff, EventQuery { limit: 2, ..query_key("k") }).await?, expected);
        assert_eq!(
            search_labels(&sendoff, EventQuery { request_id: Some(REQUEST_ID.into()), ..<_>::default() }).await?,
            ["256"]
        );
        assert!(
            search_labels(&sendoff, EventQuery { request_id: Some("7".into()), ..<_>::default() }).await?.is_empty()
        );
        anyhow::Ok(())
    };
    check_searches().await?;

    let subscriber = Probe::default().main_failing_by_label().types(["shop.*", "plain"]);
    let worker = sendoff.worker().subscribe(subscriber).start().await?;
    wait_until("the worker has indexed", async || Ok(sendoff.store()?.get_setting("search_index").await?.is_some()))
        .await?;
    assert_eq!(count_index_settings(&sendoff).await?, 2);
    worker.idle().await;
    worker.stop().await;
    check_searches().await?;

    sendoff.admin().maintain(&Retention { events: Duration::ZERO, ..Retention::default() }).await?;
    assert_eq!(count_index_settings(&sendoff).await?, 0);
    assert!(search_labels(&sendoff, query_key("k")).await?.is_empty());
    assert_eq!(search_labels(&sendoff, query_key("other")).await?, ["dead"]);
    Ok(())
}

on!(memory => scan_that_is_cut_short_says_so_and_continues);
async fn scan_that_is_cut_short_says_so_and_continues(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    let first = Envelope::builder("shop.event", "first").tenant_id("t").build()?;
    publish(&sendoff, [first].into_iter().chain(std::iter::repeat_n(build_event("other"), 140_000))).await?;
    let query = EventQuery { tenant_id: Some("t".into()), ..EventQuery::default() };
    let page = sendoff.admin().search_events(&query).await?;
    assert!(page.is_cut_short && page.events.is_empty());
    assert_eq!(search_labels(&sendoff, query).await?, ["first"]);
    Ok(())
}

on!(memory => index_of_another_log_is_not_used);
async fn index_of_another_log_is_not_used(db: &Db) -> Result<()> {
    let (sendoff, other) = (db.open_migrated().await?, Sendoff::new(sendoff::memory::MemoryStore::new()));
    for (sendoff, key) in [(&sendoff, "k"), (&other, "other")] {
        let fillers = std::iter::repeat_n(build_event(""), EVENT_COUNT);
        publish(sendoff, [build_keyed_event(key, "first")].into_iter().chain(fillers)).await?;
    }
    other.admin().maintain(&Retention::default()).await?;
    for (name, value) in other.store()?.list_settings("search").await? {
        sendoff.store()?.put_setting(&name, Some(&value)).await?;
    }
    assert_eq!(count_index_settings(&sendoff).await?, 1);
    assert_eq!(search_labels(&sendoff, query_key("k")).await?, ["first"]);
    Ok(())
}

on!(postgres => request_id_is_found_however_it_was_escaped_until_it_is_erased);
async fn request_id_is_found_however_it_was_escaped_until_it_is_erased(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    db.execute(r#"select sendoff.publish('a', '"sql"', key => 'k', metadata => '{"request_id": "\u00e9\/\"7"}')"#)
        .await?;
    let query = EventQuery { request_id: Some(REQUEST_ID.into()), ..EventQuery::default() };
    assert_eq!(search_labels(&sendoff, query.clone()).await?, ["sql"]);
    sendoff.admin().erase(&EraseTarget::Key("k".into())).await?;
    assert!(search_labels(&sendoff, query).await?.is_empty());
    Ok(())
}

on!(postgres => adjacent_time_ranges_miss_no_late_commit);
async fn adjacent_time_ranges_miss_no_late_commit(db: &Db) -> Result<()> {
    let sendoff = db.open_migrated().await?;
    let mut unit = sendoff.begin().await?;
    sendoff.publish_returning(&mut unit, build_keyed_event("k", "late")).await?;
    let time = Some(sendoff.store()?.get_time().await?);
    publish(&sendoff, [build_keyed_event("k", "prompt")]).await?;
    assert_eq!(search_labels(&sendoff, query_key("k")).await?, ["prompt"]);
    unit.commit().await?;
    assert!(search_labels(&sendoff, EventQuery { until: time, ..query_key("k") }).await?.is_empty());
    assert_eq!(search_labels(&sendoff, EventQuery { since: time, ..query_key("k") }).await?, ["late", "prompt"]);
    Ok(())
}
