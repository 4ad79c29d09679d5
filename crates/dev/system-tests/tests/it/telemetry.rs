//! Spans, trace context and metrics.

use crate::support::*;
use sendoff::{BusSubscriber, with_request_id};
use tracing::{Instrument, info_span};

#[test]
fn publish_handle_and_store_calls_have_spans() {
    run_with_telemetry(async |telemetry| {
        let (sendoff, sent) = (Db::memory().open_migrated().await?, build_event("secret"));
        with_request_id("r-7", async { publish(&sendoff, [sent.clone()]).await }).await?;
        sendoff.worker().subscribe(Probe::default().main()).run_due().await?;
        let (publishes, handles) = (telemetry.spans("sendoff.publish"), telemetry.spans("sendoff.handle"));
        let ([publish], [handle]) = (&publishes[..], &handles[..]) else { panic!("{publishes:?} {handles:?}") };
        assert_eq!(get_attribute(publish, "event_type").as_deref(), Some("plain"));
        let fields = ["subscriber", "event_type", "event_id", "request_id", "attempt"];
        let id = sent.event_id().to_string();
        assert_eq!(fields.map(|it| get_attribute(handle, it).unwrap_or_default()), ["main", "plain", &id, "r-7", "1"]);
        assert!(!format!("{publish:?} {handle:?}").contains("secret"));
        let calls =
            Vec::from_iter(telemetry.spans("sendoff.store").iter().filter_map(|it| get_attribute(it, "operation")));
        assert!(
            ["poll_entries", "commit_checkpoint"].iter().all(|&expected| calls.iter().any(|it| it == expected)),
            "{calls:?}"
        );
        Ok(())
    });
}

/// The request's span is the parent of the first handler's, and that of the next, which runs on the bus.
fn trace_follows_an_event_and_its_follow_up(db: &Db) {
    let stream = RedisStream::start("");
    run_with_telemetry(async |telemetry| {
        let (sendoff, probe) = (stream.open_with_store(db).await?, Probe::default());
        async { publish(&sendoff, [build_event("a")]).await }.instrument(info_span!("request")).await?;
        let handle = sendoff.clone();
        let main = Subscriber::transactional("main", Start::Beginning, move |unit, _| {
            let sendoff = handle.clone();
            Box::pin(async move { Ok(sendoff.publish_on_commit(unit, build_typed_event("echo", "b")).await?) })
        });
        sendoff.worker().subscribe(main.types(["plain"])).run_until_idle().await?;
        stream.open().await?.worker().listen(probe.bus_subscriber("far").types(["echo"])).run_until_idle().await?;

        let (request, handles) = (telemetry.spans("request").remove(0), telemetry.spans("sendoff.handle"));
        let of = |id| handles.iter().find(|it| get_attribute(it, "subscriber").as_deref() == Some(id)).unwrap();
        for (parent, child) in [(&request, of("main")), (of("main"), of("far"))] {
            assert_eq!(child.span_context.trace_id(), request.span_context.trace_id());
            assert_eq!(child.parent_span_id, parent.span_context.span_id());
        }
        let (trace, parent) = (request.span_context.trace_id(), of("main").span_context.span_id());
        assert_eq!(probe.events()[0].metadata_value(Envelope::TRACEPARENT), Some(format!("00-{trace}-{parent}-01")));
        Ok(())
    });
}

#[test]
#[ignore = "needs PostgreSQL and Redis; run `cargo xtask test`"]
fn trace_context_goes_from_publisher_to_handler_and_through_redis() {
    [Db::memory(), Db::sqlite(), Db::postgres()].iter().for_each(trace_follows_an_event_and_its_follow_up);
}

#[test]
fn callers_own_trace_context_wins_and_a_malformed_one_is_harmless() {
    const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
    run_with_telemetry(async |telemetry| {
        let (sendoff, probe) = (Db::memory().open_migrated().await?, Probe::default());
        let with = |parent: &str| {
            let event = Envelope::builder("plain", "a").key("k").metadata_value(Envelope::TRACEPARENT, parent);
            event.metadata_value(Envelope::TRACESTATE, "vendor=1").build()
        };
        let events = [with(&format!("00-{TRACE}-00f067aa0ba902b7-01"))?, with("nonsense")?];
        async { publish(&sendoff, events).await }.instrument(info_span!("request")).await?;
        sendoff.worker().subscribe(probe.main()).run_due().await?;
        let own = telemetry.spans("sendoff.handle").remove(0).span_context;
        assert_eq!((&*own.trace_id().to_string(), &*own.trace_state().header()), (TRACE, "vendor=1"));
        assert_eq!(probe.count(), 2);
        Ok(())
    });
}

