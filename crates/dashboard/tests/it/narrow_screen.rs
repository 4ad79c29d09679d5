//! Chromium at 390 px, behind a proxy that strips the prefix.

use crate::{browser::Browser, bus::add_dead_letters, changes::add_gate, support::Site};
use anyhow::Result;
use axum::{Router, body::Body, extract::Request, routing::any};
use fantoccini::Locator;
use hyper_util::{client::legacy::Client, rt::TokioExecutor};
use sendoff_core::{Envelope, OffsetDateTime};
use sendoff_dashboard::Dashboard;
use sendoff_memory::MemoryBus;
use sendoff_runtime::Sendoff;
use sendoff_test_harness::{Db, HOUR, build_delayed_event, publish, wait_until};
use std::{future::pending, sync::Arc};
use tokio::{net::TcpListener, sync::watch, task::JoinSet};

const PREFIX: &str = "/tools/outbox";
const SUBSCRIBER: &str = "send_order_confirmation_emails_to_customers_v2";

/// The dashboard's own server, and an HTTP proxy in front of it.
struct Deployment {
    url: String,
    /// The POST requests that the proxy has received.
    post_count: watch::Receiver<usize>,
    _tasks: JoinSet<()>,
}

impl Deployment {
    async fn start(sendoff: Sendoff) -> Result<Self> {
        let server = Dashboard::new(sendoff).bind(([127, 0, 0, 1], 0).into()).await?;
        let (upstream, (post_counter, post_count)) = (server.local_addr(), watch::channel(0));
        let client = Client::builder(TokioExecutor::new()).build_http::<Body>();
        let forward_request = move |mut request: Request| async move {
            post_counter.send_modify(|count| *count += usize::from(request.method() == "POST"));
            let path = request.uri().path_and_query().unwrap().as_str().strip_prefix(PREFIX).unwrap();
            *request.uri_mut() = format!("http://{upstream}{path}").parse().unwrap();
            client.request(request).await.map(|response| response.map(Body::new)).unwrap()
        };
        let proxy = Router::new().route(&format!("{PREFIX}/"), any(forward_request.clone()));
        let proxy = proxy.route(&format!("{PREFIX}/{{*path}}"), any(forward_request));
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let url = format!("http://{}{PREFIX}/", listener.local_addr()?);
        let mut tasks = JoinSet::new();
        tasks.spawn(async { server.run(pending::<()>()).await.unwrap() });
        tasks.spawn(async { axum::serve(listener, proxy).await.unwrap() });
        Ok(Self { url, post_count, _tasks: tasks })
    }
}

/// Four dead letters with long values, a held event behind each, a delayed event, and two dead letters on a bus.
async fn create_incident(db: &Db) -> Result<Sendoff> {
    let site = Site::open(db).await;
    for number in 0..8 {
        let key = format!("customer/67e5504410b1426f9247bb680e5fe0c8/{}", number % 4);
        let event = Envelope::builder("order.confirmation_requested", &"x".repeat(200)).key(key).tenant_id("acme");
        publish(&site.sendoff, [event.request_id("req-7").build()?]).await?;
    }
    publish(&site.sendoff, [build_delayed_event("reminder", "a", OffsetDateTime::now_utc() + HOUR)]).await?;
    let get_error = |event: &Envelope| match event.key()?.ends_with('0') {
        true => Some("Traceback (most recent call last):\n  File \"mail.py\", line 3\nKeyError: 'email'".to_owned()),
        false => {
            Some("HTTP 503 from https://mail.example.com/v2/accounts/transactional/messages/send?mode=batch".to_owned())
        }
    };
    site.run_subscriber(SUBSCRIBER, get_error).await;
    let bus = MemoryBus::new();
    add_dead_letters(&bus, 2).await?;
    Ok(db.builder().await?.bus(Arc::new(bus)).build()?)
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium; run `cargo xtask test`"]
async fn every_page_fits_a_phone() -> Result<()> {
    let (db, browser) = (Db::sqlite(), Browser::start().await);
    let sendoff = create_incident(&db).await?;
    let deployment = Deployment::start(sendoff.clone()).await?;
    browser.set_viewport(390, 1400).await;
    let check_page = async |name: &str, text: &str| {
        browser.wait_for_text(text).await;
        browser.save_screenshot(&format!("phone-{name}")).await;
        browser.assert_no_horizontal_overflow().await;
    };
    browser.page.goto(&deployment.url).await?;
    check_page("overview", "Needs attention").await;
    for (name, link, text) in [
        ("subscribers", "Subscribers", "The backlog is"),
        ("subscriber", SUBSCRIBER, "Held keys"),
        ("remove", "Remove…", "cannot be undone"),
        ("errors", "Errors", "2 causes"),
        ("replay", "Replay…", "Replay 3 dead letters?"),
        ("replayed", "Replay 3 dead letters", "Replayed 3 dead letters."),
        ("dead-letters", "1", "1 match"),
        ("bus", "Bus", "refused 1."),
        ("bus-resolve", "Resolve all…", "Resolve 2 dead letters on the bus?"),
        ("events", "Events", "Newest first"),
        ("event", "a dead event", "Deliveries of position"),
        ("key", "customer/67e5504410b1426f9247bb680e5fe0c8/0", "Oldest first"),
    ] {
        browser.click(link).await;
        check_page(name, text).await;
    }
    browser.page.find(Locator::Css("a[href^='dead-letter?']")).await?.click().await?;
    check_page("dead-letter", "Waiting behind it").await;
    for (name, path, text) in [
        ("reset", format!("reset?subscriber={SUBSCRIBER}&to=beginning"), "gets those events again"),
        ("cancel", "cancel?key=reminder".to_owned(), "never delivered"),
        ("not-found", "no/such/page".to_owned(), "Not found"),
    ] {
        browser.page.goto(&format!("{}{path}", deployment.url)).await?;
        check_page(name, text).await;
    }
    browser.click("Go back").await;
    browser.wait_for_text("Needs attention").await;
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium; run `cargo xtask test`"]
async fn double_click_is_confirmed_once() -> Result<()> {
    let (db, browser) = (Db::sqlite(), Browser::start().await);
    let (sendoff, gate) = add_gate(&create_incident(&db).await?, "write_deliveries_if");
    let deployment = Deployment::start(sendoff).await?;
    browser.page.goto(&format!("{}resolve", deployment.url)).await?;
    // WebDriver's own click waits for the navigation, so a script clicks, with backoff, until the page is replaced.
    let script = "
        const click = delay => { document.querySelector('#confirm').click(); setTimeout(click, delay, delay * 3) };
        setTimeout(click, 0, 200);";
    let open_gate = async {
        wait_until("two clicks have arrived", async || Ok(*deployment.post_count.borrow() >= 2)).await?;
        gate.open();
        anyhow::Ok(())
    };
    let (clicked, opened) = tokio::join!(browser.page.execute(script, Vec::new()), open_gate);
    clicked?;
    opened?;
    browser.wait_for_text("Resolved 4 dead letters.").await;
    browser.page.refresh().await?;
    assert!(!browser.page.source().await?.contains("Resolved 4"));
    Ok(())
}
