use crate::support::Site;
use anyhow::Result;
use sendoff_core::{Envelope, FailureState};
use sendoff_test_harness::{Db, build_event_of_type, build_keyed_event, get_label, on, publish};
use std::time::Duration;

async fn create_three_dead_letters() -> Site {
    let site = Site::new();
    site.publish_dead_letter("mail", build_event_of_type("order.created"), "SMTP 100% down").await;
    site.publish_dead_letter("mail", build_event_of_type("user.created"), "bad address").await;
    site.publish_dead_letter("search", build_event_of_type("order.paid"), "smtp timeout").await;
    site
}

#[tokio::test]
async fn search_narrows_by_every_field() {
    let site = create_three_dead_letters().await;
    for (query, matches) in [
        ("subscriber=&type=&error=&state=", 3),
        ("subscriber=mail", 2),
        ("type=order.*", 2),
        ("type=order.paid,+user.created", 2),
        ("error=smtp", 2),
        ("error=+smtp+&subscriber=+mail+&type=+order.*+", 1),
        ("error=%25", 1),
        ("error=smtp&subscriber=mail", 1),
        ("state=resolved", 0),
        ("state=any", 3),
    ] {
        let page = site.get(&format!("/dead-letters?{query}")).await;
        assert_eq!(page.extract_between(r#"id="matches"><strong>"#, "<"), matches.to_string(), "{query}");
        assert_eq!(page.body.matches("dead-letter?id=").count(), matches, "{query}");
    }
}

#[tokio::test]
async fn paging_keeps_the_filter_and_shows_each_row_once() {
    let site = Site::new();
    for _ in 0..100 {
        site.publish_dead_letter("a&b", build_event_of_type("a.b"), "selected").await;
        site.publish_dead_letter("other", build_event_of_type("a.b"), "excluded").await;
    }
    let first = site.get("/dead-letters?subscriber=a%26b").await;
    let second =
        site.get(&format!("/{}", first.assert_contains("1–50").extract_between(r#"rel="next" href=""#, "\""))).await;
    second.assert_contains("51–100").assert_lacks("Next page").assert_lacks("excluded");
    let confirmation = second.extract_between(r#"class="button primary" href=""#, "\"");
    site.get(&format!("/{confirmation}")).await.assert_contains("Replay 100 dead letters?");
}

#[tokio::test]
async fn bulk_change_touches_only_the_filter() {
    let site = create_three_dead_letters().await;
    let confirmation = site.get("/replay?error=smtp").await;
    site.confirm(confirmation.assert_contains("Replay 2 dead letters?"), "")
        .await
        .assert_contains("Replayed 2 dead letters.");
    let stats = site.sendoff.dlq().get_failure_stats().await.unwrap();
    assert_eq!((stats.dead, stats.retrying), (1, 2));
    let stale_form = site.submit_form(&confirmation, &[("form_id", "another")]).await;
    site.follow_redirect(&stale_form).await.assert_contains("Skipped 2 dead letters").assert_lacks("Replayed");
}

#[tokio::test]
async fn bulk_change_spares_what_died_after_the_confirmation_was_shown() {
    let site = create_three_dead_letters().await;
    let confirmation = site.get("/resolve").await;
    // A minute each way, so that the time a request takes cannot decide the test.
    let seen: u64 = confirmation.extract_between(r#"name="seen" value=""#, "\"").parse().unwrap();
    site.store.advance_clock(Duration::from_secs(120));
    let late = site.publish_dead_letter("mail", build_event_of_type("order.created"), "unseen").await;
    site.submit_form(&confirmation, &[("seen", &(seen - 60_000_000).to_string())]).await.assert_status(303);
    assert_eq!(site.count_dead_letters().await, 1);
    assert_eq!(site.sendoff.dlq().get_failed_event_by_id(late).await.unwrap().unwrap().state, FailureState::Dead);
}

#[tokio::test]
async fn bulk_change_covers_several_batches_of_scattered_ids() {
    let site = Site::new();
    for index in 0..3300 {
        site.publish_dead_letter(if index % 3 == 0 { "search" } else { "mail" }, build_event_of_type("a.b"), "refused")
            .await;
    }
    site.confirm(&site.get("/replay?subscriber=mail").await, "").await.assert_contains("Replayed 2,200 dead letters.");
    assert_eq!(site.count_dead_letters().await, 1100);
}

#[tokio::test]
async fn one_dead_letter_is_replayed_or_resolved_alone() {
    let site = create_three_dead_letters().await;
    let [replayed, resolved] = [
        site.publish_dead_letter("mail", build_event_of_type("a.b"), "x").await,
        site.publish_dead_letter("mail", build_event_of_type("a.b"), "y").await,
    ];
    site.confirm(&site.get(&format!("/dead-letter?id={replayed}")).await, "")
        .await
        .assert_contains("Replayed 1 dead letter.");
    site.confirm(&site.get(&format!("/resolve?id={resolved}")).await, "Ada")
        .await
        .assert_contains("Resolved 1 dead letter.");
    let row = async |id| site.sendoff.dlq().get_failed_event_by_id(id).await.unwrap().unwrap();
    assert_eq!(row(replayed).await.state, FailureState::Retrying);
    assert_eq!(row(resolved).await.resolved_by.as_deref(), Some("Ada"));
    assert_eq!(site.count_dead_letters().await, 3);
}

#[tokio::test]
async fn bad_input_is_explained_and_changes_nothing() {
    let site = create_three_dead_letters().await;
    site.get("/dead-letters?type=or*der")
        .await
        .assert_status(400)
        .assert_contains("type pattern")
        .assert_contains(r#"value="or*der""#);
    for page in ["dead-letters", "errors", "subscriber", "remove"] {
        site.get(&format!("/{page}?subscriber=mial"))
            .await
            .assert_status(404)
            .assert_contains("no subscriber named &quot;mial&quot;");
    }
    site.get("/dead-letters?state=gone").await.assert_status(400).assert_contains("not a state");
    site.get("/dead-letters?error=%00").await.assert_status(400).assert_contains("NUL");
    site.get("/dead-letter?id=999").await.assert_status(404).assert_contains("no dead letter #999");
    site.get("/event?id=7").await.assert_status(400).assert_contains("UUID");
    site.get("/event?id=67e55044-10b1-426f-9247-bb680e5fe0c8")
        .await
        .assert_status(404)
        .assert_contains("no such event");
    site.post("/pause", &[("subscriber", "nobody")]).await.assert_status(404).assert_contains("nobody");
    site.post("/resolve", &[]).await.assert_status(400);
    let build_form = |ids| [("seen", "18446744073709551615"), ("position", "0"), ("history_id", "0"), ("ids", ids)];
    for query in ["id=", "id=x", "type=or*der"] {
        site.post(&format!("/resolve?{query}"), &build_form("1.3")).await.assert_status(400);
    }
    for ids in ["1", "1.x", "2.-1", "1.1000001", "9223372036854775807.1"] {
        site.post("/resolve", &build_form(ids)).await.assert_status(400).assert_contains("ids");
    }
    assert_eq!(site.count_dead_letters().await, 3);
}

on!(every store => search_survives_opening_a_row_cancelling_and_acting);
async fn search_survives_opening_a_row_cancelling_and_acting(db: &Db) -> Result<()> {
    let site = Site::open(db).await;
    for (key, tenant) in [("k&1", "acme"), ("k&1", "acme"), ("k&1", "other"), ("k2", "acme")] {
        site.publish_dead_letter("mail", Envelope::builder("a.b", "").key(key).tenant_id(tenant).build()?, "refused")
            .await;
    }
    let list_link = "/dead-letters?key=k%261&tenant=acme";
    let list = site.get("/dead-letters?key=+k%261+&tenant=acme+").await;
    let detail = site.follow_link(list.assert_contains("<strong>2</strong>"), "#1").await;
    assert_eq!(detail.find_link("Go back"), list_link);
    let confirmation = site.follow_link(&detail, "Resolve…").await;
    assert_eq!(confirmation.find_link("Cancel"), list_link);
    assert_eq!(site.follow_link(&confirmation, "#1").await.find_link("Go back"), list_link);
    assert_eq!(site.follow_link(&list, "Resolve all…").await.find_link("Cancel"), list_link);
    let list = site.confirm(&confirmation, "").await;
    let detail = site.follow_link(list.assert_contains("<strong>1</strong>"), "#2").await;
    assert_eq!(format!("/{}", site.submit_form(&detail, &[]).await.get_location()), list_link);
    Ok(())
}

on!(every store => delivered_and_discarded_dead_letters_are_told_apart);
async fn delivered_and_discarded_dead_letters_are_told_apart(db: &Db) -> Result<()> {
    let site = Site::open(db).await;
    let events = [build_event_of_type("a.replayed"), build_event_of_type("a.resolved")];
    let [replayed_page, resolved_page] = events.each_ref().map(|event| format!("/event?id={}", event.event_id()));
    publish(&site.sendoff, events).await?;
    site.run_subscriber("mail", |_| Some("old error".into())).await;
    site.confirm(&site.get("/replay?type=a.replayed").await, "").await;
    site.confirm(&site.get("/resolve?type=a.resolved").await, "Ada").await;
    site.run_subscriber("mail", |_| None).await;

    for page in ["/dead-letters?state=delivered", &replayed_page] {
        let page = site.get(page).await;
        page.assert_contains(r#"good">delivered after replay"#).assert_lacks("old error").assert_lacks("a.resolved");
    }
    for page in ["/dead-letters?state=discarded", &resolved_page] {
        site.get(page).await.assert_order(&[r#"idle">discarded"#, "by <bdi>Ada", "UTC"]).assert_lacks("a.replayed");
    }
    Ok(())
}

on!(every store => held_delivery_and_its_blocker_link_to_each_other);
async fn held_delivery_and_its_blocker_link_to_each_other(db: &Db) -> Result<()> {
    let site = Site::open(db).await;
    let events = ["poison", "second", "third"].map(|label| build_keyed_event("k", label));
    let held_page = format!("/event?id={}", events[2].event_id());
    publish(&site.sendoff, events).await?;
    site.run_subscriber("mail", |event| (get_label(event) == "poison").then(|| "refused".into())).await;

    site.follow_link(&site.get(&held_page).await, "a dead event").await.assert_contains("&quot;poison&quot;");
    let get_first_row = async |state| {
        let query = site.get(&format!("/dead-letters?state={state}")).await.extract_between("dead-letter?", "\"");
        site.get(&format!("/dead-letter?{query}")).await
    };
    get_first_row("dead").await.assert_order(&["Waiting behind it", ">held<", ">held<"]).assert_lacks("Held by");
    get_first_row("held").await.assert_order(&["Held by", ">dead<", "refused"]);
    Ok(())
}