#[test]
fn counters_and_histograms_cover_both_routes() {
    run_with_telemetry(async |telemetry| {
        let sendoff = Db::memory().builder().await?.bus(sendoff::open_bus("memory://").await?).build()?;
        publish(&sendoff, ["a", "b", "dead"].map(build_event)).await?;
        sendoff.publish_committing(sendoff.begin().await?, build_event("later")).await?;
        let broken = BusSubscriber::new("broken", async |_| Err("no".into())).retry(fast_retries(2));
        sendoff.worker().listen(broken.clone()).subscribe(Probe::default().main_failing_by_label()).run_due().await?;
        sendoff.worker().listen(broken).run_until_idle().await?;
        sendoff.admin().maintain(&zero_retention()).await?;

        let (main, broken) = (("subscriber", "main"), ("subscriber", "broken"));
        let expected: [(_, &[_], _); 9] = [
            ("sendoff_published_total", &[("route", "outbox"), ("outcome", "published")], 4.0),
            ("sendoff_attempts_total", &[main, ("route", "outbox"), ("outcome", "handled")], 2.0),
            ("sendoff_attempts_total", &[main, ("outcome", "failed")], 1.0),
            ("sendoff_attempts_total", &[main, ("outcome", "deferred")], 1.0),
            ("sendoff_attempts_total", &[broken, ("route", "bus"), ("outcome", "failed")], 8.0),
            ("sendoff_dead_lettered_total", &[main], 1.0),
            ("sendoff_dead_lettered_total", &[broken], 4.0),
            ("sendoff_handler_seconds_count", &[main], 4.0),
            ("sendoff_pruned_total", &[], 4.0),
        ];
        for (name, labels, value) in expected {
            assert_eq!(telemetry.metric(name, labels), Some(value), "{name} {labels:?}");
        }
        assert!(telemetry.metric("sendoff_delivery_seconds_count", &[main]) >= Some(1.0));
        assert!(telemetry.metric("sendoff_store_seconds_count", &[("operation", "commit_checkpoint")]) >= Some(1.0));
        Ok(())
    });
}

#[test]
fn worker_reports_gauges_and_a_removed_subscribers_fall_to_zero() {
    run_with_telemetry(async |telemetry| {
        let db = Db::memory();
        let sendoff = db.open_migrated().await?;
        publish(&sendoff, [build_keyed_event("k", "dead"), build_keyed_event("k", "held")]).await?;
        sendoff.worker().subscribe(Probe::default().main_failing_by_label()).run_due().await?;
        db.memory_store().advance_clock(HOUR);
        let gauge = |name| telemetry.metric(name, &[("subscriber", "main")]);
        let names = ["sendoff_lag_events", "sendoff_dead_letters", "sendoff_held_keys", "sendoff_workers"];

        let _worker = sendoff.worker().subscribe(Probe::default().main_failing_by_label()).start().await?;
        wait_until("the worker has set them", async || Ok(names.map(gauge) == [Some(1.0); 4])).await?;
        assert!(gauge("sendoff_lag_seconds") >= Some(3600.0));
        assert_eq!(telemetry.metric("sendoff_outbox_events", &[]), Some(2.0));
        sendoff.admin().remove("main").await?;
        sendoff.admin().refresh_gauges().await?;
        assert_eq!((names.map(gauge), gauge("sendoff_lag_seconds")), ([Some(0.0); 4], Some(0.0)));
        Ok(())
    });
}

