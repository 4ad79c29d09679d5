//! What every change has in common: repeated requests, outages, the confirmation message and the way back.

use crate::support::Site;
use anyhow::Result;
use sendoff_core::{Decorated, Store, StoreDecorator, StoreError};
use sendoff_dashboard::Dashboard;
use sendoff_runtime::Sendoff;
use sendoff_test_harness::{Db, Gate, build_event_of_type, on};
use std::sync::Arc;

/// A store whose `method` waits at `gate`.
struct GatedStore {
    inner: Arc<dyn Store>,
    method: &'static str,
    gate: Gate,
}

impl StoreDecorator for GatedStore {
    fn get_inner(&self) -> &dyn Store {
        &*self.inner
    }

    async fn intercept<T: Send>(
        &self,
        method: &'static str,
        call: impl Future<Output = Result<T, StoreError>> + Send,
    ) -> Result<T, StoreError> {
        if method == self.method {
            self.gate.clone().pass().await.unwrap();
        }
        call.await
    }
}

pub fn add_gate(sendoff: &Sendoff, method: &'static str) -> (Sendoff, Gate) {
    let (inner, gate) = (sendoff.store().unwrap().clone(), Gate::default());
    (Sendoff::new(Decorated(GatedStore { inner, method, gate: gate.clone() })), gate)
}

on!(every store => double_click_on_resolve_reports_the_true_outcome);
async fn double_click_on_resolve_reports_the_true_outcome(db: &Db) -> Result<()> {
    let replica = Site::open(db).await;
    let (sendoff, gate) = add_gate(&replica.sendoff, "write_deliveries_if");
    for _ in 0..2 {
        replica.publish_dead_letter("mail", build_event_of_type("a.b"), "refused").await;
    }
    let site = Site::from_handle(sendoff, Dashboard::router);
    let confirmation = site.get("/resolve").await;
    // A browser aborts the first request.
    tokio::select! {
        _ = site.confirm(&confirmation, "Ada") => panic!("the change passed a closed gate"),
        arrival = gate.wait_for_arrival() => arrival?,
    }
    gate.open();
    for _ in 0..2 {
        site.confirm(&confirmation, "Ada").await.assert_contains(">Resolved 2 dead letters.<");
    }
    assert_eq!((gate.arrival_count(), site.count_dead_letters().await), (1, 0));
    replica.confirm(&confirmation, "Ada").await.assert_contains(">2 dead letters had already been discarded.<");
    Ok(())
}

#[tokio::test]
async fn change_times_out_if_the_store_is_silent() {
    let site = Site::new();
    site.register("mail").await;
    let site = Site::from_handle(add_gate(&site.sendoff, "update_consumer").0, Dashboard::router);
    let (subscribers, removal) = (site.get("/subscribers").await, site.get("/remove?subscriber=mail").await);
    let responses = tokio::join!(site.submit_form(&subscribers, &[]), site.submit_form(&removal, &[]));
    for (response, expected_link) in [(responses.0, "/subscribers"), (responses.1, "/subscriber?subscriber=mail")] {
        response.assert_status(503).assert_contains("no answer in 10 s").assert_lacks("refresh");
        assert_eq!(response.find_link("Go back"), expected_link);
    }
}

#[tokio::test]
async fn form_that_failed_in_an_outage_can_be_submitted_again() {
    let site = Site::new();
    site.publish_dead_letter("mail", build_event_of_type("a.b"), "refused").await;
    let confirmation = site.get("/replay?error=refused").await;
    site.store.set_available(false);
    let failure = site.submit_form(&confirmation, &[("by", "")]).await;
    assert_eq!(failure.assert_status(503).find_link("Go back"), "/dead-letters?error=refused");
    site.store.set_available(true);
    let page = site.confirm(&confirmation, "").await;
    assert_eq!(page.assert_contains("Replayed 1 dead letter.").headers["set-cookie"], "sendoff_notice=; Max-Age=0");
}

#[tokio::test]
async fn return_path_cannot_leave_the_dashboard() {
    let site = Site::new();
    site.register("mail").await;
    for (back, expected) in [
        ("//other.example", "subscribers"),
        ("https://other.example", "subscribers"),
        ("../admin", "subscribers"),
        ("", "subscribers"),
        ("key?key=a\r\nb é", "key?key=a%0D%0Ab+%C3%A9"),
    ] {
        let action = format!("/pause?{}", serde_urlencoded::to_string([("back", back)]).unwrap());
        assert_eq!(site.post(&action, &[("subscriber", "mail")]).await.get_location(), expected);
    }
}
