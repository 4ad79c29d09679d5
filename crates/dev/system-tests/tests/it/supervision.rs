//! A panic in one of a worker's own tasks is reported, and the task is restarted.

use crate::support::*;
use sendoff::RunningWorker;
use std::sync::Mutex;

/// Panics once, in the next call of the method that it was armed for.
#[derive(Clone, Default)]
struct PanicInjector(Arc<Mutex<Option<&'static str>>>);

impl PanicInjector {
    fn arm(&self, method: &'static str) {
        *self.0.lock().unwrap() = Some(method);
    }

    fn intercept_call(&self, method: &str) {
        let armed_method = self.0.lock().unwrap().take_if(|armed_method| *armed_method == method);
        assert!(armed_method.is_none(), "injected into {method}");
    }
}

/// Checks that the panic injected into `method` is reported, and that the events before and after it are handled.
async fn assert_recovery(sendoff: &Sendoff, worker: &RunningWorker, probe: &Probe, method: &str) -> Result<()> {
    let labels = ["before", "after"].map(|time| format!("{time}-{method}"));
    let report = format!("injected into {method}");
    let is_reported = async || Ok(worker.problem().is_some_and(|problem| problem.contains(&report)));
    let description = format!("the worker reports the panic in {method}");
    tokio::try_join!(wait_until(&description, is_reported), publish(sendoff, [build_keyed_event("k", &labels[0])]))?;

    publish(sendoff, [build_keyed_event("k", &labels[1])]).await?;
    let are_handled = async || Ok(labels.iter().all(|label| probe.labels().contains(label)));
    wait_until(&format!("delivery continues after the panic in {method}"), are_handled).await?;
    worker.idle().await;
    wait_until("the report is cleared", async || Ok(worker.problem().is_none())).await
}

on!(every bus => panic_in_a_subscription_call_is_reported_and_delivery_continues);
async fn panic_in_a_subscription_call_is_reported_and_delivery_continues(bus: &Bus) -> Result<()> {
    let (injector, probe) = (PanicInjector::default(), Probe::default());
    let bus_injector = injector.clone();
    let sendoff = open_intercepted(bus, move |method| {
        bus_injector.intercept_call(method);
        Ok(())
    })
    .await?;
    let worker = sendoff.worker().listen(probe.bus_subscriber("main")).start().await?;
    for method in ["receive", "acknowledge"] {
        injector.arm(method);
        assert_recovery(&sendoff, &worker, &probe, method).await?;
    }
    Ok(())
}

on!(every store => panic_in_a_store_call_is_reported_and_delivery_continues);
async fn panic_in_a_store_call_is_reported_and_delivery_continues(db: &Db) -> Result<()> {
    let (publisher, injector, probe) = (db.open_migrated().await?, PanicInjector::default(), Probe::default());
    let store_injector = injector.clone();
    let sendoff = intercept_store(&publisher, move |method| {
        store_injector.intercept_call(method);
        Ok(())
    })?;
    // Without retention, only the tasks that deliver call these methods.
    let worker = sendoff.worker().subscribe(probe.main()).without_retention().start().await?;
    worker.idle().await;
    for method in ["commit_checkpoint", "record_heartbeat", "poll_entries", "list_consumers"] {
        injector.arm(method);
        assert_recovery(&publisher, &worker, &probe, method).await?;
    }
    // A poll may bring a new event's page, but a subscriber that starts from a backlog must scan.
    worker.stop().await;
    publish(&publisher, [build_event("backlog")]).await?;
    // Before the start, since that scan may be the only one.
    injector.arm("scan_entries");
    let worker = sendoff.worker().subscribe(probe.main()).without_retention().start().await?;
    assert_recovery(&publisher, &worker, &probe, "scan_entries").await?;
    Ok(())
}