#[test]
fn counters_start_at_zero() {
    run_with_telemetry(async |telemetry| {
        let sendoff = Db::memory().builder().await?.bus(sendoff::open_bus("memory://").await?).build()?;
        for route in ["outbox", "bus"] {
            let labels = [("route", route), ("outcome", "failed")];
            assert_eq!(telemetry.metric("sendoff_published_total", &labels), Some(0.0), "{route}");
        }
        let probe = Probe::default();
        let _worker = sendoff.worker().subscribe(probe.main()).listen(probe.bus_subscriber("far")).start().await?;
        let expected: [(_, &[_]); 6] = [
            ("sendoff_attempts_total", &[("subscriber", "main"), ("outcome", "failed")]),
            ("sendoff_attempts_total", &[("subscriber", "far"), ("outcome", "failed")]),
            ("sendoff_dead_lettered_total", &[("subscriber", "main")]),
            ("sendoff_dead_lettered_total", &[("subscriber", "far")]),
            ("sendoff_pruned_total", &[]),
            ("sendoff_trail_dropped_total", &[]),
        ];
        let is_zero = |&(name, labels): &(&str, &[_])| telemetry.metric(name, labels) == Some(0.0);
        wait_until("every counter is 0", async || Ok(expected.iter().all(is_zero))).await
    });
}

#[test]
fn gauges_are_unknown_while_the_store_is_down() {
    run_with_telemetry(async |telemetry| {
        let db = Db::memory();
        let sendoff = db.open_migrated().await?;
        sendoff.worker().subscribe(Probe::default().main()).run_due().await?;
        let get_gauge = |name| telemetry.metric(name, &[]);
        for is_available in [true, false, true] {
            db.memory_store().set_available(is_available);
            assert_eq!(sendoff.admin().refresh_gauges().await.is_ok(), is_available);
            assert_eq!(get_gauge("sendoff_lag_seconds"), Some(if is_available { 0.0 } else { f64::INFINITY }));
            assert_eq!(get_gauge("sendoff_status_up"), Some(f64::from(is_available)));
            for name in ["sendoff_lag_events", "sendoff_dead_letters", "sendoff_workers", "sendoff_outbox_events"] {
                assert_eq!(get_gauge(name).map(f64::is_nan), Some(!is_available), "{name}");
            }
        }
        Ok(())
    });
}

#[test]
#[ignore = "needs PostgreSQL; run `cargo xtask test`"]
fn gauges_are_unknown_after_a_refresh_times_out() {
    let db = Db::postgres();
    run_with_telemetry(async |telemetry| {
        let sendoff = db.open_migrated().await?;
        sendoff.worker().subscribe(Probe::default().main()).run_due().await?;
        sendoff.admin().refresh_gauges().await?;
        let mut connection = db.connect_postgres().await?;
        sqlx::raw_sql("begin; lock table sendoff.consumer").execute(&mut connection).await?;
        assert!(tokio::time::timeout(SECOND / 10, sendoff.admin().refresh_gauges()).await.is_err());
        assert_eq!(telemetry.metric("sendoff_lag_seconds", &[]), Some(f64::INFINITY));
        assert_eq!(telemetry.metric("sendoff_status_up", &[]), Some(0.0));
        Ok(())
    });
}

#[test]
fn stopped_worker_leaves_no_healthy_gauge() {
    run_with_telemetry(async |telemetry| {
        let worker = Db::memory().open_migrated().await?.worker().subscribe(Probe::default().main()).start().await?;
        let get_gauge = |name| telemetry.metric(name, &[]);
        wait_until("the worker has set the gauges", async || Ok(get_gauge("sendoff_lag_seconds") == Some(0.0))).await?;
        worker.stop().await;
        for name in ["sendoff_lag_seconds", "sendoff_workers", "sendoff_status_up"] {
            assert_eq!(get_gauge(name).map(f64::is_nan), Some(true), "{name}");
        }
        Ok(())
    });
}

#[test]
fn later_refreshes_scan_only_the_new_part_of_the_log() {
    run_with_telemetry(async |telemetry| {
        let sendoff = Db::memory().open_migrated().await?;
        sendoff.worker().subscribe(Probe::default().main().types(["plain"])).run_due().await?;
        for (event_count, expected_scan_count) in [(55_000, 6.0), (0, 6.0), (1, 7.0)] {
            publish(&sendoff, vec![build_typed_event("other", "a"); event_count]).await?;
            sendoff.admin().refresh_gauges().await?;
            let scan_count = telemetry.metric("sendoff_store_seconds_count", &[("operation", "find_headers")]);
            assert_eq!(scan_count, Some(expected_scan_count));
        }
        Ok(())
    });
}

