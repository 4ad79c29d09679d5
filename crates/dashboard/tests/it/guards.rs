use crate::support::{CHANGES, Site};
use axum::http::Method;
use base64::prelude::{BASE64_STANDARD, Engine};
use sendoff_dashboard::{Dashboard, DashboardError};
use sendoff_test_harness::build_event_of_type;
use std::assert_matches;

const TOKEN: &str = "correct:horse";
const BEARER: (&str, &str) = ("authorization", "Bearer correct:horse");
const PAGES: [&str; 9] =
    ["/", "/subscribers", "/errors", "/dead-letters", "/replay", "/resolve", "/events", "/event", "/style.css"];
const FORM: &str = "subscriber=mail&seen=18446744073709551615&position=0&history_id=0&ids=1.1";

fn build_dashboard() -> Dashboard {
    Dashboard::new(Site::new().sendoff)
}

#[tokio::test]
async fn only_loopback_names_are_answered_by_default() {
    let site = Site::new();
    for host in ["localhost", "LOCALHOST:1", "127.0.0.1:8080", "127.9.9.9", "[::1]:8080"] {
        site.get_with("/", &[("host", host)]).await.assert_status(200);
    }
    for host in ["other.example", "localhost.other.example", "127.0.0.1.other.example:8080", "192.0.2.1"] {
        for page in PAGES {
            site.get_with(page, &[("host", host), ("x-forwarded-host", "localhost")])
                .await
                .assert_status(403)
                .assert_contains("allow_host");
        }
    }
    site.get("http://other.example/").await.assert_status(403);
    for host in ["", "other.example@localhost"] {
        site.get_with("/", &[("host", host)]).await.assert_status(400);
    }
}

#[tokio::test]
async fn allowed_host_is_answered_however_it_was_written() {
    for written in ["ops.example", "OPS.example:8443", "https://ops.example/outbox"] {
        let site = Site::from_builder(|it| it.allow_host(written).router());
        site.get_with("/", &[("host", "ops.example:81")]).await.assert_status(200);
        site.get_with("/", &[("host", "sub.ops.example")]).await.assert_status(403);
        site.get("/").await.assert_status(200);
    }
}

#[tokio::test]
async fn token_replaces_the_host_list_until_one_is_given() {
    let site = Site::from_builder(|it| it.token(TOKEN).router());
    site.get_with("/", &[("host", "other.example")]).await.assert_status(401);
    site.get_with("/", &[("host", "other.example"), BEARER]).await.assert_status(200);
    let site = Site::from_builder(|it| it.token(TOKEN).allow_host("ops.example").router());
    site.get_with("/", &[("host", "other.example"), BEARER]).await.assert_status(403);
}

#[tokio::test]
async fn every_route_needs_the_token() {
    let site = Site::from_builder(|it| it.token(format!("{TOKEN}\n")).router());
    let basic = |pair: &str| format!("Basic {}", BASE64_STANDARD.encode(pair));
    for page in PAGES {
        let refused = site.get(page).await;
        assert!(
            refused.assert_status(401).assert_lacks(TOKEN).headers["www-authenticate"]
                .to_str()
                .unwrap()
                .starts_with("Basic ")
        );
        site.get_with(page, &[BEARER]).await.assert_status(200).assert_lacks(TOKEN);
        site.get_with(page, &[("authorization", &basic("anyone:correct:horse"))]).await.assert_status(200);
    }
    for change in CHANGES {
        site.send(Method::POST, change, &[], FORM).await.assert_status(401);
    }
    for wrong in ["Bearer correct", "Bearer correct:horses", "Bearer ", "Basic !", TOKEN, &basic(TOKEN)] {
        site.get_with("/", &[("authorization", wrong)]).await.assert_status(401);
    }
    assert!(!format!("{:?}", build_dashboard().token(TOKEN)).contains(TOKEN));
}

#[tokio::test]
async fn blank_token_lets_no_one_in() {
    let site = Site::from_builder(|it| it.token(" ").router());
    for offered in ["Bearer ", "Basic Og=="] {
        site.get_with("/", &[("authorization", offered)]).await.assert_status(401);
    }
    let refused = build_dashboard().token("").bind(([127, 0, 0, 1], 0).into()).await;
    assert_matches!(refused, Err(DashboardError::BlankToken));
}

#[tokio::test]
async fn public_address_is_refused_without_a_token() {
    let refused = build_dashboard().allow_host("ops.example").bind(([0, 0, 0, 0], 0).into()).await.unwrap_err();
    assert_matches!(refused, DashboardError::TokenRequired(_));
}

#[tokio::test]
async fn host_that_can_match_nothing_is_refused() {
    for host in ["", "*", "*.example.com", "two names"] {
        let refused = build_dashboard().allow_host(host).bind(([127, 0, 0, 1], 0).into()).await;
        assert_matches!(refused, Err(DashboardError::InvalidHost(_)), "{host:?}");
    }
}

#[tokio::test]
async fn change_from_another_origin_is_refused_even_with_the_token() {
    let site = Site::from_builder(|it| it.token(TOKEN).router());
    site.register("mail").await;
    site.publish_dead_letter("mail", build_event_of_type("a.b"), "boom").await;
    let own = [("sec-fetch-site", "same-origin"), ("origin", "http://localhost:8080")];
    for foreign in [
        ("sec-fetch-site", "cross-site"),
        ("sec-fetch-site", "same-site"),
        ("origin", "http://other.example"),
        ("origin", "http://localhost:8081"),
        ("origin", "null"),
    ] {
        for change in CHANGES {
            site.send(Method::POST, change, &[BEARER, foreign], FORM).await.assert_status(403);
        }
    }
    assert_eq!((site.is_paused("mail").await, site.count_dead_letters().await), (false, 1));
    for own in own {
        site.send(Method::POST, "/pause", &[BEARER, own], FORM).await.assert_status(303);
    }
    assert!(site.is_paused("mail").await);
}

#[tokio::test]
async fn get_changes_nothing() {
    let site = Site::new();
    site.register("mail").await;
    site.publish_dead_letter("mail", build_event_of_type("a.b"), "boom").await;
    for change in CHANGES {
        site.get(&format!("{change}?{FORM}")).await;
        assert_eq!((site.is_paused("mail").await, site.count_dead_letters().await), (false, 1), "{change}");
    }
}

#[tokio::test]
async fn every_answer_forbids_scripts_frames_and_caches() {
    let site = Site::new();
    for response in
        [site.get("/").await, site.get("/nowhere").await, site.get_with("/", &[("host", "x.example")]).await]
    {
        let policy = response.headers["content-security-policy"].to_str().unwrap();
        assert!(policy.contains("default-src 'none'") && policy.contains("frame-ancestors 'none'"));
        assert!(!policy.contains("unsafe") && !policy.contains("script-src"));
        assert_eq!(response.headers["x-frame-options"], "DENY");
        assert_eq!(response.headers["cache-control"], "no-store");
    }
}
