//! A restore reuses positions and dead-letter ids while the dashboard keeps running.

use crate::support::Site;
use sendoff_core::{Envelope, FailureId, Lookup, Start};
use sendoff_runtime::Subscriber;
use sendoff_sqlite::SqliteStore;
use sendoff_test_harness::{Backup, Db};
use sendoff_test_harness::{build_event_of_type, wait_until};
use std::time::Duration;

struct Fixture {
    site: Site<SqliteStore>,
    db: Db,
}

impl Fixture {
    async fn start() -> Self {
        let db = Db::sqlite();
        let store = SqliteStore::open(db.sqlite_path()).await.unwrap();
        let site = Site::from_store(store, |dashboard| dashboard.sample_every(Duration::ZERO).router());
        site.sendoff.migrate().await.unwrap();
        Self { site, db }
    }

    fn create_backup(&self) -> Backup {
        Backup::create(&self.db).unwrap()
    }

    fn restore_backup(&self, backup: &Backup) {
        backup.restore(&self.db).unwrap();
    }

    async fn add_dead_letter(&self, subscriber: &str, event: &Envelope) -> FailureId {
        let sendoff = &self.site.sendoff;
        let entry = sendoff.store().unwrap().find_entries(Lookup::Event(event.event_id())).await.unwrap().remove(0);
        sendoff.dlq().add_failed_event(subscriber, &entry, "refused").await.unwrap()
    }
}

#[tokio::test]
async fn link_from_before_a_restore_does_not_open_another_dead_letter() {
    // The log is the same before and after, so only the dead letter's own fields can tell the two apart.
    let (fixture, events) = (Fixture::start().await, [build_event_of_type("a.b"), build_event_of_type("a.c")]);
    let site = &fixture.site;
    site.sendoff.publish_many(events.clone()).await.into_result().unwrap();
    let empty_backup = fixture.create_backup();
    let id = fixture.add_dead_letter("mail", &events[0]).await;
    let detail_link = format!("/dead-letter?{}", site.get("/dead-letters").await.extract_between("dead-letter?", "\""));
    let detail = site.get(&detail_link).await;
    let resolve_link = format!("/resolve?{}", detail.extract_between("resolve?", "\""));

    for (subscriber, event) in [("mail", &events[1]), ("search", &events[0])] {
        fixture.restore_backup(&empty_backup);
        assert_eq!(fixture.add_dead_letter(subscriber, event).await, id);
        site.get(&detail_link).await.assert_status(404).assert_contains("restore");
        site.get(&resolve_link).await.assert_contains("No dead letter matches");
        site.follow_redirect(&site.submit_form(&detail, &[("form_id", subscriber)]).await)
            .await
            .assert_contains("Skipped 1 dead letter");
        assert_eq!(site.count_dead_letters().await, 1);
    }
}

#[tokio::test]
async fn bulk_form_skips_a_dead_letter_that_a_restore_reopened() {
    let fixture = Fixture::start().await;
    let site = &fixture.site;
    let reopened_id = site.publish_dead_letter("mail", build_event_of_type("a.b"), "refused").await;
    site.publish_dead_letter("mail", build_event_of_type("a.c"), "refused").await;
    let both_backup = fixture.create_backup();
    let _ = site.sendoff.dlq().mark_retrying(reopened_id).await.unwrap();
    let form = site.get("/resolve").await;

    fixture.restore_backup(&both_backup);
    site.confirm(form.assert_contains("Resolve 1 dead letter?"), "").await.assert_contains("Resolved 1 dead letter.");
    site.get("/dead-letters").await.assert_contains("a.b").assert_lacks("a.c");
}

#[tokio::test]
async fn form_from_another_history_is_refused() {
    let fixture = Fixture::start().await;
    let site = &fixture.site;
    let empty_backup = fixture.create_backup();
    let id = site.publish_dead_letter("mail", build_event_of_type("a.b"), "refused").await;
    let first_backup = fixture.create_backup();
    fixture.restore_backup(&empty_backup);
    assert_eq!(site.publish_dead_letter("mail", build_event_of_type("a.c"), "refused").await, id);
    let forms = [site.get("/replay").await, site.get("/resolve").await];

    fixture.restore_backup(&first_backup);
    for form in &forms {
        site.submit_form(form, &[]).await.assert_status(409).assert_contains("restore");
    }
    assert_eq!(site.count_dead_letters().await, 1);
}

#[tokio::test]
async fn reset_form_from_another_history_is_refused() {
    let fixture = Fixture::start().await;
    let site = &fixture.site;
    let subscriber = Subscriber::new("mail", Start::Beginning, |_| async { Ok(()) });
    site.sendoff.worker().subscribe(subscriber).run_until_idle().await.unwrap();
    let empty_backup = fixture.create_backup();
    site.sendoff.publish(build_event_of_type("a.b")).await.into_result().unwrap();
    let first_backup = fixture.create_backup();
    fixture.restore_backup(&empty_backup);
    site.sendoff.publish(build_event_of_type("a.c")).await.into_result().unwrap();
    let form = site.get("/reset?subscriber=mail&to=now").await;

    fixture.restore_backup(&first_backup);
    site.submit_form(&form, &[]).await.assert_status(409).assert_contains("restore");
    assert_eq!(site.sendoff.admin().status().await.unwrap().subscribers[0].position, 0);
}

#[tokio::test]
async fn restore_discards_the_cached_search_of_the_log() {
    let fixture = Fixture::start().await;
    let site = &fixture.site;
    let subscriber = Subscriber::new("mail", Start::Beginning, |_| async { Ok(()) }).types(["a.*"]);
    site.sendoff.worker().subscribe(subscriber).run_until_idle().await.unwrap();
    let empty_backup = fixture.create_backup();
    site.sendoff.publish(build_event_of_type("other")).await.into_result().unwrap();
    site.get("/").await.assert_contains("All clear");

    fixture.restore_backup(&empty_backup);
    site.sendoff.publish(build_event_of_type("a.b")).await.into_result().unwrap();
    site.get("/").await.assert_contains("1 pending").assert_lacks("All clear");
}

#[tokio::test]
async fn restore_is_a_gap_in_the_throughput_plot() {
    let fixture = Fixture::start().await;
    let site = &fixture.site;
    let empty_backup = fixture.create_backup();
    site.sendoff.publish_many(vec![build_event_of_type("a.b"); 500]).await.into_result().unwrap();
    let long_backup = fixture.create_backup();
    fixture.restore_backup(&empty_backup);
    site.sendoff.publish(build_event_of_type("a.c")).await.into_result().unwrap();

    // A new router has no samples of the steps above, and nothing is published from here on.
    let site = Site::from_store(site.store.clone(), |dashboard| dashboard.sample_every(Duration::ZERO).router());
    let get_plot = async || site.get("/").await.extract_between(r#"aria-label="Throughput"#, "</svg>");
    for (backup, segment_count) in [(None, 1), (Some(&long_backup), 2), (Some(&empty_backup), 3)] {
        backup.inspect(|backup| fixture.restore_backup(backup));
        let is_plotted = async || Ok(get_plot().await.matches(r#"<g class="first">"#).count() >= segment_count);
        wait_until("the plot has a segment for each history", is_plotted).await.unwrap();
    }
    // 2 is the top of the axis while every rate is 0.
    assert!(get_plot().await.contains(r#"text-anchor="end">2</text>"#));
}