#[test]
fn worker_with_no_store_reports_the_lag_on_its_bus() {
    run_with_telemetry(async |telemetry| {
        let (bus, gate) = (sendoff::memory::MemoryBus::new(), Gate::default());
        let sendoff = Sendoff::builder().bus(Arc::new(bus.clone())).build()?;
        let worker = sendoff.worker().listen(BusSubscriber::new("main", move |_| gate.clone().pass()));
        let worker = worker.grace(Duration::ZERO).start().await?;
        publish(&sendoff, build_numbered_events("plain", 0..3)).await?;
        let get_gauge = |name| telemetry.metric(name, &[("subscriber", "main")]);
        wait_until("the worker has set the gauges", async || Ok(get_gauge("sendoff_bus_lag_events") == Some(3.0)))
            .await?;
        assert_eq!(get_gauge("sendoff_bus_replicas"), Some(1.0));
        assert!(get_gauge("sendoff_bus_lag_seconds").is_some_and(|age| age > 0.0 && age.is_finite()));
        assert_eq!(telemetry.metric("sendoff_status_up", &[]), None);

        worker.stop().await;
        assert!(get_gauge("sendoff_bus_lag_seconds").is_some_and(f64::is_nan));
        bus.set_available(false);
        assert!(sendoff.admin().refresh_gauges().await.is_err());
        assert_eq!(get_gauge("sendoff_bus_lag_seconds"), Some(f64::INFINITY));
        assert_eq!(telemetry.metric("sendoff_bus_status_up", &[]), Some(0.0));
        Ok(())
    });
}

#[test]
fn spans_follow_the_messaging_conventions_and_a_batch_links_to_each_publisher() {
    use opentelemetry::trace::SpanKind;

    run_with_telemetry(async |telemetry| {
        let sendoff = Db::memory().open_migrated().await?;
        let events = ["a", "b"].map(build_event);
        for event in events.clone() {
            async { publish(&sendoff, [event]).await }.instrument(info_span!("request")).await?;
        }
        let subscriber = sendoff::Subscriber::batch("main", sendoff::Start::Beginning, async |_| Ok(()));
        sendoff.worker().subscribe(subscriber).run_due().await?;

        let (publish, handle) =
            (telemetry.spans("sendoff.publish").remove(0), telemetry.spans("sendoff.handle").remove(0));
        assert_eq!([&publish.span_kind, &handle.span_kind], [&SpanKind::Producer, &SpanKind::Consumer]);
        let names = [
            "system",
            "operation.type",
            "destination.name",
            "consumer.group.name",
            "message.id",
            "batch.message_count",
        ];
        let get_values = |span| names.map(|name| get_attribute(span, &format!("messaging.{name}")).unwrap_or_default());
        assert_eq!(get_values(&publish), ["sendoff", "send", "plain", "", &events[0].event_id().to_string(), ""]);
        assert_eq!(get_values(&handle), ["sendoff", "process", "plain", "main", "", "2"]);
        let linked_ids = Vec::from_iter(handle.links.iter().map(|link| link.span_context.span_id()));
        assert_eq!(
            linked_ids,
            Vec::from_iter(telemetry.spans("request").iter().map(|span| span.span_context.span_id()))
        );
        Ok(())
    });
}

#[test]
fn failed_spans_have_an_error_type_and_the_publish_span_is_the_default_parent() {
    use opentelemetry::trace::Status;

    run_with_telemetry(async |telemetry| {
        let sendoff = Db::memory().open_migrated().await?;
        publish(&sendoff, [build_event("dead")]).await?;
        sendoff.worker().subscribe(Probe::default().main_failing_by_label()).run_due().await?;
        let unavailable = intercept_store(&sendoff, |_| Err(sendoff::StoreError::Unavailable("injected".into())))?;
        unavailable.publish(build_event("a")).await.into_result().unwrap_err();

        let (publishes, handle) = (telemetry.spans("sendoff.publish"), telemetry.spans("sendoff.handle").remove(0));
        assert_eq!(handle.parent_span_id, publishes[0].span_context.span_id());
        let describe_span = |span| (get_attribute(span, "error.type"), matches!(span.status, Status::Error { .. }));
        let expected = [(None, false), (Some("store".to_owned()), true), (Some("permanent".to_owned()), true)];
        assert_eq!([&publishes[0], &publishes[1], &handle].map(describe_span), expected);
        Ok(())
    });
}
