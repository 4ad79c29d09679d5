//! Outages, credentials and TLS.

use crate::fixture::*;
use sendoff_core::{BusError, BusOrder, EventBus, error_chain};
use sendoff_redis_bus::RedisBus;
use sendoff_test_support::{Proxy, Redis, redis_url};
use std::{assert_matches, time::Duration};

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn bus_opens_while_the_server_is_down_and_works_once_it_is_up() {
    let mut server = Redis::start_with(&["--requirepass", "hunter2"]);
    server.kill();
    let redis = Fixture::with_server(&server.url().replace("//", "//:hunter2@"), "").await;
    let error = redis.bus.publish(&build_events(1)).await.unwrap_err();
    assert_matches!(error, BusError::Unavailable(_));
    assert!(!format!("{} {error:?} {:?}", error_chain(&error), redis.bus).contains("hunter2"));

    server.restart();
    let events = build_events(2);
    wait_until("a publish", async || redis.bus.publish(&events).await.is_ok()).await;
    assert_and_acknowledge(&*redis.subscribe("billing").await, &events).await;
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn configuration_errors_name_their_fix_and_no_password() {
    let server = Redis::start_with(&["--requirepass", "hunter2"]);
    let url = server.url().replace("//", "//:hunter2@");
    let redis = Fixture::with_server(&url, "").await;
    redis.run_command::<()>("SET taken 1");
    redis.run_command::<()>("ACL SETUSER limited on >hunter2 +@all ~other:*");
    for (url, fix) in [
        (server.url(), "password"),
        (url.replace("hunter2", "hunter2x"), "password"),
        (url.replace("//", "//limited"), "permission"),
        (server.url().replace("//", "//hunter2@"), "password"),
        (format!("{url}?stream=taken"), "another `stream`"),
        (format!("{url}/99"), "no database"),
    ] {
        let error = RedisBus::connect(&url).await.unwrap_err();
        assert_matches!(&error, BusError::Misconfigured(text) if text.contains(fix), "{url}");
        assert!(!format!("{error:?}").contains("hunter2"));
    }
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn permission_that_only_a_script_lacks_is_a_configuration_error_and_not_an_outage() {
    let server = Redis::start();
    Fixture::with_server(&server.url(), "")
        .await
        .run_command::<()>("ACL SETUSER limited on >hunter2 ~* +@all -smembers");
    let bus = RedisBus::connect(&server.url().replace("//", "//limited:hunter2@")).await.unwrap();
    let error = try_subscribe(&bus, "billing", "*", BusOrder::PerKey).await.err();
    assert_matches!(&error, Some(BusError::Misconfigured(text)) if text.contains("permission"));
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn connection_that_was_closed_while_idle_costs_no_error() {
    let proxy = Proxy::start(&redis_url());
    let redis = Fixture::with_server(&proxy.url(), "").await;
    let billing = redis.subscribe("billing").await;
    proxy.cut();
    let events = redis.publish(1).await;
    assert_eq!(billing.receive(limit_count(1), Duration::from_secs(60)).await.unwrap()[0].event, events[0]);
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn unresponsive_connection_is_replaced() {
    let proxy = Proxy::start(&redis_url());
    let redis = Fixture::with_server(&proxy.url(), "").await;
    let billing = redis.subscribe("billing").await;
    assert_becomes_idle(&*billing).await;
    proxy.black_hole();
    proxy.heal();
    let events = build_events(2);
    // A caller with a shorter timeout never sees the bus's own timeout.
    let publish_with_timeout = async || tokio::time::timeout(Duration::from_secs(3), redis.bus.publish(&events)).await;
    let publish = wait_until("a publish", async || matches!(publish_with_timeout().await, Ok(Ok(()))));
    tokio::join!(publish, assert_and_acknowledge(&*billing, &events));
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn publish_acknowledge_and_close_proceed_while_a_read_blocks() {
    let proxy = Proxy::start(&redis_url());
    let redis = Fixture::with_server(&proxy.url(), "").await;
    let billing = redis.subscribe("billing").await;
    redis.publish(1).await;
    let in_flight = receive_messages(&*billing, 1).await;
    let others = async {
        // This read never ends, so whatever shared its connection would fail.
        wait_until("a blocking read", async || proxy.black_hole_senders_of("\r\nXREAD\r\n") == 1).await;
        acknowledge(&*billing, &in_flight).await;
        billing.close().await.unwrap();
        redis.publish(1).await;
    };
    let (received, ()) = tokio::join!(billing.receive(limit_count(1), Duration::MAX), others);
    assert!(received.unwrap().is_empty());
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn tls_works_with_a_trusted_certificate_only() {
    let server = Redis::start_tls();
    let error = RedisBus::connect(&server.url()).await.unwrap_err();
    assert!(error.to_string().contains("`ca_file`"), "{error:?}");

    let redis = Fixture::with_server(&server.url(), &format!("ca_file={}", server.certificate().display())).await;
    assert_and_acknowledge(&*redis.subscribe("billing").await, &redis.publish(3).await).await;
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn user_without_a_password_does_not_run_as_the_default_user() {
    let server = Redis::start();
    let admin = Fixture::with_server(&server.url(), "").await;
    admin.run_command::<()>("ACL SETUSER reader on nopass ~* +xlen");
    let bus = RedisBus::connect(&server.url().replace("//", "//reader@")).await.unwrap();
    assert_matches!(bus.publish(&build_events(1)).await, Err(BusError::Misconfigured(text)) if text.contains("permission"));
    let error = RedisBus::connect(&server.url().replace("//", "//unknown@")).await.unwrap_err();
    assert_matches!(error, BusError::Misconfigured(text) if text.contains("user name"));
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn tls_rejects_a_certificate_for_another_host_or_from_another_authority() {
    let (server, other_server) = (Redis::start_tls(), Redis::start_tls());
    for (url, ca_file) in [
        (server.url().replace("127.0.0.1", "localhost"), server.certificate()),
        (server.url(), other_server.certificate()),
    ] {
        let error = RedisBus::connect(&format!("{url}?ca_file={}", ca_file.display())).await.unwrap_err();
        assert_matches!(error, BusError::Misconfigured(text) if text.contains("not trusted"));
    }
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn server_reply_that_quotes_the_password_is_not_exposed() {
    let server = Redis::start_with(&["--rename-command", "AUTH", ""]);
    let error = RedisBus::connect(&server.url().replace("//", "//app:hunter2@")).await.unwrap_err();
    assert!(!format!("{} {error:?}", error_chain(&error)).contains("hunter2"), "{error:?}");
}

#[tokio::test]
#[ignore = "needs Redis; run `cargo xtask test`"]
async fn scheme_that_does_not_match_the_port_is_named_in_the_error() {
    let (tls_server, plaintext_server) = (Redis::start_tls(), Redis::start());
    for (url, expected_hint) in [
        (tls_server.url().replace("rediss:", "redis:"), "use rediss://"),
        (plaintext_server.url().replace("redis:", "rediss:"), "has no TLS"),
    ] {
        let error = RedisBus::connect(&url).await.unwrap().publish(&[]).await.unwrap_err();
        assert!(error_chain(&error).contains(expected_hint), "{error:?}");
    }
}
